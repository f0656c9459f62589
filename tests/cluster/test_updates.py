import os
import random
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import pdray
from tests.engines import assert_matches, assert_sound, fresh_prompt, params, total, wait_until
from tests.faults import die_when_committing, inside, kill_actor, signal_node, wait_for_successor

SETTINGS = {"kv_tokens": 2048}
LAST = "model.norm.weight"


def spoil(tensors, fault):
    """The fault is in the tensor that is sent last."""
    last = tensors.pop(LAST)
    match fault:
        case "misnamed":
            tensors[LAST + "s"] = last
        case "misshapen":
            tensors[LAST] = last[:-1]
        case "nan":
            tensors[LAST] = last * torch.nan
        case "infinite after the cast":
            tensors[LAST] = last.double() * 1e300
        case "integers":
            tensors[LAST] = last.int()
    return tensors


def assert_serves(engine, checkpoint, version):
    assert {node["weight_version"] for node in engine.nodes()} == {version} == {engine.weight_version}
    assert len(set(engine.weights_checksums().values())) == 1
    assert_sound(engine, checkpoint)


@pytest.mark.parametrize("source", ["tensors", "disk"])
@pytest.mark.parametrize("fault", ["misnamed", "misshapen", "missing", "nan", "infinite after the cast", "integers"])
def test_a_bad_update_names_its_tensor_and_changes_nothing(engine, checkpoints, tmp_path, source, fault):
    tensors, before = spoil(checkpoints[1].tensors(), fault), engine.weights_checksums()
    save_file(tensors, tmp_path / "model.safetensors")

    with pytest.raises(pdray.WeightUpdateError, match=LAST):
        engine.update_weights(tensors, "bad") if source == "tensors" else engine.update_weights_from_disk(tmp_path)

    assert engine.weights_checksums() == before
    assert_serves(engine, checkpoints[0], "start")


def test_a_truncated_file_or_a_missing_folder_changes_nothing(engine, checkpoints, tmp_path):
    (tmp_path / "model.safetensors").write_bytes((checkpoints[1].folder / "model.safetensors").read_bytes()[:-100])
    for folder, message in (tmp_path, "model.safetensors"), (tmp_path / "gone", "no checkpoint folder"):
        with pytest.raises(pdray.WeightUpdateError, match=message):
            engine.update_weights_from_disk(folder, "bad")
    assert_serves(engine, checkpoints[0], "start")


def test_one_tensor_a_call_in_any_order_equals_all_at_once(engine, checkpoints):
    items = list(checkpoints[1].tensors().items())
    random.Random(0).shuffle(items)
    for item in items:
        engine.stage_weights([item])
    assert_serves(engine, checkpoints[0], "start")

    engine.commit_weights("in_place", weight_version=1)

    assert_serves(engine, checkpoints[1], "1")
    in_buckets = engine.weights_checksums()
    engine.update_weights(checkpoints[1].oracle.model.named_parameters(), 2)
    assert engine.weights_checksums() == in_buckets


def test_a_partial_update_changes_only_its_tensors(engine, checkpoints):
    name = "model.layers.1.self_attn.k_proj.weight"
    changed = {name: checkpoints[1].tensors()[name]}
    engine.update_weights(changed, "partial", partial=True)
    partial = engine.weights_checksums()

    engine.update_weights(checkpoints[0].tensors() | changed, "whole")
    assert engine.weights_checksums() == partial
    engine.update_weights(checkpoints[0].tensors(), "first")
    assert engine.weights_checksums() != partial


def test_an_unnamed_update_gets_a_new_name_and_retires_old_kv(engine, checkpoints):
    prompt = fresh_prompt(100)
    engine.generate(prompt, params(1))
    engine.update_weights(checkpoints[1].tensors())
    (result,) = engine.generate(prompt, params(3))
    assert_matches(checkpoints[1].oracle, prompt, result)
    engine.update_weights(checkpoints[2].tensors())
    assert len({"start", result.weight_version, engine.weight_version}) == 3


def test_only_the_handle_that_staged_weights_commits_them(engine, checkpoints):
    engine.stage_weights(checkpoints[1].tensors())
    with pdray.connect(engine.name) as other:
        other.pause_generation()
        other.continue_generation()
    assert_serves(engine, checkpoints[0], "start")
    engine.commit_weights(weight_version="mine")
    assert_serves(engine, checkpoints[1], "mine")


