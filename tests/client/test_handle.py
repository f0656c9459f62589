"""A handle in a user's program: where it can be used, what it frees, and how it ends."""

import asyncio
import gc
import inspect
import os
import pickle
import signal
import threading
import time

import psutil
import pytest
import ray
import torch

import pdray
from pdray.client import long_wait, session
from pdray.runtime.remote import Remote
from tests.engines import assert_matches, fresh_prompt, in_background, params, total, wait_until
from tests.faults import kill_actor, signal_node, slow_steps

SETTINGS = {"prefill": 0, "kv_tokens": 4096, "max_running_requests": 4, "max_queued_requests": 4, "node_timeout": 60}
NEEDS_A_TRAINER = {"init_weights_update_group", "update_weights_from_distributed"}


def make_tour():
    """Local, so that Ray sends it by value and its workers need not import these tests."""

    async def tour(client, folder, prompt):
        """Makes the public calls on either client. Returns their names, and a result from the folder's weights."""
        from safetensors.torch import load_file

        made, tensors = set(), load_file(folder / "model.safetensors")
        four = {"max_new_tokens": 4, "ignore_eos": True, "temperature": 0}

        async def call(name, *arguments, **keywords):
            made.add(name)
            outcome = getattr(client, name)
            outcome = outcome(*arguments, **keywords) if callable(outcome) else outcome
            if inspect.isasyncgen(outcome):
                return [piece async for piece in outcome]
            return await outcome if inspect.isawaitable(outcome) else outcome

        await call("pause_generation")
        assert (await call("status"))["gate"] == "retract"
        await call("update_weights", tensors, "tensors")
        await call("continue_generation")
        await call("update_weights_from_disk", folder, "disk")
        await call("stage_weights", folder)
        await call("discard_weights")
        await call("stage_weights", tensors)
        await call("commit_weights", weight_version="staged")
        assert [node["weight_version"] for node in await call("nodes")] == ["staged"]
        await call("rename_weights", "renamed")
        assert await call("weight_version") == "renamed"
        assert list(await call("weights_checksums")) == ["decode-0"]
        with pytest.raises(pdray.WeightUpdateError, match="no group"):
            await call("destroy_weights_update_group")
        for episode_call in ["create_episode"], ["get_trajectory", "x"], ["delete_episode", "x"]:
            with pytest.raises(pdray.InvalidRequestError, match="with a port"):
                await call(*episode_call)
        await call("sleep")
        assert await call("is_sleeping") is True
        await call("wake_up")
        assert await call("is_sleeping") is False
        await call("scale", decode=1)
        await call("flush_cache")
        await call("abort", "nothing")
        await call("abort_all")
        assert "pdray_" in await call("metrics")
        assert (await call("serve_metrics", 0)).endswith("/metrics")
        assert (await call("url"), await call("name")) == (None, (await call("status"))["name"])
        (result,) = await call("generate", prompt, four)
        assert [token for piece in await call("stream", prompt, four) for token in piece.token_ids] == result.token_ids
        await call("close")
        with pytest.raises(pdray.EngineUnavailableError):
            await call("nodes")
        return made, result

    return tour


def public_names():
    return {name for name in dir(pdray.Engine) if not name.startswith("_")}


