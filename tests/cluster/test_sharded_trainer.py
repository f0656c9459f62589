"""Real FSDP2 ranks update tensor-parallel nodes, with no gather."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import ray
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

from pdray import InvalidRequestError, WeightUpdateError
from pdray.core.controller import leases
from pdray.core.controller.leases import LEASE_SECONDS
from tests.engines import Checkpoint, assert_sound, launch
from tests.faults import inside
from tests.fp8 import save_fp8_model
from tests.models import Oracle, save_random_model
from tests.sharded_trainer import sharded_trainer
from tests.sharding import PACKED

SETTINGS = {"prefill": 0, "decode_tp": 2, "kv_tokens": 2048}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    shape = {"vocab_size": 515, "intermediate_size": 151, "mlp_only_layers": [0], "tie_word_embeddings": True}
    return [
        Checkpoint(save_random_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", seed, **shape)) for seed in (0, 1)
    ]


@pytest.fixture(scope="module")
def ranks(cluster):
    with sharded_trainer(cluster, 3) as trainer:
        yield trainer


@pytest.fixture
def trainer(ranks, engine, checkpoints):
    """Holds the second checkpoint, while the engine serves the first."""
    folder = checkpoints[1].folder
    ranks.run(lambda rank: rank.load(folder, fsdp=3))
    return ranks


def assert_serves(engine, checkpoint, version):
    assert engine.weight_version == version
    assert_sound(engine, checkpoint)


def assert_holds(engine, tensors):
    before = engine.weights_checksums()
    engine.update_weights(tensors)
    assert engine.weights_checksums() == before


def common_error(outcomes):
    assert {type(each) for each in outcomes} == {WeightUpdateError}, outcomes
    (message,) = set(map(str, outcomes))
    return message


def test_each_rank_sends_a_third_and_gathers_nothing(engine, trainer, checkpoints):
    counts, collectives = zip(*trainer.run(lambda rank: rank.watched_update("sharded")), strict=True)
    assert sum(counts) == checkpoints[1].oracle.model.num_parameters()
    assert max(counts) < 0.4 * sum(counts)
    assert collectives == ([], [], [])
    assert_serves(engine, checkpoints[1], "sharded")
    assert_holds(engine, checkpoints[1].tensors())


@pytest.mark.long
@pytest.mark.parametrize("form", ["module", "named_parameters", "state_dict"])
def test_the_engine_follows_a_training_step(engine, trainer, form):
    def step(rank):
        rank.train()
        with torch.no_grad():
            rank.model(torch.tensor([[1, 2]]))  # after which FSDP2 leaves the root's parameters whole
        model = torch.compile(rank.model)
        rank.call_in_its_own_way("update_weights", model if form == "module" else getattr(model, form)(), 1)
        return rank.gathered()

    assert_holds(engine, trainer.run(step)[0])


@pytest.mark.parametrize("ending", ["commit_weights", pytest.param("continue_generation", marks=pytest.mark.long)])
def test_buckets_add_up_even_if_one_has_no_shard(engine, trainer, checkpoints, ending):
    def stage(rank):
        tensors = rank.model.state_dict()
        norm = tensors.pop(NORM).full_tensor()
        for bucket in list(tensors.items())[::2], {NORM: norm}, list(tensors.items())[1::2]:
            rank.call_in_its_own_way("stage_weights", bucket)

    trainer.run(stage)
    assert_serves(engine, checkpoints[0], "start")
    if ending == "continue_generation":
        engine.pause_generation()
    trainer.run(lambda rank: rank.call_in_its_own_way(ending))
    assert_sound(engine, checkpoints[1])


@pytest.mark.long
def test_buckets_that_were_replaced_or_discarded_never_join_another_update(engine, trainer, checkpoints):
    def stage(rank):
        rank.engine.stage_weights(rank.model)

    trainer.run(stage)
    engine.stage_weights(checkpoints[0].tensors())
    assert "another caller's update replaced it" in common_error(trainer.outcomes(stage))
    engine.commit_weights(weight_version="theirs")

    trainer.run(stage)
    assert {type(each) for each in trainer.outcomes(lambda rank: rank.engine.stage_weights("."))} == {
        InvalidRequestError
    }
    trainer.run(lambda rank: rank.engine.discard_weights())
    trainer.run(lambda rank: rank.engine.stage_weights({NORM: rank.model.model.norm.weight}))
    assert "lacks" in common_error(trainer.outcomes(lambda rank: rank.engine.commit_weights()))
    assert_serves(engine, checkpoints[0], "theirs")


def test_what_is_wrong_on_one_rank_fails_all_alike(engine, trainer, checkpoints):
    def update(rank, fault):
        tensors, is_faulty = rank.model.state_dict(), rank.number == 1
        if fault == "untied":
            tensors["lm_head.weight"] = tensors["lm_head.weight"].clone()
            tensors["lm_head.weight"].to_local()[-1, -1] += is_faulty
        elif fault == "alone" and is_faulty:
            rank.engine.stage_weights({NORM: torch.ones(64)})
        elif fault == "misnamed" and is_faulty:
            tensors["model.nrom.weight"] = tensors.pop(NORM)
        elif fault == "missing" and is_faulty:
            del tensors[NORM]
        if fault == "alone":
            return rank.engine.stage_weights(tensors)
        return rank.engine.update_weights(tensors, int(fault == "version" and is_faulty), partial=True)

    causes = {
        "untied": "'lm_head.weight' differs",
        "alone": "rank 1 failed: it had staged other weights by itself",
        "misnamed": "rank 1 failed: the model has no tensor 'model.nrom.weight'",
        "missing": f"lacks 1 tensors: {NORM}",
        "version": "rank 1 called update_weights(weight_version='1'",
    }
    for fault, cause in causes.items():
        assert cause in common_error(trainer.outcomes(lambda rank, fault=fault: update(rank, fault)))
    assert_serves(engine, checkpoints[0], "start")


@pytest.mark.long
def test_a_call_from_one_rank_changes_nothing(engine, trainer, checkpoints):
    def alone(rank):
        with mock.patch("pdray.client.trainer_ranks.MEETING_TIMEOUT", 0.1):
            rank.engine.update_weights(rank.model)

    def late_shards(rank):
        rank.engine.update_weights(iter([(NORM, torch.ones(64)), *rank.model.named_parameters()]))

    assert "ranks [1, 2] did not call" in common_error(trainer.outcomes(alone, slice(1)))
    assert "iterator began with a whole one" in common_error(trainer.outcomes(late_shards, slice(1)))
    assert_serves(engine, checkpoints[0], "start")


def test_a_bucket_that_is_sent_again_after_a_missed_meeting_adds_to_the_earlier_ones(engine, trainer, checkpoints):
    def stage(rank, half):
        rank.engine.stage_weights(list(rank.model.state_dict().items())[half::2])

    def without_the_last_rank(rank):
        with mock.patch("pdray.client.trainer_ranks.MEETING_TIMEOUT", 0.1):
            stage(rank, 1)

    trainer.run(lambda rank: stage(rank, 0))
    assert "did not call" in common_error(trainer.outcomes(without_the_last_rank, slice(1)))
    trainer.run(lambda rank: stage(rank, 1))
    trainer.run(lambda rank: rank.engine.commit_weights(weight_version="both", partial=True))
    assert_serves(engine, checkpoints[1], "both")


@pytest.mark.long
@pytest.mark.parametrize(("level", "awake"), [(1, None), (2, None), (2, ["weights"])])
def test_a_sleeping_engine_takes_shards(engine, trainer, checkpoints, level, awake):
    engine.sleep(level)
    if awake:
        engine.wake_up(awake)
    trainer.run(lambda rank: rank.engine.update_weights(rank.model, "asleep"))
    engine.wake_up()
    assert_serves(engine, checkpoints[1], "asleep")


@pytest.mark.long
def test_fsdp1s_pieces_are_refused_and_its_full_state_dict_is_taken(engine, ranks, checkpoints):
    def update(rank, kind):
        model = FullyShardedDataParallel(Oracle(folder).model, device_id=torch.device("cpu"), use_orig_params=True)
        if kind:
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType[kind])
            model = model.state_dict()
        if rank.number == 0:
            rank.engine.update_weights(model, "fsdp1")

    folder = checkpoints[1].folder
    assert "piece of FSDP1's flat parameter" in str(ranks.outcomes(lambda rank: update(rank, None))[0])
    assert "is a ShardedTensor" in str(ranks.outcomes(lambda rank: update(rank, "SHARDED_STATE_DICT"))[0])
    assert_serves(engine, checkpoints[0], "start")
    ranks.run(lambda rank: update(rank, "FULL_STATE_DICT"))
    assert_serves(engine, checkpoints[1], "fsdp1")


def test_killing_a_rank_midway_changes_nothing(engine, trainer, checkpoints):
    """It is the last to use these ranks."""

    def update(rank):
        def tensors():
            for index, item in enumerate(rank.model.named_parameters()):
                if (rank.number, index) == (0, 12):
                    os.kill(os.getpid(), signal.SIGKILL)
                yield item

        buffers = rank.engine._handle.connect().sender._writer._buffers
        for device in buffers:
            buffers[device] = buffers[device][:4096]  # so that bytes have landed by then
        rank.engine.update_weights(tensors(), "lost")

    trainer.run(lambda rank: rank.engine.stage_weights(rank.model))  # all of it, which must not stand in for the rest
    inside(engine, "controller", lambda _: setattr(leases, "LEASE_SECONDS", 3))
    before, victim = engine.weights_checksums(), trainer.actors[0].run.remote(update)
    outcomes = trainer.outcomes(update, slice(1, None))
    inside(engine, "controller", lambda _: setattr(leases, "LEASE_SECONDS", LEASE_SECONDS))
    assert "its writer was silent" in common_error(outcomes)
    with pytest.raises(ray.exceptions.ActorDiedError):
        ray.get(victim)
    assert engine.weights_checksums() == before
    assert_serves(engine, checkpoints[0], "start")


PROGRAM = """
import os, sys, pdray, torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