def test_a_continue_fails_if_another_handle_replaced_what_was_staged(engine, checkpoints):
    engine.pause_generation()
    engine.stage_weights(checkpoints[1].tensors())
    with pdray.connect(engine.name) as other:
        other.update_weights(checkpoints[2].tensors(), "theirs")
    with pytest.raises(pdray.WeightUpdateError, match="another caller's update replaced it"):
        engine.continue_generation()
    assert_serves(engine, checkpoints[2], "theirs")


def test_continue_commits_a_complete_update(engine, checkpoints):
    engine.pause_generation()
    engine.stage_weights(checkpoints[1].folder)
    engine.continue_generation()
    assert_sound(engine, checkpoints[1])


def test_continue_discards_an_incomplete_update_and_resumes(engine, checkpoints):
    engine.pause_generation()
    engine.stage_weights(spoil(checkpoints[1].tensors(), "missing"))
    with pytest.raises(pdray.WeightUpdateError, match=f"lacks 1 tensors: {LAST}"):
        engine.continue_generation()
    assert_serves(engine, checkpoints[0], "start")
    with pytest.raises(pdray.WeightUpdateError, match="nothing staged"):
        engine.commit_weights()


def test_discarded_or_foreign_tensors_never_join_an_update(engine, checkpoints):
    before = engine.weights_checksums()
    same = {LAST: checkpoints[0].tensors()[LAST]}
    engine.stage_weights(checkpoints[1].tensors())
    engine.discard_weights()
    engine.stage_weights(same)
    engine.commit_weights(partial=True)
    with pdray.connect(engine.name) as other:
        other.stage_weights(checkpoints[1].tensors())
    engine.stage_weights(same)
    engine.commit_weights(partial=True)
    assert engine.weights_checksums() == before


def test_a_caller_whose_buckets_were_replaced_is_told(engine, checkpoints):
    first, second, *_ = checkpoints[1].tensors().items()
    engine.stage_weights([first])
    with pdray.connect(engine.name) as other:
        other.stage_weights(checkpoints[2].tensors())
        with pytest.raises(pdray.WeightUpdateError, match="replaced or lost"):
            engine.stage_weights([second])
        other.commit_weights(weight_version="theirs")
    assert_serves(engine, checkpoints[2], "theirs")


@pytest.mark.long
def test_a_trainer_that_falls_silent_loses_its_turn(engine, checkpoints, monkeypatch):
    monkeypatch.setattr("pdray.client.weight_sender._RENEW_SECONDS", 60)

    def hanging():
        yield from checkpoints[1].tensors().items()
        with pdray.connect(engine.name) as other:
            other.update_weights_from_disk(checkpoints[2].folder, "theirs")

    with pytest.raises(pdray.WeightUpdateError, match="its writer was silent"):
        engine.update_weights(hanging())
    assert_serves(engine, checkpoints[2], "theirs")


