"""Decode steps at padded sizes, with each replay run eagerly."""

import pytest

from pdray.model.backend import Backend, torch_kernels
from pdray.model.graphs import graph_sizes
from tests.model.driver import assert_matches_transformers, generate, load_runner, random_prompts
from tests.models import save_random_model


def test_padded_steps_match_transformers_as_the_batch_shrinks(tmp_path):
    replayed = []

    def capture(run):
        return lambda: (replayed.append(run), run())

    folder = save_random_model(tmp_path)
    runner = load_runner(folder, Backend(torch_kernels(), capture), max_sequences=7)
    outputs = generate(runner, random_prompts(1, 5, 12, 18, 23, 30, 33), new_tokens=12, chunk=6)
    assert_matches_transformers(outputs, folder)
    assert len(set(replayed)) == len(graph_sizes(7))


def test_prefill_node_captures_nothing(tmp_path):
    captured = []
    load_runner(save_random_model(tmp_path), Backend(torch_kernels(), captured.append), decodes=False)
    assert captured == []


@pytest.mark.parametrize(
    ("max_rows", "last"), [(1, [1]), (3, [1, 2, 3]), (256, [224, 240, 256]), (4096, [3840, 3968, 4096])]
)
def test_graph_sizes_end_at_the_largest_batch(max_rows, last):
    assert graph_sizes(max_rows)[-3:] == last
