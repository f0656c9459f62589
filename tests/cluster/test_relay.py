"""Real nodes pass an update on to each other: the two decode nodes are written to, and the prefill node is not."""

import os
import signal
import time
from unittest import mock

import pytest
import torch

from pdray import WeightUpdateError
from pdray.transfer.tensor_writer import TensorWriter
from tests.engines import (
    Checkpoint,
    assert_matches,
    assert_sound,
    fresh_prompt,
    in_background,
    launch,
    params,
    wait_until,
)
from tests.faults import inside, wait_for_successor
from tests.fp8 import save_fp8_model
from tests.sharded_trainer import sharded_trainer
from tests.trainer import Trainer, ok

pytestmark = pytest.mark.long

SETTINGS = {"prefill": 1, "decode": 2, "kv_tokens": 2048}
NORM = "model.norm.weight"


def pids(engine):
    return {node["name"]: node["pid"] for node in engine.nodes()}


def assert_all_serve(engine, checkpoint):
    checksums = engine.weights_checksums()
    assert len(checksums) == 3 and len(set(checksums.values())) == 1
    assert_sound(engine, checkpoint)
    return checksums["prefill-0"]


def midway_through_a_relay(engine, action):
    """decode-0 does this once, when some of the bytes have landed."""

    def plant(actor):
        from pdray.transfer import tensor_writer

        weights = actor._driver.ranks.leader.weights

        def interrupted(held):
            for index, item in enumerate(held):
                if index == 9:
                    action()
                yield item

        def send(held, ranks):
            del weights._send
            with mock.patch.dict(tensor_writer._BUFFER_BYTES, cpu=4096):
                weights._send(interrupted(held), ranks)

        weights._send = send

    inside(engine, "decode-0", plant)


def forbid_joining(engine, node):
    """So that it can have an update only from a relay."""

    def plant(actor):
        actor._driver.ranks.leader.weights.install_from_peer = lambda _: os._exit(1)

    inside(engine, node, plant)


@pytest.mark.parametrize(
    ("victim", "number"),
    [("decode-0", signal.SIGKILL), ("decode-0", signal.SIGSTOP), ("prefill-0", signal.SIGKILL)],
    ids=["the relaying node dies", "the relaying node stalls", "the receiving node dies"],
)
def test_an_update_goes_ahead_past_a_node_lost_midway_through_a_relay(engine, checkpoints, victim, number):
    before = pids(engine)
    lost = before.pop(victim)
    forbid_joining(engine, "prefill-0")
    midway_through_a_relay(engine, lambda: os.kill(lost, number))

    engine.update_weights(checkpoints[1].tensors(), "next")

    assert {node["weight_version"] for node in engine.nodes() if node["name"] in before} == {"next"}
    wait_for_successor(engine, victim, lost)
    assert_all_serve(engine, checkpoints[1])
    assert before.items() < pids(engine).items()


def test_nodes_generate_while_they_relay(engine, checkpoints, tmp_path):
    def hold():
        (tmp_path / "held").touch()
        while not (tmp_path / "released").exists():
            time.sleep(0.01)

    midway_through_a_relay(engine, hold)
    update = in_background(engine.update_weights, checkpoints[1].tensors())
    try:
        wait_until((tmp_path / "held").exists)
        prompts = [fresh_prompt(90) for _ in range(4)]
        for prompt, result in zip(prompts, engine.generate(prompts, params(3)), strict=True):
            assert_matches(checkpoints[0].oracle, prompt, result)
    finally:
        (tmp_path / "released").touch()
    update.result()
    assert_all_serve(engine, checkpoints[1])


def test_a_node_checks_what_is_relayed_to_it(engine, checkpoints):
    def plant(actor):
        weights = actor._driver.ranks.leader.weights

        def send(held, ranks):
            del weights._send
            weights._send(((entry, values * torch.nan) for entry, values in held), ranks)

        weights._send = send

    inside(engine, "decode-0", plant)
    with pytest.raises(WeightUpdateError, match="not finite"):
        engine.update_weights(checkpoints[1].tensors())
    assert_all_serve(engine, checkpoints[0])


@pytest.mark.parametrize("transport", ["direct", "tcp"])
def test_every_way_of_sending_reaches_a_node_of_another_sharding(shared_ray, tmp_path, transport):
    models = [
        save_fp8_model(tmp_path / str(seed) / "model", "qwen3_moe", seed, tie_word_embeddings=True) for seed in (0, 1)
    ]
    first, second = models
    twins = [Checkpoint(model.twin) for model in models]
    with launch(first.source, transport, quantization="fp8", port=0, prefill_tp=2, **SETTINGS) as engine:
        forbid_joining(engine, "prefill-0")
        before, checksum = pids(engine), assert_all_serve(engine, twins[0])

        with mock.patch.object(TensorWriter, "write", autospec=True, side_effect=TensorWriter.write) as write:
            engine.update_weights(second.floats)
        assert len(write.call_args.args[2]) == 2
        other = assert_all_serve(engine, twins[1])

        engine.update_weights({NORM: 2 * second.floats[NORM]}, partial=True)
        assert len(set(engine.weights_checksums().values()) - {other}) == 1
        engine.stage_weights({NORM: second.floats[NORM]})
        engine.commit_weights(partial=True)
        assert assert_all_serve(engine, twins[1]) == other

        trainer, items = Trainer(engine), list(first.tensors.items())
        for index in range(3):
            ok(trainer.send(items[index::3]))
        assert assert_all_serve(engine, twins[0]) == checksum

        for level, model, twin in zip((1, 2), models[::-1], twins[::-1], strict=True):
            items = list(model.tensors.items())
            engine.stage_weights(items[::2])
            engine.sleep(level)
            engine.stage_weights(items[1::2])
            engine.commit_weights()
            engine.wake_up()
            assert_all_serve(engine, twin)
        assert pids(engine) == before


def test_a_sharded_trainers_update_is_relayed(engine, checkpoints):
    folder = checkpoints[1].folder
    midway_through_a_relay(engine, lambda: None)
    with sharded_trainer(engine, 2) as trainer:
        trainer.run(lambda rank: rank.load(folder, fsdp=2))
        trainer.run(lambda rank: rank.engine.update_weights(rank.model))
    assert not inside(engine, "decode-0", lambda actor: "_send" in vars(actor._driver.ranks.leader.weights))
    assert_all_serve(engine, checkpoints[1])
