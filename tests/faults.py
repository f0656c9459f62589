"""Faults planted inside a running node, so that the product needs no switches for them."""

import contextlib
import itertools
import os
import signal
import threading
import time

import ray

from pdray.runtime.directory import find_actor
from pdray.transfer.agent import TransferError
from tests.engines import node_named, wait_until


def inside(engine, part, function):
    """Runs `function(actor)` in that actor's process."""
    return ray.get(find_actor(engine.name, part).__ray_call__.remote(function))


@contextlib.contextmanager
def _wrapped(engine, node, find_owner, method, wrap):
    def plant(actor):
        owner = find_owner(actor._driver)
        setattr(owner, method, wrap(getattr(owner, method), actor._driver))
        return os.getpid()

    def remove(actor):
        if os.getpid() == pid:
            vars(find_owner(actor._driver)).pop(method, None)

    pid = inside(engine, node, plant)
    try:
        yield
    finally:
        if (now := node_named(engine, node)) and now["pid"] == pid:
            inside(engine, node, remove)


def held_writes(engine, node, until):
    """Writes wait, already posted as far as the node knows, until the file `until` exists."""

    def wrap(write, _):
        def held(source, peer, blocks, give_up, on_progress):
            while not (until.exists() or give_up()):
                time.sleep(0.01)
            write(source, peer, blocks, give_up, on_progress)

        return held

    return _wrapped(engine, node, lambda driver: driver.ranks.leader.transport._agent, "write", wrap)


def one_failed_write(engine, node):
    def wrap(write, _):
        failures = [TransferError("planted")]

        def failing(*arguments):
            if failures:
                raise failures.pop()
            write(*arguments)

        return failing

    return _wrapped(engine, node, lambda driver: driver.ranks.leader.transport._agent, "write", wrap)


def one_corrupt_page(engine, node):
    """The first page that the node sends has its contents reversed."""

    def wrap(write, driver):
        pending = [True]

        def corrupting(link, effect):
            if pending and pending.pop():
                page = driver.ranks.leader.runner.kv.data[effect.source[0]].view(-1)
                page.copy_(page.flip(0).cpu())  # from the host, so that a GPU has done it before UCX reads
            return write(link, effect)

        return corrupting

    return _wrapped(engine, node, lambda driver: driver.ranks.leader.transport, "_write", wrap)


def slow_steps(engine, node, seconds, *, busy=False):
    def wrap(launch, _):
        def slow(plan):
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                time.sleep(0 if busy else seconds)
            launch(plan)

        return slow

    return _wrapped(engine, node, lambda driver: driver.ranks.leader.runner, "launch", wrap)


def wedge_loop(engine, node):
    """Blocks only the loop's thread. The actor goes on answering."""

    def plant(actor):
        actor._driver._take_events = threading.Event().wait

    inside(engine, node, plant)


def die_when_committing(engine, node):
    def plant(actor):
        actor._driver.ranks.leader.commit = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    inside(engine, node, plant)


def rank_pids(engine, node):
    return inside(engine, node, lambda actor: [os.getpid(), *(follower.pid for follower in actor._followers)])


def signal_last_rank_in(engine, node, method, number, after=0):
    """The rank signals itself in that method of `Rank`, once so many more calls of it have passed."""

    def plant(rank_actor):
        sound, calls = getattr(rank_actor._rank, method), itertools.count()

        def faulty(*arguments):
            if next(calls) == after:
                os.kill(os.getpid(), number)
                threading.Event().wait()
            return sound(*arguments)

        setattr(rank_actor._rank, method, faulty)

    ray.get(inside(engine, node, lambda actor: actor._followers[-1].remote.handle).__ray_call__.remote(plant))


def signal_node(engine, node, number):
    pid = node_named(engine, node)["pid"]
    os.kill(pid, number)
    return pid


def kill_actor(engine, part):
    pid = inside(engine, part, lambda _: os.getpid())
    os.kill(pid, signal.SIGKILL)
    return pid


def wait_for_successor(engine, node, pid):
    wait_until(lambda: (now := node_named(engine, node)) and now["pid"] != pid and now["state"] == "serving")