def test_the_public_calls_work_from_threads_loops_tasks_and_actors(engine, checkpoints, capfd):
    tour = make_tour()

    def without_a_loop(*arguments):
        with pytest.raises(StopIteration) as end:
            tour(*arguments).send(None)
        return end.value.value

    @ray.remote(num_cpus=0)
    class Blocking:
        def run(self, *arguments):
            return without_a_loop(*arguments)

    @ray.remote(num_cpus=0)
    class Async:
        async def run(self, engine, *rest, aio):
            return await tour(engine.aio if aio else engine, *rest)

    def copy(client):
        return pickle.loads(pickle.dumps(client))

    task, blocking, awaiting = ray.remote(num_cpus=0)(without_a_loop), Blocking.remote(), Async.remote()
    places = [
        lambda *rest: in_background(without_a_loop, copy(engine), *rest).result(120),
        lambda *rest: asyncio.run(tour(copy(engine.aio), *rest)),
        lambda *rest: asyncio.run(tour(copy(engine), *rest)),  # as in a notebook
        lambda *rest: ray.get(task.remote(engine, *rest), timeout=120),
        *[lambda *rest: ray.get(blocking.run.remote(engine, *rest), timeout=120)] * 2,
        lambda *rest: ray.get(awaiting.run.remote(engine, *rest, aio=True), timeout=120),
        lambda *rest: ray.get(awaiting.run.remote(engine, *rest, aio=False), timeout=120),
    ]
    for number, place in enumerate(places, start=1):
        checkpoint, prompt = checkpoints[number % 3], fresh_prompt(20)
        made, result = place(checkpoint.folder, prompt)
        assert made == public_names() - NEEDS_A_TRAINER
        assert_matches(checkpoint.oracle, prompt, result)
    assert "blocking ray." not in "".join(capfd.readouterr())


def test_unpickling_asks_nothing_of_ray(engine, monkeypatch):
    threads = set(threading.enumerate())
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "find", lambda *_: pytest.fail("it looked for an actor"))
        copy = pickle.loads(pickle.dumps(engine))
        assert (copy.name, copy.url, copy.aio.name) == (engine.name, engine.url, engine.name)
    assert set(threading.enumerate()) <= threads


def test_closed_handles_hold_no_thread_descriptor_or_memory(engine, checkpoints):
    process, tensors, kept = psutil.Process(), checkpoints[0].tensors(), []

    def held_after(count):
        for _ in range(count):
            with pdray.connect(engine.name) as handle:
                handle.update_weights(tensors)
                asyncio.run(handle.aio.generate([5], params(1)))
                handle.serve_metrics(0)
                kept.append((handle, handle.stream([5])))
        return process.num_threads(), process.num_fds(), process.memory_info().rss >> 20

    gc.disable()  # closing must be enough
    try:
        before, after = held_after(2), held_after(8)
    finally:
        gc.enable()
    threads, descriptors, megabytes = (new - old for old, new in zip(before, after, strict=True))
    assert threads < 4, (before, after)
    assert descriptors < 4, (before, after)
    assert megabytes < 40, (before, after)


@pytest.mark.parametrize("node_answers", [True, False])
def test_closing_during_a_batch_returns_it_with_the_rest_as_aborts(engine, monkeypatch, node_answers):
    handle, lengths = pdray.connect(engine.name), [2, 2] + [1000] * 20
    with slow_steps(engine, "decode-0", 0.02):
        steps = total(engine, "steps")
        batch = in_background(handle.generate, [fresh_prompt(5) for _ in lengths], list(map(params, lengths)))
        wait_until(lambda: total(engine, "steps") > steps + 15)
        if node_answers:
            handle.close()
        else:
            monkeypatch.setattr(session, "_CLOSE_PATIENCE", 0.1)
            pid = signal_node(engine, "decode-0", signal.SIGSTOP)
            try:
                handle.close()
            finally:
                os.kill(pid, signal.SIGCONT)
        results = batch.result(30)
    assert [result.finish_reason.type for result in results] == ["length"] * 2 + ["abort"] * 20
    assert [len(result.token_ids) for result in results[:2]] == [2, 2]
    assert not node_answers or len(results[2].token_ids) > 5
    assert results[-1].token_ids == []


