"""Pages copied within the pool, and to and from the host tier."""

import math

import pytest
import torch

from pdray.model.runner import Runner
from pdray.protocol.plan import PageGrant, Sampling, SlotSetup, StepPlan
from tests.model.driver import (
    DEVICES,
    Output,
    assert_matches_transformers,
    load_runner,
    model_spec,
    random_prompts,
    runner_config,
)
from tests.models import save_random_model


def run(runner, plan):
    runner.launch(plan)
    return runner.collect()


@pytest.mark.parametrize("device", DEVICES)
def test_prompt_goes_on_from_pages_that_were_saved_loaded_and_forked(tmp_path, device):
    folder, (prompt,) = save_random_model(tmp_path), random_prompts(41)
    runner = load_runner(folder, device=device, host_cache_tokens=64, host_memory_bytes=1 << 30)
    run(runner, StepPlan([], [PageGrant(0, 0, [4, 5, 2])], [0], [0], [40], prompt[:40]))
    run(runner, StepPlan(saves=[(5, 1), (4, 0), (2, 3)]))
    runner.kv[: runner.geometry.num_pages] = math.nan

    runner.launch(StepPlan(loads=[(0, 7), (1, 8), (3, 9)]))
    setup, grant = SlotSetup(1, Sampling(), 0, 41, []), PageGrant(1, 0, [7, 8, 20])
    runner.launch(StepPlan([setup], [grant], [1], [40], [1], prompt[40:], [0], forks=[(9, 20)]))
    _, result = runner.collect(), runner.collect()
    assert_matches_transformers([Output(prompt, result.token_ids, result.logprobs)], folder)


@pytest.mark.parametrize("device", DEVICES)
def test_copies_change_only_their_destinations(device):
    runner = Runner(runner_config(model_spec(), device=device, host_cache_tokens=128, host_memory_bytes=1 << 30))
    expected = runner.kv.normal_().clone()
    expected[[0, 1, 2, 9, 11]] = expected[[3, 4, 6, 0, 10]]
    saves, loads = [(3, 0), (4, 1), (6, 2), (0, 7)], [(0, 0), (1, 1), (2, 2), (7, 9)]
    run(runner, StepPlan(forks=[(10, 11)], saves=saves, loads=loads))
    assert torch.equal(runner.kv, expected)
