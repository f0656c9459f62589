"""Every family in the registry against transformers, in one process. A new family gets all of these."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from pdray.model.backend import Backend, torch_kernels
from pdray.model.description import describe
from pdray.model.staging import Staging
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.plan import RouteRead
from pdray.protocol.weight_layout import WeightLayout
from tests.fp8 import save_fp8_model
from tests.model.driver import assert_matches_transformers, generate, load_runner, random_prompts
from tests.model.node import Node
from tests.model.replay import replaying_backend
from tests.models import FAMILIES, HYBRID, Oracle, save_random_model

PROMPTS = random_prompts(1, 2, 17, 150)
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


@pytest.fixture(scope="module", params=FAMILIES)
def folders(request, tmp_path_factory):
    """Two checkpoints of one model."""
    return [save_random_model(tmp_path_factory.mktemp(request.param), request.param, seed) for seed in range(2)]


def update(runner, folder) -> None:
    staging = Staging(runner.weights.layout, "float32", "cpu")
    staging.read_checkpoint(folder)
    assert runner.weights.layout.missing(staging.names) == []
    runner.weights.commit(staging)


@pytest.mark.parametrize("backend", [None, Backend(torch_kernels(), None)], ids=["native", "twins"])
def test_prompts_in_chunks_beside_decodes(folders, backend):
    runner = load_runner(folders[0], backend)
    outputs = [output for chunk in (2, 70) for output in generate(runner, PROMPTS, chunk=chunk)]
    assert_matches_transformers(outputs, folders[0])


def test_prompts_and_decodes_in_graphs(folders, monkeypatch):
    replayed = []
    runner = load_runner(folders[0], replaying_backend(monkeypatch, replayed), max_sequences=4, max_step_tokens=32)
    replayed.clear()
    assert_matches_transformers(generate(runner, PROMPTS[:3], new_tokens=3, chunk=6), folders[0])
    assert len(replayed) >= 5


@pytest.mark.parametrize("ranks", [2, 4])
def test_tensor_parallel_ranks_before_and_after_an_update(folders, ranks):
    node = Node(folders[0], ranks)
    assert_matches_transformers(node.generate(PROMPTS[1:3]), folders[0])
    for runner in node.runners:
        update(runner, folders[1])
    assert_matches_transformers(node.generate(PROMPTS[1:3]), folders[1])
    checksum = sum(int(runner.weights.checksum(), 16) for runner in node.runners) % 2**64
    assert checksum == int(load_runner(folders[1]).weights.checksum(), 16)


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_on_two_ranks_before_and_after_an_update_in_floats(family, tmp_path):
    old, new = (save_fp8_model(tmp_path / str(seed), family, seed) for seed in range(2))
    node = Node(old.folder, 2)
    assert_matches_transformers(node.generate(PROMPTS[2:3]), old.twin)
    for runner in node.runners:
        update(runner, new.source)
    assert_matches_transformers(node.generate(PROMPTS[2:3]), new.twin)


def test_data_parallel_ranks_and_their_routes(folders):
    if not describe(str(folders[0])).spec.num_experts:
        pytest.skip("dp_attention needs experts")
    node = Node(folders[0], 4, data_parallel=True)
    assert_matches_transformers(node.generate([PROMPTS[2]], [], PROMPTS[:2], [PROMPTS[3]], chunk=64), folders[0])
    assert node.routes([RouteRead(0, 0, 17)], [], [], []) == [Oracle(folders[0]).routes(PROMPTS[2])]


@pytest.mark.parametrize("part", ["matrices", "convolution"])
def test_state_that_was_lost_would_be_noticed(part, tmp_path, monkeypatch):
    runner = load_runner(folder := save_random_model(tmp_path, HYBRID))
    launch, matrices = runner.launch, 2 * 16 * 24

    def lose_state(plan):
        # Matrices are lost well before the end of the prompt, to show that they last.
        if plan.starts == [120 if part == "matrices" else 150]:
            runner.cache.states[..., slice(matrices) if part == "matrices" else slice(matrices, None)] = 0
        launch(plan)

    monkeypatch.setattr(runner, "launch", lose_state)
    with pytest.raises(AssertionError):
        assert_matches_transformers(generate(runner, PROMPTS[3:], chunk=30), folder, tolerance=0.02)


def with_vision(text_folder, folder):
    """The same text model as its makers publish it: a nested config, the long prefix, fused experts, vision and MTP."""
    text = Oracle(text_folder).model
    model_type = text.config.model_type.removesuffix("_text")
    config = AutoConfig.for_model(model_type, text_config=text.config.to_dict(), vision_config=VISION)
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    save_file(whole.state_dict() | {"mtp.fc.weight": torch.ones(3, 3)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["qwen3_5_text", HYBRID])
def test_published_and_text_only_forms_launch_and_update_each_other(family, tmp_path):
    flat, other = (save_random_model(tmp_path / str(seed), family, seed) for seed in range(2))
    nested = with_vision(other, tmp_path / "nested")
    assert "text_config" in json.loads((nested / "config.json").read_text())
    assert any(name.startswith("model.visual.") for name in load_file(nested / "model.safetensors"))
    for launched, updated, same_as in (flat, nested, [flat, other]), (nested, flat, [other, flat]):
        runner = load_runner(launched)
        assert_matches_transformers(generate(runner, PROMPTS[2:3]), same_as[0])
        update(runner, updated)
        assert_matches_transformers(generate(runner, PROMPTS[2:3]), same_as[1])


def test_end_tokens_count_at_both_levels_of_a_nested_config(tmp_path):
    flat = save_random_model(tmp_path / "flat", HYBRID)
    nested = with_vision(flat, tmp_path / "nested")
    (nested / "generation_config.json").unlink()
    config = json.loads((nested / "config.json").read_text())
    (nested / "config.json").write_text(json.dumps(config | {"eos_token_id": 7}))
    assert describe(str(nested)).spec.eos_token_ids == (2, 7)
    with pytest.raises(WeightUpdateError, match="eos_token_id has 7 there"):
        update(load_runner(flat), nested)


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [
        ("0.mlp.experts.5.gate_prj.weight", "0.mlp.experts.5.gate_proj.weight"),
        ("0.mlp.experts.80.up_proj.weight", "0.mlp.experts.0.up_proj.weight"),
        ("0.linear_attn.conv1d.weight_q", "0.linear_attn.conv1d.weight"),
    ],
)
def test_unknown_name_is_answered_with_one_that_a_trainer_could_send(tmp_path, wrong, nearest):
    layout = WeightLayout(describe(str(save_random_model(tmp_path, HYBRID))).spec)
    with pytest.raises(WeightUpdateError, match=f"the nearest name is 'model.layers.{nearest}'"):
        layout.expand(f"model.language_model.layers.{wrong}")


def test_tensor_that_ranks_hold_in_slices_is_checked_under_its_own_name(tmp_path):
    layout = load_runner(save_random_model(tmp_path, HYBRID)).weights.layout
    name = "model.language_model.layers.0.linear_attn.conv1d.weight"
    assert len(layout.locate(name, (320, 1, 4))) == 3
    with pytest.raises(
        WeightUpdateError, match=r"conv1d.weight' has shape \(320, 4\) but the model's is \(320, 1, 4\)"
    ):
        layout.locate(name, (320, 4))