def assert_every_call_raises(handle, checkpoints):
    arguments = {
        **dict.fromkeys(["generate", "stream"], ([5],)),
        **dict.fromkeys(["abort", "rename_weights", "get_trajectory", "delete_episode"], ("x",)),
        **dict.fromkeys(["update_weights_from_disk", "stage_weights"], (checkpoints[1].folder,)),
        "update_weights": (checkpoints[1].tensors(),),
        "serve_metrics": (0,),
        "init_weights_update_group": ("127.0.0.1", 1, 1, 2, "group", "gloo"),
        "update_weights_from_distributed": ([], [], []),
    }

    async def call(client, name):
        outcome = getattr(client, name)
        outcome = outcome(*arguments.get(name, ())) if callable(outcome) else outcome
        if inspect.isgenerator(outcome):
            next(outcome)
        await (anext(outcome) if inspect.isasyncgen(outcome) else outcome)

    for name in public_names() - {"close", "name", "url"}:
        for client in handle, handle.aio:
            with pytest.raises(pdray.EngineUnavailableError):
                asyncio.run(asyncio.wait_for(call(client, name), 30))
    handle.close()


def test_every_call_on_a_closed_handle_raises(engine, checkpoints):
    handle = pdray.connect(engine.name)
    handle.close()
    assert_every_call_raises(handle, checkpoints)


def test_closing_fails_a_control_call_that_is_waiting(engine):
    handle = pdray.connect(engine.name)
    with slow_steps(engine, "decode-0", 0.05):
        stream = engine.stream([5], params(1000))
        next(stream)
        calls = [in_background(handle.pause_generation, "drain")]
        calls.append(in_background(asyncio.run, handle.aio.pause_generation("drain")))
        wait_until(lambda: engine.status()["gate"] == "draining")
        handle.close()
        assert [type(call.exception(30)) for call in calls] == [pdray.EngineUnavailableError] * 2
        stream.close()
    engine.continue_generation()


def test_a_long_wait_is_logged_once_with_its_reason(engine, monkeypatch, caplog):
    monkeypatch.setattr(long_wait, "LONG_WAIT", 0.1)
    with slow_steps(engine, "decode-0", 0.05):
        stream = engine.stream([5], params(40))
        next(stream)
        with pdray.connect(engine.name) as trainer:
            trainer.pause_generation("drain")
    assert sum("for the nodes to pause" in message for message in caplog.messages) == 1

    with pdray.connect(engine.name) as handle:
        caplog.clear()
        calls = [in_background(handle.generate, [5], params(1)) for _ in range(3)]
        wait_until(lambda: "the engine is paused" in caplog.text)
        engine.continue_generation()
        assert [len(call.result()) for call in calls] == [1] * 3
    assert caplog.text.count("the engine is paused") == 1


def test_another_engines_method_gets_our_name(engine):
    for theirs, ours in {"async_generate": "aio.generate", "shutdown": "close", "flush_cahce": "flush_cache"}.items():
        with pytest.raises(AttributeError, match=f"did you mean '{ours}'"):
            getattr(engine, theirs)


def test_a_cancelled_update_is_discarded(engine, checkpoints):
    halfway, cancelled = threading.Event(), threading.Event()
    items, taken = list(checkpoints[1].tensors().items()), []

    def tensors():
        for item in items:
            taken.append(item)
            yield item
            halfway.set()
            cancelled.wait(30)

    async def cancel():
        update = asyncio.create_task(engine.aio.update_weights(tensors(), "cancelled"))
        await asyncio.to_thread(halfway.wait, 30)
        update.cancel()
        await asyncio.wait([update])
        cancelled.set()

    asyncio.run(cancel())
    engine.stage_weights({})  # waits its turn behind that update
    assert len(taken) == 2 < len(items)
    assert engine.weight_version == "start"
    with pytest.raises(pdray.InvalidRequestError, match="state_dict"):
        engine.update_weights(torch.optim.SGD(checkpoints[1].oracle.model.parameters()))