name, file, rank, port = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
if rank:
    store = dist.TCPStore("127.0.0.1", int(port))
else:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    print(store.port, flush=True)
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
mesh, engine = init_device_mesh("cpu", (2,)), pdray.connect(name)
tensors = [(key, distribute_tensor(each, mesh, [Shard(0)])) for key, each in load_file(file).items()]

def until(fault):
    yield from tensors[:5]
    if rank == 0:
        fault()
    yield from tensors[5:]

for version, fault in ("raised", lambda: 1 / 0), ("whole", int), ("died", lambda: os._exit(0)):
    try:
        print("outcome:", engine.update_weights(until(fault), version), flush=True)
    except Exception as error:
        print("outcome:", repr(error), flush=True)
"""


@pytest.mark.long
def test_ranks_outside_ray_outlive_the_host_of_their_store(engine, checkpoints):
    def start(*arguments):
        command = [sys.executable, "-c", PROGRAM, engine.name, checkpoints[1].folder / "model.safetensors", *arguments]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        )

    with start("0", "") as host, start("1", host.stdout.readline()) as other:
        first, second = ([line for line in each.stdout if line.startswith("outcome:")] for each in (host, other))
    assert first == ["outcome: ZeroDivisionError('division by zero')\n", "outcome: None\n"]
    assert "rank 0 failed: ZeroDivisionError" in second[0]
    assert second[1] == first[1]
    assert "its writer was silent for 10 s" in second[2]
    assert_serves(engine, checkpoints[1], "whole")


@pytest.mark.long
def test_four_ranks_in_two_dimensions_send_each_value_once(engine, checkpoints):
    folder = checkpoints[1].folder
    with sharded_trainer(engine, 4) as trainer:
        for sharding in (
            {"replicate": 2, "fsdp": 2},
            {"fsdp": 2, "tp": 2},
            {"fsdp": 2, "tp": 2, "experts": PACKED},
            {"replicate": 2, "tp": 2},
        ):
            engine.update_weights(checkpoints[0].tensors())
            trainer.run(lambda rank, sharding=sharding: rank.load(folder, **sharding))
            sent = trainer.run(lambda rank: rank.watched_update("2-D"))
            assert sum(count for count, _ in sent) == checkpoints[1].oracle.model.num_parameters()
            assert_holds(engine, checkpoints[1].tensors())


@pytest.mark.long
def test_no_rank_grows_by_a_copy_of_the_weights(shared_ray, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "vocab_size": 8192}
    old, new = (Checkpoint(save_random_model(tmp_path / str(seed), seed=seed, **sizes)) for seed in range(2))
    folder, num_bytes = new.folder, (new.folder / "model.safetensors").stat().st_size
    with launch(old, **SETTINGS | {"decode": 2}) as engine, sharded_trainer(engine, 3) as trainer:
        trainer.run(lambda rank: rank.load(folder, fsdp=3))
        growths = trainer.run(lambda rank: rank.growth_in_update())
        staged = inside(engine, "decode-0", lambda actor: len(actor._driver.ranks.leader.weights._staging.buffer))
        print(f"{num_bytes=} {growths=} {staged=}")
        assert max(growths) < num_bytes / 5
        assert staged < 0.51 * num_bytes
        assert_sound(engine, new)
        assert_holds(engine, new.tensors())


@pytest.mark.long
def test_an_engine_in_fp8_takes_shards_of_whole_blocks(shared_ray, tmp_path):
    sizes = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 128}
    old, new = (save_fp8_model(tmp_path / str(seed), "qwen3_moe", seed, **sizes) for seed in range(2))
    folder = new.source
    with launch(old.source, quantization="fp8", **SETTINGS) as engine, sharded_trainer(engine, 2) as trainer:
        trainer.run(lambda rank: rank.load(folder, fsdp=2, fsdp_axis=2))
        outcomes = trainer.outcomes(lambda rank: rank.engine.update_weights(rank.model))
        assert "has columns" in common_error(outcomes)
        assert_sound(engine, Checkpoint(old.twin))
        trainer.run(lambda rank: rank.load(folder, fsdp=2))
        trainer.run(lambda rank: rank.engine.update_weights(rank.model))
        assert_sound(engine, Checkpoint(new.twin))
        assert_holds(engine, new.tensors)
