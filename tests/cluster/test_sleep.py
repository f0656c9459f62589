"""Sleep on real nodes: each trainer's order of calls, memory that runs short, and deaths."""

import asyncio
import resource
import shutil
import signal
import time

import psutil
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import pdray
from pdray.runtime.directory import find_actor
from tests.engines import (
    assert_matches,
    assert_sound,
    fresh_prompt,
    in_background,
    launch,
    node_named,
    params,
    queued,
    total,
    wait_until,
)
from tests.faults import inside, signal_node
from tests.http import get, post
from tests.trainer import Trainer, ok, refused, send_all

SETTINGS = {"port": 0, "kv_tokens": 1 << 19, "host_cache_tokens": 1024}
BOTH = ["kv_cache", "weights"]


@pytest.fixture(scope="module")
def trainer(cluster):
    return Trainer(cluster)


def call(engine, path, **body):
    """Twice, as any call may repeat."""
    replies = [post(engine, path, **body) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [200, 200], replies[0].text
    return replies[1].json()


def held_request(engine):
    prompt, before = fresh_prompt(100), queued(engine, "held")
    future = in_background(engine.generate, prompt, params(4))
    wait_until(lambda: queued(engine, "held") > before)
    return prompt, future


def assert_served_by(checkpoint, prompt, future):
    assert_matches(checkpoint.oracle, prompt, *future.result(60))


def slime(engine, trainer, checkpoint, tags=None):
    call(engine, "/flush_cache")
    call(engine, "/release_memory_occupation", tags=tags)
    yield
    call(engine, "/resume_memory_occupation", tags=["weights"])
    call(engine, "/pause_generation", mode="retract")
    call(engine, "/flush_cache")
    send_all([trainer], checkpoint)
    call(engine, "/continue_generation")
    yield
    call(engine, "/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])


def miles(engine, trainer, checkpoint):
    return slime(engine, trainer, checkpoint, ["cuda_graph", "kv_cache", "weights"])


def verl(engine, trainer, checkpoint):
    engine.sleep(2)
    yield
    engine.wake_up(["weights"])
    engine.update_weights(checkpoint.tensors())
    yield
    engine.wake_up(["kv_cache"])


def trl(engine, trainer, checkpoint):
    engine.sleep(level=2)
    yield
    engine.wake_up(tags=["weights"])
    for item in checkpoint.tensors().items():
        engine.stage_weights([item])
    engine.commit_weights()
    engine.flush_cache()
    yield
    engine.wake_up(tags=["kv_cache"])


def areal(engine, trainer, checkpoint, sleep="/release_memory_occupation", wake="/resume_memory_occupation"):
    call(engine, "/pause_generation")
    call(engine, sleep)
    call(engine, "/pause_generation")
    yield
    folder = shutil.copytree(checkpoint.folder, checkpoint.folder.with_suffix(".copy"))
    ok(post(engine, "/update_weights_from_disk", model_path=str(folder)))
    shutil.rmtree(folder)
    call(engine, "/continue_generation")
    yield
    call(engine, wake)
    call(engine, "/continue_generation")


def areal_with_vllm(engine, trainer, checkpoint):
    return areal(engine, trainer, checkpoint, "/sleep", "/wake_up")


def broadcast_across_the_wake(engine, trainer, checkpoint):
    items = list(checkpoint.tensors().items())
    call(engine, "/sleep?level=2&mode=keep")
    yield
    ok(trainer.send(items[::2]))
    call(engine, "/wake_up")
    yield
    ok(trainer.send(items[1::2]))


@pytest.mark.parametrize("steps", [slime, miles, verl, trl, areal, areal_with_vllm, broadcast_across_the_wake])
def test_each_trainers_order_of_calls(engine, trainer, checkpoints, steps):
    """Each story yields once it sleeps, and again before the call that lets requests run."""
    next(step := steps(engine, trainer, checkpoints[1]))
    request = held_request(engine)
    assert get(engine, "/health_generate").status_code == 200
    for _ in step:
        assert not request[1].done()
    assert not engine.is_sleeping
    assert_served_by(checkpoints[1], *request)
    assert total(engine, "failed_handoffs") == 0


def test_requests_under_way_finish_exactly_and_the_host_tier_outlasts_level_1(engine, checkpoints):
    prompts, checksums = [fresh_prompt(150) for _ in range(4)], engine.weights_checksums()
    results = in_background(engine.generate, prompts, params(300))
    wait_until(lambda: node_named(engine, "decode-0")["queues"]["running"] == 4)
    engine.sleep(mode="in_place")
    loaded = total(engine, "host_pages_loaded")
    assert total(engine, "pages_in_use") == total(engine, "pages_cached") == 0 < total(engine, "load")
    assert engine.weights_checksums() == checksums
    engine.wake_up()
    for prompt, result in zip(prompts, results.result(60), strict=True):
        assert_matches(checkpoints[0].oracle, prompt, result)
    assert total(engine, "host_pages_loaded") > loaded


def test_dropped_weights_never_serve_and_a_failed_update_leaves_the_engine_waiting(engine, checkpoints):
    tensors = checkpoints[1].tensors()
    engine.sleep(2)
    engine.wake_up()
    request = held_request(engine)
    with pytest.raises(pdray.WeightUpdateError, match="lacks 1 tensors"):
        engine.update_weights(list(tensors.items())[1:], partial=True)
    with pytest.raises(pdray.WeightUpdateError, match=r"finite|NaN"):
        engine.update_weights({name: tensor * float("nan") for name, tensor in tensors.items()})
    with pytest.raises(pdray.EngineUnavailableError, match="dropped"):
        engine.weights_checksums()
    status = engine.status()
    assert (status["healthy"], status["asleep"], status["weights_dropped"]) == (True, [], True)
    assert not request[1].done()
    engine.stage_weights(tensors)
    assert inside(engine, "decode-0", lambda actor: actor._driver.ranks.leader.weights._is_in_place)
    engine.commit_weights()
    assert_served_by(checkpoints[1], *request)


@pytest.mark.parametrize("level", [1, 2])
def test_staged_update_outlasts_a_sleep(engine, checkpoints, level):
    items = list(checkpoints[1].tensors().items())
    for index, change in enumerate([lambda: engine.sleep(level), engine.wake_up, lambda: engine.sleep(level)]):
        engine.stage_weights(items[index::3])
        change()
    engine.commit_weights()
    engine.wake_up()
    assert_sound(engine, checkpoints[1])


def test_wake_that_finds_no_memory_gives_the_sizes_and_can_be_tried_again(engine, checkpoints):
    engine.sleep()
    request, nodes = held_request(engine), [psutil.Process(node["pid"]) for node in engine.nodes()]
    limits, mapped = nodes[1].rlimit(resource.RLIMIT_AS), [node.memory_info().vms for node in nodes]
    nodes[1].rlimit(resource.RLIMIT_AS, (mapped[1] + (128 << 20), limits[1]))  # the pool takes twice that
    try:
        with pytest.raises(pdray.EngineUnavailableError, match=r"decode-0: it needs .* 0\.25 GiB for KV cache"):
            engine.wake_up()
        assert "stays asleep" in refused(post(engine, "/wake_up"))
    finally:
        nodes[1].rlimit(resource.RLIMIT_AS, limits)
    assert engine.status()["asleep"] == BOTH and not engine.status()["problems"]
    assert all(node.memory_info().vms < before + (200 << 20) for node, before in zip(nodes, mapped, strict=True))
    wait_until(lambda: 'pdray_sleep_failures_total{call="wake"} 2' in engine.metrics())
    engine.wake_up()
    assert_served_by(checkpoints[0], *request)


def test_node_and_controller_that_die_during_sleep_come_back_asleep(engine, checkpoints):
    engine.update_weights(checkpoints[1].tensors())
    engine.sleep()
    request, pid = held_request(engine), signal_node(engine, "decode-0", signal.SIGKILL)
    ray.kill(find_actor(engine.name, "controller"), no_restart=False)
    wait_until(lambda: (node := node_named(engine, "decode-0")) and node["pid"] != pid and node["state"] == "sleeping")
    assert inside(engine, "decode-0", lambda actor: actor._driver.ranks.leader.runner._cache is None)
    engine.wake_up()
    assert_served_by(checkpoints[1], *request)


def test_sleep_shows_as_healthy_and_not_as_a_pause(engine):
    assert call(engine, "/sleep?level=1&mode=wait").items() >= {"status": "sleeping", "level": 1}.items()
    status = engine.status()
    assert (status["healthy"], status["problems"], status["asleep"]) == (True, [], BOTH)
    assert [node["state"] for node in status["nodes"]] == ["sleeping"] * 2
    time.sleep(0.5)
    lines = set(wait_until(lambda: 'pdray_asleep{tag="weights"} 1' in (text := engine.metrics()) and text).splitlines())
    assert {"pdray_healthy 1.0", "pdray_pause_seconds 0.0"} <= lines
    assert call(engine, "/wake_up?tags=weights").items() >= {"status": "sleeping", "tags_woken": ["weights"]}.items()
    assert get(engine, "/is_sleeping").json() == {"is_sleeping": True}
    assert call(engine, "/wake_up?tags=weights&tags=kv_cache")["status"] == "awake"
    assert call(engine, "/release_kv_cache_memory")["status"] == "kv_cache_released"
    assert engine.status()["asleep"] == ["kv_cache"]
    assert call(engine, "/wake_up").items() >= {"status": "awake", "tags_woken": None}.items()


def test_bad_arguments_are_refused_by_name(engine):
    for attempt, name in (lambda: engine.sleep(3), "level"), (lambda: engine.wake_up(["kv"]), "kv_cache"):
        with pytest.raises(pdray.InvalidRequestError, match=name):
            attempt()
    with pytest.raises(pdray.InvalidRequestError, match="must be a list"):
        engine.wake_up("weights")
    assert "level" in refused(post(engine, "/sleep?level=3"))
    assert "tags" in refused(post(engine, "/release_memory_occupation", tags=["all"]))
    assert not engine.is_sleeping


def test_from_asyncio(engine):
    async def cycle():
        await engine.aio.sleep(0)
        was_sleeping = await engine.aio.is_sleeping
        await engine.aio.wake_up()
        return was_sleeping, await engine.aio.is_sleeping

    assert asyncio.run(cycle()) == (True, False)


@ray.remote(num_cpus=1)
class Worker:
    def step(self, engine, tensors):
        engine.wake_up(["weights"])
        engine.update_weights(tensors)
        engine.wake_up(["kv_cache"])


def test_ranks_start_asleep_and_without_weights_in_a_group_that_a_trainer_holds(shared_ray, checkpoints, tmp_path):
    shutil.copy(checkpoints[0].folder / "config.json", tmp_path)
    group = ray.util.placement_group([{"CPU": 1}])
    worker = Worker.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote()
    settings = {"start_asleep": True, "load_weights": False, "memory_fraction": 0.5, "kv_tokens": 1024}
    try:
        with launch(tmp_path, placement_group=group, decode_tp=2, **settings) as engine:
            for checkpoint in checkpoints[:2]:
                assert engine.is_sleeping
                request = held_request(engine)
                ray.get(worker.step.remote(engine, checkpoint.tensors()))
                assert_served_by(checkpoint, *request)
                engine.sleep(2)
            assert total(engine, "kv_bytes_received") > 0
    finally:
        ray.util.remove_placement_group(group)