@pytest.mark.parametrize("blocks", [False, True], ids=["awaited", "blocking"])
@pytest.mark.parametrize(
    ("call", "endings"),
    [
        (("abort", "x"), ["abort", "length"]),
        (("abort_all",), ["abort", "abort"]),
        (("pause_generation", "abort"), ["abort", "abort"]),
    ],
    ids=str,
)
def test_an_abort_reaches_a_call_that_has_only_just_begun(engine, call, endings, blocks):
    handle = pickle.loads(pickle.dumps(engine))  # so it has not even connected

    async def main():
        calls = [asyncio.create_task(handle.aio.generate([5], params(100), rid=rid)) for rid in "xy"]
        await asyncio.sleep(0)
        if blocks:
            getattr(handle, call[0])(*call[1:])
        else:
            await getattr(handle.aio, call[0])(*call[1:])
        results = await asyncio.wait_for(asyncio.gather(*calls), 60)
        await handle.aio.continue_generation()
        return [*results, await handle.aio.generate([5], params(2), rid="x")]

    with handle:
        assert [result.finish_reason.type for (result,) in asyncio.run(main())] == [*endings, "length"]


@pytest.mark.parametrize(("ending", "reason"), [("drain", "length"), ("update", "abort"), ("close", "abort")])
def test_a_call_that_is_being_read_is_not_overtaken(engine, checkpoints, ending, reason):
    class SlowPrompt(list):
        def __iter__(self):
            time.sleep(0.1)
            return super().__iter__()

    async def main():
        async with pdray.connect(engine.name).aio as aio:
            call = asyncio.create_task(aio.generate(SlowPrompt([5]), params(50 if ending == "drain" else 2000)))
            await asyncio.sleep(0)
            if ending == "drain":
                await aio.pause_generation("drain")
            elif ending == "update":
                await aio.update_weights_from_disk(checkpoints[1].folder, "next", mode="abort")
            else:
                await aio.close()
            return await asyncio.wait_for(call, 60)

    (result,) = asyncio.run(main())
    engine.continue_generation()
    assert (result.finish_reason.type, result.weight_version) == (reason, "start")


def test_a_dropped_stream_may_be_collected_in_the_middle_of_another_call(engine, monkeypatch):
    def collect_first(*arguments, **keywords):
        if threading.current_thread() is caller:
            gc.collect(0)
        return call_soon(*arguments, **keywords)

    handle = pdray.connect(engine.name)
    loop = handle._handle.connect().session._loop
    call_soon, results = loop.call_soon_threadsafe, []
    caller = threading.Thread(target=lambda: results.extend(handle.generate([5], params(2))), daemon=True)
    gc.disable()
    try:
        cycle = [handle.stream([5], params(2000))]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        monkeypatch.setattr(loop, "call_soon_threadsafe", collect_first)
        caller.start()
        caller.join(30)
    finally:
        gc.enable()
    assert [result.finish_reason.type for result in results] == ["length"]
    handle.close()


def test_a_timeout_that_is_no_number_pauses_nothing(engine):
    with pytest.raises(pdray.InvalidRequestError, match="drain_timeout"):
        engine.pause_generation("drain", drain_timeout=float("nan"))


def test_calls_that_cannot_be_repeated_wait_for_a_new_controller_too(engine, checkpoints):
    pid = kill_actor(engine, "controller")
    wait_until(lambda: not psutil.pid_exists(pid))
    scaling = in_background(engine.scale, decode=1)
    asyncio.run(engine.aio.update_weights_from_disk(checkpoints[1].folder, "after"))
    scaling.result(60)
    assert engine.weight_version == "after"


def test_every_call_raises_once_the_engine_has_ended(cluster, checkpoints):
    """The last of this module's tests, as it ends their engine."""
    handle, unused = pdray.connect(cluster.name), pickle.loads(pickle.dumps(cluster))
    with slow_steps(cluster, "decode-0", 0.05):
        waiting = in_background(handle.generate, [[5], [6]], [params(1), params(1000)])
        wait_until(lambda: total(cluster, "load"))
        handle.generate([7], params(1))  # its output follows the short sample's
        handle.pause_generation("in_place")
    cluster.close()
    error = pickle.loads(pickle.dumps(waiting.exception(30)))
    assert isinstance(error, pdray.EngineUnavailableError)
    assert [(each.prompt_index, len(each.token_ids)) for each in error.results] == [(0, 1)]
    assert_every_call_raises(handle, checkpoints)
    assert_every_call_raises(unused, checkpoints)
