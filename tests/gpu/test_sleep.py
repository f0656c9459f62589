"""A GPU engine gives its memory back, and is as accurate after each wake."""

import pytest
import torch

import pdray
from tests.engines import fresh_prompt, params, total
from tests.faults import inside
from tests.gpu.setup import DEVICE, MARKS, REHEARSAL, BFloat16Checkpoint, launch_in_bfloat16

pytestmark = MARKS

MIB = 1 << 20
KV_TOKENS = 1 << 17  # 2 GiB for each node


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return [BFloat16Checkpoint(tmp_path_factory.mktemp("model"), seed) for seed in range(2)]


@pytest.fixture(scope="module")
def served(shared_ray, weights):
    with launch_in_bfloat16(weights[0], kv_tokens=KV_TOKENS, host_cache_tokens=4096, start_asleep=True) as engine:
        yield engine


@pytest.fixture
def engine(served, weights):
    served.update_weights_from_disk(weights[0].folder)
    served.wake_up()
    assert_serves(served, weights[0])
    yield served
    assert total(served, "failed_handoffs") == 0


def assert_serves(engine, checkpoint):
    prompts = [fresh_prompt(length) for length in (5, 200, 1500)]
    checkpoint.assert_accurate(prompts, engine.generate(prompts, params(32)))


def on_device(checkpoint):
    return {name: tensor.to(DEVICE) for name, tensor in checkpoint.tensors().items()}


def free_bytes():
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def assert_torch_holds_nothing(engine):
    for node in [] if REHEARSAL else engine.nodes():
        assert inside(engine, node["name"], lambda actor: torch.cuda.memory_reserved()) < 32 * MIB


def test_level_1_keeps_the_weights_and_requests_under_way(engine, weights):
    prompt, checksums = fresh_prompt(300), engine.weights_checksums()
    stream = engine.stream(prompt, params(200))
    first = next(stream)
    engine.sleep(1)
    assert engine.weights_checksums() == checksums
    assert_torch_holds_nothing(engine)
    engine.wake_up()
    assert sum(len(piece.token_ids) for piece in (first, *stream)) == 200
    assert_serves(engine, weights[0])


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("source", ["disk", "device"])
def test_an_update_during_sleep_takes_no_gpu_memory(engine, weights, level, source):
    engine.sleep(level)
    engine.stage_weights(weights[1].folder if source == "disk" else on_device(weights[1]))
    engine.commit_weights()
    assert_torch_holds_nothing(engine)
    engine.wake_up()
    assert_serves(engine, weights[1])


@pytest.mark.parametrize("is_in_place", [False, True])
def test_an_update_that_is_staged_on_the_gpu_goes_to_the_host(engine, weights, is_in_place):
    items = list(on_device(weights[1]).items())
    if is_in_place:
        engine.sleep(2)
        engine.wake_up(["weights"])
    engine.stage_weights(items[::2])
    engine.sleep(2)
    assert_torch_holds_nothing(engine)
    engine.wake_up()
    engine.stage_weights(items[1::2])
    engine.commit_weights()
    assert_serves(engine, weights[1])


@pytest.mark.skipif(REHEARSAL, reason="it reads a GPU's free memory")
def test_no_peer_or_trainer_keeps_a_sleeping_nodes_memory_and_cycles_leak_none(engine, weights):
    if torch.cuda.device_count() > 1:
        pytest.skip("both nodes must be on this process's GPU")
    tensors, freed, free = on_device(weights[1]), [], []
    for _ in range(5):
        before = free_bytes()
        engine.sleep(2)
        free.append(free_bytes())
        freed.append(free[-1] - before)
        engine.wake_up(["weights"])
        engine.update_weights(tensors)
        engine.wake_up(["kv_cache"])
        assert_serves(engine, weights[1])
    assert min(freed) > 2 * (2048 * MIB + sum(tensor.nbytes for tensor in tensors.values()))
    assert free[-1] > free[1] - 64 * MIB


@pytest.mark.skipif(REHEARSAL, reason="it fills a GPU")
def test_a_wake_onto_a_full_gpu_fails_and_can_be_tried_again(engine, weights):
    engine.sleep(1)
    taken = torch.empty(free_bytes() - 1024 * MIB, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(pdray.EngineUnavailableError, match="GiB for KV cache"):
        engine.wake_up()
    assert_torch_holds_nothing(engine)
    del taken
    torch.cuda.empty_cache()
    engine.wake_up()
    assert_serves(engine, weights[0])
