"""A GPU engine in bfloat16: its accuracy, and an update from each source."""

import contextlib
import itertools
import os

import pytest
import ray
import torch

from pdray.check.trainer import TrainerActor
from pdray.client.control import ControllerClient
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.environment import runtime_env
from pdray.runtime.remote import creator
from tests.engines import fresh_prompt, params, total, wait_until
from tests.gpu.setup import DEVICE, MARKS, REHEARSAL, BFloat16Checkpoint, launch_in_bfloat16

pytestmark = MARKS


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return [BFloat16Checkpoint(tmp_path_factory.mktemp("model"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def served(shared_ray, weights):
    with launch_in_bfloat16(weights[0], kv_tokens=16_384, chunk_tokens=1024) as engine:
        yield engine


@pytest.fixture
def engine(served, weights):
    served.continue_generation()
    served.update_weights_from_disk(weights[0].folder, "start")
    yield served
    wait_until(lambda: total(served, "pages_in_use") == 0)
    assert total(served, "failed_handoffs") == 0


def assert_serves(engine, checkpoint, version):
    assert {node["weight_version"] for node in engine.nodes()} == {version}
    assert len(set(engine.weights_checksums().values())) == 1
    prompts = [fresh_prompt(length) for length in (5, 200)]
    checkpoint.assert_accurate(prompts, engine.generate(prompts, params(40)))


def test_logprobs_are_as_accurate_as_transformers_by_every_path(engine, weights):
    """Computed on the decode node, handed off in one chunk and in two, and from the cache."""
    prompts = [fresh_prompt(length) for length in (1, 17, 63, 300, 1500)]
    for _ in range(2):
        results = engine.generate(prompts, params(32))
        weights[0].assert_accurate(prompts, results)
    assert results[-1].cached_tokens > 0 and total(engine, "kv_bytes_received") > 0


def test_so_are_those_of_a_group_that_shares_its_prompt(engine, weights):
    prompt = fresh_prompt(700)
    weights[0].assert_accurate([prompt] * 8, engine.generate(prompt, params(16, n=8)))


def test_the_wrong_weights_would_be_noticed(engine, weights):
    with pytest.raises(AssertionError):
        assert_serves(engine, weights[1], "start")


def test_an_update_from_disk(engine, weights):
    engine.update_weights_from_disk(weights[1].folder, "disk")
    assert_serves(engine, weights[1], "disk")


@contextlib.contextmanager
def expandable_segments():
    """As verl and SkyRL turn them on: at run time."""
    with contextlib.ExitStack() as stack:
        if not REHEARSAL:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
            stack.callback(torch._C._accelerator_setAllocatorSettings, "expandable_segments:False")
        yield


@pytest.mark.parametrize("devices", [[DEVICE], ["cpu"], [DEVICE, "cpu"]], ids=["device", "host", "both"])
def test_an_update_from_a_trainers_float32_tensors(engine, weights, devices):
    with expandable_segments():
        placed = zip(weights[1].tensors().items(), itertools.cycle(devices))
        engine.update_weights({name: tensor.to(device, torch.float32) for (name, tensor), device in placed}, "sent")
    assert_serves(engine, weights[1], "sent")


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_a_staged_update_under_a_running_request(engine, weights, mode):
    engine.stage_weights({name: tensor.to(DEVICE) for name, tensor in weights[1].tensors().items()})
    stream = engine.stream(fresh_prompt(100), params(1000))
    first = next(stream)
    engine.commit_weights(mode, weight_version=mode)
    pieces = [first, *stream]
    assert sum(len(piece.token_ids) for piece in pieces) == 1000
    assert [span.version for span in pieces[-1].weight_versions] == ["start", mode]
    assert_serves(engine, weights[1], mode)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_an_update_broadcast_by_a_trainer(engine, weights, backend):
    gpu = None
    if backend == "nccl":
        if REHEARSAL or torch.cuda.device_count() < 2:
            pytest.skip("NCCL needs two GPUs")
        nodes = ControllerClient(engine.name).get(ControllerApi.info).deployment.node_resources
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
        gpu = next(each for each in visible if each != nodes[min(nodes)].gpu)  # the engine's end is on that one
    trainer = creator(TrainerActor, num_cpus=0, runtime_env=runtime_env(loopback=True))(gpu)
    try:
        ray.get(trainer.send(TrainerActor.broadcast, engine, weights[1].folder, backend, backend, True), timeout=200)
    finally:
        ray.kill(trainer.handle)
    assert_serves(engine, weights[1], backend)
