"""Loading, staging and committing weights."""

import json
import math
import re
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdray.model.staging import Staging
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.weight_layout import ALIGNMENT, WeightLayout
from tests.model.driver import (
    DEVICES,
    assert_matches_transformers,
    generate,
    load_runner,
    model_spec,
    random_prompts,
)
from tests.models import save_random_model

KEYS = "model.layers.1.self_attn.k_proj.weight"
PROMPTS = random_prompts(5, 20)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def staged(runner, folder, device, dtype="float32") -> Staging:
    staging = Staging(runner.weights.layout, dtype, device)
    staging.read_checkpoint(folder)
    return staging


def rewrite(folder, changes) -> None:
    """Replaces tensors in a checkpoint, and removes those given as None."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()} | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")


def addresses(runner) -> list[int]:
    tensors = runner.weights.tensors.values()
    return [torch.ops.mkldnn.data_ptr(each) if each.is_mkldnn else each.data_ptr() for each in tensors]


@pytest.mark.parametrize("tied", [False, True])
def test_commits_change_the_results_but_no_address(tmp_path, device, tied):
    a, b = (save_random_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=tied) for seed in (0, 1))
    runner = load_runner(a, device=device)
    places, checksum, outputs = addresses(runner), runner.weights.checksum(), generate(runner, PROMPTS)

    update = staged(runner, b, device)
    assert generate(runner, PROMPTS) == outputs
    runner.weights.commit(update)
    assert_matches_transformers(generate(runner, PROMPTS), b)
    assert runner.weights.checksum() == load_runner(b).weights.checksum() != checksum
    assert addresses(runner) == places

    runner.weights.commit(staged(runner, a, device))
    assert (addresses(runner), runner.weights.checksum(), generate(runner, PROMPTS)) == (
        places,
        checksum,
        outputs,
    )


def test_a_whole_update_is_checked_in_every_tensor_but_not_in_the_gaps_between_them(tmp_path):
    layout = load_runner(save_random_model(tmp_path)).weights.layout
    staging = Staging(layout, "float32", "cpu")
    staging.buffer.zero_()
    for name, entry in layout.entries.items():
        staging.view(entry).view(-1)[-1] = torch.inf
        with pytest.raises(WeightUpdateError, match=re.escape(name)):
            staging.accept(layout.shapes)
        staging.view(entry).zero_()

    staging.buffer.fill_(255)
    for entry in layout.entries.values():
        staging.view(entry).zero_()
    assert staging.buffer.view(torch.float32).isnan().any()
    staging.accept(layout.shapes)
    assert staging.names == layout.shapes.keys()


def test_partial_commit_changes_only_its_part_of_a_fused_parameter(tmp_path, device):
    folder = save_random_model(tmp_path)
    runner = load_runner(folder, device=device)
    staging, keys = Staging(runner.weights.layout, "float32", device), torch.randn(32, 64) / 5
    staging.buffer.view(torch.float32).fill_(math.nan)
    staging.view(runner.weights.layout.entries[KEYS]).copy_(keys)
    staging.accept([KEYS])
    runner.weights.commit(staging)
    rewrite(folder, {KEYS: keys})
    assert_matches_transformers(generate(runner, PROMPTS), folder)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_exported_weights_make_a_peer_equal(tmp_path, device, dtype):
    source, peer = (
        load_runner(save_random_model(tmp_path / str(seed), seed=seed), device=device, dtype=dtype) for seed in (0, 1)
    )
    staging = Staging(peer.weights.layout, dtype, device)
    for entry, tensor in source.weights.export():
        staging.view(entry).copy_(tensor.view(entry.shape).cpu())
    staging.accept(peer.weights.layout.entries)
    peer.weights.commit(staging)
    assert peer.weights.checksum() == source.weights.checksum()
    assert generate(peer, PROMPTS) == generate(source, PROMPTS)


def test_checksum_sees_two_values_swapped(tmp_path):
    weights = load_runner(save_random_model(tmp_path)).weights
    before, norm = weights.checksum(), weights.tensors["model.norm.weight"]
    norm[[0, 1]] = norm[[1, 0]]
    assert weights.checksum() != before


def test_staging_on_another_thread_does_not_disturb_steps(tmp_path, device):
    runner = load_runner(save_random_model(tmp_path / "a"), device=device)
    outputs, update = generate(runner, PROMPTS), save_random_model(tmp_path / "b", seed=1)
    staging = Staging(runner.weights.layout, "float32", device)
    thread = threading.Thread(target=staging.read_checkpoint, args=[update])
    thread.start()
    assert generate(runner, PROMPTS) == outputs
    thread.join()
    assert runner.weights.layout.missing(staging.names) == []


def truncate(folder) -> None:
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])


def shard(folder, weight_map) -> None:
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


DAMAGE = {
    "misnamed": (lambda f: rewrite(f, {KEYS.replace("proj", "prj"): torch.ones(32, 64)}), f"is '{KEYS}'"),
    "misshapen": (lambda f: rewrite(f, {KEYS: torch.ones(64, 32)}), f"'{KEYS}' has shape (64, 32)"),
    "integer": (lambda f: rewrite(f, {KEYS: torch.ones(32, 64).int()}), f"'{KEYS}' is 'I32'"),
    "nan": (
        lambda f: rewrite(f, {KEYS: torch.ones(32, 64).fill_diagonal_(math.nan)}),
        f"'{KEYS}' has values",
    ),
    "overflow": (lambda f: rewrite(f, {KEYS: torch.eye(32, 64) * -1e6}), "not finite in torch.float16"),
    "truncated": (truncate, "model.safetensors"),
    "lost shard": (lambda f: shard(f, {KEYS: "gone.safetensors"}), "has no gone.safetensors"),
    "wrong index": (lambda f: shard(f, {"absent": "part.safetensors"}), "absent"),
    "broken index": (lambda f: shard(f, 3), "model.safetensors.index.json"),
    "no folder": (lambda f: f.rename(f.with_name("moved")), "no checkpoint folder"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_bad_checkpoint_is_refused_by_name(tmp_path, device, kind):
    folder, (damage, message) = save_random_model(tmp_path / "model"), DAMAGE[kind]
    runner = load_runner(folder, device=device, dtype="float16")
    damage(folder)
    with pytest.raises(WeightUpdateError, match=re.escape(message)):
        staged(runner, folder, device, "float16")
    with pytest.raises(WeightUpdateError, match=re.escape(message)):
        runner.weights.load(folder, lambda fraction: None)


def test_incomplete_checkpoint_can_be_staged_but_not_loaded(tmp_path):
    folder = save_random_model(tmp_path)
    runner = load_runner(folder)
    rewrite(folder, {KEYS: None})
    assert runner.weights.layout.missing(staged(runner, folder, "cpu").names) == [KEYS]
    with pytest.raises(WeightUpdateError, match=KEYS):
        runner.weights.load(folder, lambda fraction: None)


def test_load_reports_progress_and_skips_unused_tensors(tmp_path):
    folder = save_random_model(tmp_path, tie_word_embeddings=True)
    weights, progress = load_runner(folder).weights, []
    checksum = weights.checksum()
    rewrite(folder, {"lm_head.weight": torch.ones(512, 64), "model.rotary_emb.inv_freq": torch.ones(8)})
    weights.load(folder, progress.append)
    assert weights.checksum() == checksum
    assert progress == sorted(set(progress))
    assert progress[-1] == 1


def test_bad_write_unstages_what_it_overwrote():
    layout = WeightLayout(model_spec())
    staging = Staging(layout, "bfloat16", "cpu")
    staging.buffer.zero_()
    staging.accept([KEYS])
    staging.view(layout.entries[KEYS])[-1, -1] = math.nan
    with pytest.raises(WeightUpdateError, match=KEYS):
        staging.accept([KEYS])
    assert staging.names == set()


def test_layout_aligns_parameters_and_overlaps_nothing():
    layout = WeightLayout(model_spec(head_dim=10, hidden_size=50, qkv_bias=True, qk_norm=True))
    assert all(parameter.offset % ALIGNMENT == 0 for parameter in layout.parameters.values())
    edges = [edge for entry in layout.entries.values() for edge in (entry.offset, entry.offset + entry.numel)]
    assert edges == sorted(edges)
    assert edges[-1] == layout.numel


def test_tied_head_is_ignored_only_in_the_right_shape():
    layout = WeightLayout(model_spec(tied_embeddings=True))
    assert layout.locate("lm_head.weight", (512, 64)) == {}
    with pytest.raises(WeightUpdateError, match=r"'lm_head\.weight' has shape"):
        layout.locate("lm_head.weight", (511, 64))
