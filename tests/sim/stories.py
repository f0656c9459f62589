"""The vocabulary that the scenarios share."""

import re
from dataclasses import replace
from random import Random

import pytest
from msgspec import structs

from pdray.protocol.plan import RowKind, Sampling
from pdray.protocol.requests import Request
from pdray.sim.chaos import run_seed
from pdray.sim.cluster import Cluster
from pdray.sim.model import LAUNCH_WEIGHTS, VOCABULARY, undisturbed
from pdray.sim.setup import HANDOFF, Setup
from pdray.sim.weight_store import ROWS

on_both_transports = pytest.mark.parametrize("transport", ["direct", "tcp"])


def request(topic, prompt_tokens=40, new_tokens=8, **fields):
    """Requests on one topic share a prefix, and others do not."""
    prompt = Random(topic).choices(range(VOCABULARY), k=prompt_tokens)
    return Request(prompt, Sampling(seed=topic), new_tokens, **{"stream": True, **fields})


def group(topic, prompt_tokens, new_tokens, size=4, **fields):
    first = request(topic, prompt_tokens, new_tokens, **fields)
    return [structs.replace(first, sample_index=index) for index in range(size)]


def submit(cluster, *arguments, **fields):
    return cluster.client.submit([request(*arguments, **fields)])[0]


def submit_many(cluster, topics, *arguments, **fields):
    return cluster.client.submit([request(topic, *arguments, **fields) for topic in topics])


def succeed(cluster, *calls, **limit):
    cluster.finish(*calls, **limit)
    assert [call.error for call in calls] == [None] * len(calls)


def finish_exactly(cluster, *streams, weights=LAUNCH_WEIGHTS, **limit):
    cluster.finish(*streams, **limit)
    for stream in streams:
        assert stream.succeeded, stream.ending
        assert stream.tokens == undisturbed(stream.request, weights)


def do(cluster, trainer, story):
    """Plays a story to its end, and returns its error as text."""
    cluster.finish(call := cluster.train(trainer, story))
    return call.error and str(call.error)


def serves(cluster, weights):
    finish_exactly(cluster, submit(cluster, 1), weights=weights)
    cluster.check_ending()
    assert {node.weights for node in cluster.nodes.values()} == {weights}


def writing(cluster, trainer, rows=ROWS, **more):
    """Starts a bucket, and returns in the middle of it."""
    before, trainer.row_seconds = trainer.num_rows_sent, 0.1
    call = cluster.train(trainer, trainer.stage(rows, **more))
    cluster.run_until(lambda: trainer.num_rows_sent > before)
    return call


def stall_a_write(cluster, *arguments, **fields):
    """Submits a request, and returns it with the trap in which its first write is stuck."""
    trap = cluster.trap_next_write("stall")
    stream = submit(cluster, *arguments, **fields)
    cluster.run_until(lambda: trap.caught)
    return stream, trap


def queue(cluster, node, name):
    return cluster.nodes[node].counters.queues[name]


def cluster_with_every_queue_filled(**setup):
    """Returns it with the stalled write that keeps the queues from emptying."""
    cluster = Cluster(Setup(decode=2, max_sequences=5, handoff=replace(HANDOFF, credits=3), **setup))
    submit_many(cluster, [0, 1], 4, 100)
    _, write = stall_a_write(cluster, 2, 20)
    submit_many(cluster, range(3, 11), 100)
    submit_many(cluster, range(11, 17), 4, 100)
    queues = {"d0": ["waiting", "prealloc", "transfer", "running"], "p0": ["bootstrap", "running", "inflight"]}
    cluster.run_until(lambda: all(queue(cluster, node, name) for node in queues for name in queues[node]), within=1)
    return cluster, write


def tokens_prefilled(cluster):
    plans = [plan for node in cluster.nodes.values() for plan in node.plans]
    rows = [row for plan in plans for row in zip(plan.kinds, plan.counts, strict=True)]
    return sum(count for kind, count in rows if kind is RowKind.PREFILL)


def versions(stream):
    return [output.version.name for output in stream.outputs for _ in output.token_ids]


def assert_random_runs_find(symptom, monkeypatch, num_seeds):
    """Some seed shows this symptom of the bug that `monkeypatch` has planted, and passes without the bug."""
    others = {}
    for seed in range(num_seeds):
        try:
            run_seed(seed)
        except AssertionError as error:
            if re.search(symptom, str(error)):
                monkeypatch.undo()
                run_seed(seed)
                return
            others[seed] = error
    pytest.fail(f"no seed showed {symptom!r}; the other failures were {others}")
