"""Checkpoints as transformers and trainers save them give transformers' model, or a refusal that names the cause."""

import json
import os
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdray.model import safetensors_file
from pdray.model.description import describe
from pdray.model.staging import Staging
from pdray.model.weights import Weights
from pdray.protocol.digest import node_digest
from pdray.protocol.errors import LaunchError, WeightUpdateError
from pdray.protocol.shard import Shard
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, WeightLayout
from tests.model.driver import assert_matches_transformers, generate, load_runner, random_prompts
from tests.models import Oracle, save_random_model

PROMPTS = random_prompts(12)
NORM = "model.norm.weight"
MODELS = {
    "dense": {"family": "qwen2"},
    "tied": {"family": "qwen2", "tie_word_embeddings": True},
    "experts": {"family": "qwen3_moe"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two sets of weights for each kind of model."""
    return {
        kind: [save_random_model(tmp_path_factory.mktemp(kind), seed=seed, **config) for seed in (0, 1)]
        for kind, config in MODELS.items()
    }


def tensors_of(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def resave(change=lambda tensors: tensors, **config):
    def save(source, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
        save_file(change(tensors_of(source)), folder / "model.safetensors")

    return save


def adding(extra):
    return resave(lambda tensors: tensors | extra)


def renaming(rename):
    return resave(lambda tensors: {rename(name): tensor for name, tensor in tensors.items()})


def casting(dtype):
    return resave(lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})


def sharded(source, folder):
    Oracle(source).model.save_pretrained(folder, max_shard_size="100KB")


def stale_shards(source, folder):
    save_random_model(folder.with_name("earlier"), "qwen2", seed=2)
    sharded(folder.with_name("earlier"), folder)
    shutil.copy(source / "model.safetensors", folder)


def in_two_shards(source, folder):
    """As pipeline stages may write: a tensor twice, and one that the index does not list."""
    resave()(source, folder)
    (folder / "model.safetensors").rename(folder / "b.safetensors")
    save_file({NORM: torch.zeros(64)}, folder / "a.safetensors")
    index = {"metadata": {}, "weight_map": {NORM: "a.safetensors", EMBEDDING: "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def state_dict(source, folder):
    resave(lambda _: {name: each.clone() for name, each in Oracle(source).model.state_dict().items()})(source, folder)


def pickled(source, folder):
    resave()(source, folder)
    torch.save(tensors_of(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def beside(name, keep_weights=False):
    def save(source, folder):
        resave()(source, folder)
        (folder / name).write_text("{}")
        if not keep_weights:
            (folder / "model.safetensors").unlink()

    return save


def adapter(source, folder):
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"base_model.model.q_proj.lora_A.weight": torch.ones(2, 64)}, folder / "adapter_model.safetensors")


def replaced_by(content):
    def save(source, folder):
        resave()(source, folder)
        (folder / "model.safetensors").write_bytes(content)

    return save


def huge_config(source, folder):
    resave()(source, folder)
    os.truncate(folder / "config.json", 1 << 36)


TINY_ITEMS = b'{"__metadata__": [%b[]]}' % (b"[]," * (1 << 19))


def crowded_config(source, folder):
    resave()(source, folder)
    (folder / "generation_config.json").write_bytes(TINY_ITEMS)


def pipe(source, folder):
    beside("other")(source, folder)
    os.mkfifo(folder / "model.safetensors")


ROTARY = {f"model.layers.0.self_attn.rotary_emb.{name}": torch.ones(8) for name in ("inv_freq", "cos_cached")}
SERVED = {
    "sharded": ("dense", sharded),
    "one file over stale shards": ("dense", stale_shards),
    "a tensor in two shards": ("dense", in_two_shards),
    "by FSDP2": ("dense", resave(architectures=["FSDPQwen2ForCausalLM"])),
    "no architecture": ("dense", resave(architectures=None)),
    "rotary tables": ("dense", adding(ROTARY)),
    "a value head": (
        "dense",
        adding({"v_head.summary.weight": torch.ones(1, 64), "v_head.steps": torch.ones(()).long()}),
    ),
    "no prefix": ("dense", renaming(lambda name: name.removeprefix("model."))),
    "bfloat16": ("dense", casting(torch.bfloat16)),
    "float16": ("dense", casting(torch.float16)),
    "float64": ("dense", casting(torch.float64)),
    "mixed types": ("dense", resave(lambda tensors: tensors | {EMBEDDING: tensors[EMBEDDING].bfloat16()})),
    "the base model": ("tied", lambda source, folder: Oracle(source).model.model.save_pretrained(folder)),
    "both tied tensors": ("tied", state_dict),
    "only the tied head": ("tied", renaming(lambda name: LM_HEAD if name == EMBEDDING else name)),
    "a tensor for each expert": ("experts", sharded),
    "fused experts": ("experts", state_dict),
}
REFUSED = {
    "a pickle": (pickled, "pytorch_model.bin is a pickle; load it with transformers and call save_pretrained"),
    "a PEFT adapter": (adapter, "holds a PEFT adapter"),
    "an adapter beside its model": (beside("adapter_config.json", keep_weights=True), "merge_and_unload"),
    "FSDP's shards": (beside("model_world_size_2_rank_0.pt"), "merge the shards"),
    "a distributed checkpoint": (beside("__0_0.distcp"), "distributed checkpoint"),
    "an unfinished save": (beside("model-00001-of-00002.safetensors"), "the save may be unfinished"),
    "compiled": (renaming("_orig_mod.{}".format), "no tensor '_orig_mod."),
    "wrapped": (renaming("module.{}".format), "no tensor 'module."),
    "a classifier's head": (adding({"score.weight": torch.ones(1, 64)}), "no tensor 'score.weight'"),
    "scales": (adding({"lm_head.weight_scale_inv": torch.ones(1)}), "'lm_head.weight_scale_inv' holds scales"),
    "an ungathered shard": (adding({NORM: torch.ones(0)}), f"'{NORM}' has shape (0,)"),
    "a Git LFS pointer": (replaced_by(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
    "an empty file": (replaced_by(b""), "ends too soon"),
    "a huge config": (huge_config, "config.json: it has over"),
    "a config of tiny items": (crowded_config, "generation_config.json: its JSON has over"),
    "a header of tiny items": (replaced_by(len(TINY_ITEMS).to_bytes(8, "little") + TINY_ITEMS), "its JSON has over"),
    "a pipe": (pipe, "has no model.safetensors"),
}


def stagings(folder, num_ranks=1, data_parallel=False):
    spec = describe(str(folder)).spec
    layouts = [WeightLayout(spec, Shard(rank, num_ranks, data_parallel)) for rank in range(num_ranks)]
    return [Staging(layout, "float32", "cpu") for layout in layouts]


def update(runner, folder) -> None:
    staging = Staging(runner.weights.layout, "float32", "cpu")
    staging.read_checkpoint(folder)
    runner.weights.require_tied(staging)
    runner.weights.commit(staging)


@pytest.mark.parametrize("way", SERVED)
def test_checkpoint_gives_the_model_of_transformers(way, models, tmp_path):
    kind, save = SERVED[way]
    save(models[kind][1], folder := tmp_path / "saved")
    launched, updated = load_runner(folder), load_runner(models[kind][0])
    assert_matches_transformers(generate(launched, PROMPTS, new_tokens=3), folder)
    update(updated, folder)
    assert updated.weights.checksum() == launched.weights.checksum()


@pytest.mark.parametrize("way", REFUSED)
def test_checkpoint_is_refused_with_its_cause(way, models, tmp_path):
    save, message = REFUSED[way]
    save(models["dense"][1], folder := tmp_path / "saved")
    with pytest.raises(LaunchError, match=re.escape(message)):
        describe(str(folder))
    with pytest.raises(WeightUpdateError, match=re.escape(message)):
        stagings(models["dense"][0])[0].read_checkpoint(folder)


def test_head_that_differs_is_untied_at_launch_and_refused_in_an_update(models, tmp_path):
    def nudged(tensors):
        head = tensors[EMBEDDING].clone()
        head[-1, -1] += 1
        return tensors | {LM_HEAD: head}

    resave(nudged)(models["tied"][0], folder := tmp_path / "saved")
    untied, tied = load_runner(folder), load_runner(models["tied"][0])
    assert not untied.weights.layout.spec.tied_embeddings
    assert_matches_transformers(generate(untied, PROMPTS, new_tokens=3), folder, tolerance=1e-4)
    update(untied, folder)
    with pytest.raises(WeightUpdateError, match=f"'{LM_HEAD}' differs from '{EMBEDDING}'"):
        update(tied, folder)
    with pytest.raises(WeightUpdateError, match="tie_word_embeddings is True"):
        update(untied, models["tied"][0])

    save_file({LM_HEAD: tensors_of(models["tied"][0])[EMBEDDING], NORM: torch.ones(64)}, tmp_path / "model.safetensors")
    update(tied, tmp_path)
    update(tied, models["tied"][1])
    with pytest.raises(WeightUpdateError, match="differs"):  # from the embedding that serves by now
        update(tied, tmp_path)


def test_digest_depends_on_the_content_alone(models, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "_PIECE_BYTES", 1000)
    source = models["experts"][0]
    state_dict(source, tmp_path / "fused")
    digests = {
        node_digest([staging.read_checkpoint(folder) for staging in stagings(source, *sharding)])
        for folder in (source, tmp_path / "fused")
        for sharding in [(1, False), (4, False), (2, True)]
    }
    weights = Weights(WeightLayout(describe(str(source)).spec), torch.float32, torch.device("cpu"), True)
    assert digests == {node_digest([weights.load(source, lambda fraction: None)])}

    (staging,), rng = stagings(source), random.Random(0)
    for _ in range(5):
        tensors = tensors_of(source)
        values = rng.choice(list(tensors.values())).view(torch.int32).view(-1)
        values[rng.randrange(len(values))] ^= 1
        save_file(tensors, tmp_path / "model.safetensors")
        digests.add(node_digest([staging.read_checkpoint(tmp_path)]))
    assert len(digests) == 6


def test_ranks_that_read_different_files_are_caught(models, tmp_path):
    digests = []
    for staging, source in zip(stagings(models["dense"][0], 2), models["dense"], strict=True):
        os.replace(shutil.copy(source / "model.safetensors", tmp_path / "next"), tmp_path / "model.safetensors")
        digests.append(staging.read_checkpoint(tmp_path))
    with pytest.raises(WeightUpdateError, match="changed while a node's ranks read it"):
        node_digest(digests)


def overwrite_in_place(source, target):
    times = target.stat()
    with target.open("r+b") as file:
        file.write(source.read_bytes())
    os.utime(target, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        shutil.copyfile,
        overwrite_in_place,
        lambda source, target: os.truncate(target, 100),
        lambda source, target: os.replace(shutil.copy(source, f"{target}.next"), target),
        lambda source, target: target.unlink(),
    ],
    ids=["copy", "in place", "truncate", "rename", "delete"],
)
@pytest.mark.parametrize("after_reads", [1, 10])
def test_file_that_changes_while_it_is_read_is_an_error(change, after_reads, models, tmp_path, monkeypatch):
    (staging,), reads, preadv = stagings(models["dense"][0]), [], os.preadv
    shutil.copytree(models["dense"][0], folder := tmp_path / "model")

    def interrupted(*arguments):
        if len(reads) == after_reads:
            change(models["dense"][1] / "model.safetensors", folder / "model.safetensors")
        reads.append(arguments)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", interrupted)
    with pytest.raises(WeightUpdateError, match=r"model\.safetensors"):
        staging.read_checkpoint(folder)
    assert staging.names == set()


def test_damaged_header_is_an_error_and_nothing_worse(models, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_file, "_CLOCK_TICK", 0)
    (staging,), rng = stagings(models["dense"][0]), random.Random(0)
    content, refused = (models["dense"][0] / "model.safetensors").read_bytes(), 0
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.randrange(8 + int.from_bytes(content[:8], "little"))] = rng.choice(b'09-[{"\xff')
        (tmp_path / "model.safetensors").write_bytes(damaged)
        try:
            staging.read_checkpoint(tmp_path)
        except WeightUpdateError:
            refused += 1
    assert refused > 180