TRAINER = """
import os, signal, sys, pdray
from safetensors.torch import load_file
import pdray.transfer.tensor_writer as writer

writer._BUFFER_BYTES["cpu"] = 4096  # so that bytes have landed by the time it stops

def tensors():
    for index, item in enumerate(load_file(sys.argv[2]).items()):
        if index == 9:
            os.kill(os.getpid(), int(sys.argv[3]))
        yield item

pdray.connect(sys.argv[1]).update_weights(tensors(), "lost")
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
def test_a_trainer_lost_midway_changes_nothing(engine, checkpoints, number):
    file = checkpoints[1].folder / "model.safetensors"
    command = [sys.executable, "-c", TRAINER, engine.name, file, str(int(number))]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as trainer:
        try:
            wait_until(lambda: inside(engine, "decode-0", lambda actor: actor._driver.ranks.leader.weights._writers))
            assert_serves(engine, checkpoints[0], "start")
            engine.stage_weights(checkpoints[2].tensors())
        finally:
            trainer.send_signal(signal.SIGCONT)  # its writes now come late
        assert ("WeightUpdateError" in trainer.stderr.read()) == (number == signal.SIGSTOP)
    engine.commit_weights(weight_version="next")
    assert_serves(engine, checkpoints[2], "next")


def test_storage_never_moves(engine, checkpoints):
    def addresses(actor):
        tensors = actor._driver.ranks.leader.runner.weights.tensors.values()
        return [torch.ops.mkldnn.data_ptr(tensor) if tensor.is_mkldnn else tensor.data_ptr() for tensor in tensors]

    before = inside(engine, "decode-0", addresses)
    for checkpoint in checkpoints[1], checkpoints[0]:
        engine.update_weights(checkpoint.tensors())
        assert inside(engine, "decode-0", addresses) == before
        assert_sound(engine, checkpoint)


def test_a_restarted_node_gets_the_weights_from_a_peer_and_then_the_round_that_it_missed(engine, checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints[1].folder, tmp_path / "step")
    engine.update_weights_from_disk(folder, "next")
    shutil.rmtree(folder)
    first, *rest = checkpoints[2].tensors().items()
    killed = []

    def as_a_node_dies():
        killed.append(signal_node(engine, "decode-0", signal.SIGKILL))
        yield first

    engine.stage_weights(as_a_node_dies())
    wait_for_successor(engine, "decode-0", *killed)

    assert_serves(engine, checkpoints[1], "next")
    assert total(engine, "kv_bytes_received") > 0
    pids = [node["pid"] for node in engine.nodes()]
    engine.stage_weights(rest)
    engine.commit_weights(weight_version="last")
    assert_serves(engine, checkpoints[2], "last")
    assert [node["pid"] for node in engine.nodes()] == pids


@pytest.mark.long
def test_a_full_update_replaces_last_holders_that_stay_stopped(engine, checkpoints):
    for node in engine.nodes():
        os.kill(node["pid"], signal.SIGSTOP)
    engine.update_weights(checkpoints[1].tensors(), "next")
    wait_until(lambda: not engine.status()["problems"])
    assert_serves(engine, checkpoints[1], "next")


def test_an_update_rolls_forward_past_a_node_that_dies_committing(engine, checkpoints):
    die_when_committing(engine, "prefill-0")
    engine.update_weights(checkpoints[1].tensors(), "next")
    wait_until(lambda: len(engine.weights_checksums()) == 2)
    assert_serves(engine, checkpoints[1], "next")


@pytest.mark.parametrize("controller_too", [False, True])
def test_with_no_holder_left_the_engine_waits_for_a_full_update(engine, checkpoints, controller_too):
    engine.update_weights(checkpoints[1].tensors(), "next")
    pids = [node["pid"] for node in engine.nodes()]
    for pid in pids + [inside(engine, "controller", lambda _: os.getpid())] * controller_too:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: sum("send a full update" in problem for problem in engine.status()["problems"]) == 2)
    assert not engine.status()["healthy"]
    with pytest.raises(pdray.WeightUpdateError, match="lacks"):
        engine.update_weights({LAST: checkpoints[2].tensors()[LAST]}, partial=True)

    engine.update_weights(checkpoints[2].tensors(), "again")

    assert_serves(engine, checkpoints[2], "again")


def test_a_new_controller_recovers_the_pause_and_the_version(engine, checkpoints):
    engine.pause_generation("in_place")
    engine.update_weights(checkpoints[1].tensors(), "next")
    pids = [node["pid"] for node in engine.nodes()]

    kill_actor(engine, "controller")

    status = engine.status()
    assert (status["gate"], status["weight_version"]) == ("in_place", "next")
    engine.continue_generation()
    assert [node["pid"] for node in engine.nodes()] == pids
    assert_serves(engine, checkpoints[1], "next")


def test_a_continue_says_that_staged_weights_were_lost_with_the_controller(engine, checkpoints):
    engine.pause_generation()
    engine.stage_weights(checkpoints[1].tensors())
    kill_actor(engine, "controller")
    with pytest.raises(pdray.WeightUpdateError, match="an update was lost: the controller was replaced"):
        engine.continue_generation()
    assert_serves(engine, checkpoints[0], "start")


def test_a_new_controller_finishes_a_commit_that_it_finds(engine, checkpoints):
    controller = inside(engine, "controller", lambda _: os.getpid())

    def plant(actor):
        weights = actor._driver.ranks.leader.weights

        def commit():
            del weights.commit
            os.kill(controller, signal.SIGKILL)
            weights.commit()

        weights.commit = commit

    inside(engine, "decode-0", plant)
    with pytest.raises(pdray.EngineUnavailableError, match="on all nodes or on none"):
        engine.update_weights(checkpoints[1].tensors(), "next")
    wait_until(lambda: engine.status()["gate"] == "open")
    assert_serves(engine, checkpoints[1], "next")


@pytest.mark.long
def test_a_stopped_controller_is_replaced(engine, checkpoints):
    os.kill(inside(engine, "controller", lambda _: os.getpid()), signal.SIGSTOP)
    prompt = fresh_prompt(90)
    assert_matches(checkpoints[0].oracle, prompt, *engine.generate(prompt, params(3)))
    assert engine.weight_version == "start"


@pytest.mark.gpu
def test_tensors_may_come_from_gpu_memory(engine, checkpoints):
    engine.update_weights({name: tensor.cuda() for name, tensor in checkpoints[1].tensors().items()}, "gpu")
    assert_serves(engine, checkpoints[1], "gpu")
