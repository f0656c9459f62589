"""An engine that holds a checkpoint of floats in FP8, through updates of either form from each source."""

import os
import signal

import pytest
import torch

from pdray import WeightUpdateError
from tests.engines import Checkpoint, assert_matches, assert_sound, fresh_prompt, launch, node_named, params, total
from tests.faults import wait_for_successor
from tests.fp8 import save_fp8_model
from tests.models import HYBRID
from tests.trainer import Trainer, ok, refused

KEYS = "model.layers.1.self_attn.k_proj.weight"
SCALES = f"{KEYS}_scale_inv"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [save_fp8_model(tmp_path_factory.mktemp("fp8") / "model", "qwen3_moe", seed) for seed in range(2)]


@pytest.fixture(scope="module")
def launched(models):
    with launch(models[0].source, quantization="fp8", port=0, kv_tokens=2048) as engine:
        assert engine.status()["quantization"] == "fp8"
        assert_serves(engine, models[0])
        yield engine


@pytest.fixture
def engine(launched, models):
    launched.update_weights_from_disk(models[0].folder)
    return launched


def assert_serves(engine, model):
    assert_sound(engine, Checkpoint(model.twin))
    (checksum,) = set(engine.weights_checksums().values())
    return checksum


def scales_last(tensors):
    return [[item for item in tensors.items() if item[0].endswith("_scale_inv") == last] for last in (False, True)]


def test_every_source_and_form_gives_the_same_weights(engine, models):
    first, second = models
    checksum = assert_serves(engine, first)
    engine.update_weights_from_disk(second.source)
    other = assert_serves(engine, second)
    for bucket in scales_last(first.tensors):
        engine.stage_weights(bucket)
    engine.commit_weights()
    assert assert_serves(engine, first) == checksum
    engine.update_weights(second.floats)
    assert assert_serves(engine, second) == other


def test_a_broadcast_commits_only_once_the_scales_have_come(engine, models):
    trainer, (values, scales) = Trainer(engine), scales_last(models[1].tensors)
    ok(trainer.send(values))
    assert_serves(engine, models[0])
    ok(trainer.send(scales, load_format="flattened_bucket"))
    assert_serves(engine, models[1])
    ok(trainer.send(list(models[0].floats.items())))
    assert_serves(engine, models[0])

    ok(trainer.send(scales))
    cast = [(name, tensor.bfloat16()) for name, tensor in values]
    assert "in float8_e4m3fn; send both" in refused(trainer.send(cast, load_format="flattened_bucket"))
    engine.continue_generation()
    assert_serves(engine, models[0])


def test_a_partial_update_needs_both_halves(engine, models):
    before, own = engine.weights_checksums(), models[1].tensors
    for half, lacking in (KEYS, f"its scales, '{SCALES}'"), (SCALES, f"'{KEYS}' in float8_e4m3fn"):
        with pytest.raises(WeightUpdateError, match=f"'{half}' came without {lacking}"):
            engine.update_weights({half: own[half]}, partial=True)
    assert engine.weights_checksums() == before
    engine.update_weights({KEYS: own[KEYS], SCALES: own[SCALES]}, partial=True)
    assert engine.weights_checksums() != before
    engine.update_weights({KEYS: models[0].floats[KEYS]}, partial=True)
    assert engine.weights_checksums() == before


def test_values_never_serve_with_the_scales_of_another_form(engine, models):
    before, (values, scales) = engine.weights_checksums(), scales_last(models[1].tensors)
    floats = list(models[0].floats.items())
    for buckets in [values, floats, scales], [scales, floats, values], [values + floats + scales]:
        for bucket in buckets:
            engine.stage_weights(bucket)
        with pytest.raises(WeightUpdateError, match="came both in float8_e4m3fn and in 16 or 32 bits"):
            engine.commit_weights()
    for first, last in (values, scales), (scales, values):
        for source in first, models[0].folder, last:
            engine.stage_weights(source)
        with pytest.raises(WeightUpdateError, match="came without"):
            engine.commit_weights()
    assert engine.weights_checksums() == before

    for source in floats, values, models[0].source, values, scales:
        engine.stage_weights(source)
    engine.commit_weights()
    assert_serves(engine, models[1])


@pytest.mark.long
def test_a_restarted_node_copies_the_weights_in_fp8(engine, models):
    engine.update_weights(models[1].floats)
    os.kill(pid := node_named(engine, "decode-0")["pid"], signal.SIGKILL)
    wait_for_successor(engine, "decode-0", pid)
    assert_serves(engine, models[1])


def as_published(tensors):
    """With the long prefix, between tensors that text has no use for."""
    text = [(name.replace("model.", "model.language_model.", 1), tensor) for name, tensor in tensors.items()]
    draft = "mtp.layers.0.self_attn.q_proj.weight"
    extras = {draft: torch.ones(3, 3).to(torch.float8_e4m3fn), f"{draft}_scale_inv": torch.ones(1, 1)}
    return [("model.visual.pos_embed.weight", torch.ones(3, 3)), *text, *extras.items()]


@pytest.mark.long
def test_qwen3_5_on_data_parallel_ranks_sleeps_and_takes_tensors_as_published(shared_ray, tmp_path):
    old, new = (save_fp8_model(tmp_path / str(seed), HYBRID, seed) for seed in range(2))
    settings = {"prefill": 0, "dp_attention": 2, "kv_tokens": 2048, "host_cache_tokens": 8192, "port": 0}
    with launch(old.folder, **settings) as engine:
        prompt = fresh_prompt(100)
        engine.generate(prompt, params(8))
        engine.sleep(level=1)
        engine.wake_up()
        (result,) = engine.generate(prompt, params(8))
        assert (result.cached_tokens, total(engine, "host_states_loaded")) == (99, 1)
        assert_matches(Checkpoint(old.twin).oracle, prompt, result)

        for model, tensors in (new, new.tensors), (old, old.floats):
            engine.sleep(level=2)
            engine.wake_up(["weights"])
            engine.update_weights(as_published(tensors))
            engine.wake_up(["kv_cache"])
            assert_matches(Checkpoint(model.twin).oracle, prompt, *engine.generate(prompt, params(8)))

        trainer, tensors = Trainer(engine), as_published(new.tensors)
        for bucket in tensors[:1], tensors[1:-2], tensors[-2:]:  # the second commits
            ok(trainer.send(bucket))
        engine.continue_generation()
        assert_serves(engine, new)
