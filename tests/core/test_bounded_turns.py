"""Thousands of samples of long prompts cost a node one prompt each, and no turn more than its share."""

import pickle
import tracemalloc
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.dispatcher import Dispatcher
from pdray.core.node.node import Node
from pdray.core.scheduling import prompt as prompts
from pdray.policies import routing
from pdray.policies.backpressure import batch_length
from pdray.protocol.cluster import ClusterState, Member, NodeId, View
from pdray.protocol.events import Step, StepEnded, WeightsInstalled
from pdray.protocol.plan import Sampling, StepResult
from pdray.protocol.requests import FinishReason, Output, Request, RequestKey, Submit, Version
from pdray.sim.setup import Setup
from tests.core.test_node import ENDPOINT, ID, turn

LENGTH, PAGES = 16_000, 1000


def long_prompt(seed):
    return Random(seed).choices(range(1000), k=LENGTH)


def node_with_a_stream(**config):
    setup = Setup(num_pages=4 * PAGES, max_sequences=64, chunk_tokens=8192, max_queued_requests=8192)
    node = Node(replace(setup.node_config(ID, "decode"), **config), ENDPOINT, now=0.0)
    stream = Submit(RequestKey("bystander", 1), Request([1], Sampling(), max_new_tokens=999))
    cluster_state = ClusterState(serial=(1, 1), members=(Member(ID, "decode", ENDPOINT),))
    return node, turn(node, WeightsInstalled(Version()), cluster_state, stream)


def submits(token_lists):
    return [Submit(RequestKey("heavy", n), Request(tokens, Sampling(), 2)) for n, tokens in enumerate(token_lists)]


def step_ended(effects):
    (plan,) = [effect.plans[0] for effect in effects if isinstance(effect, Step)]
    assert plan.slots[0] == 0, "the bystander missed a step"
    return StepEnded([StepResult([7] * len(plan.sampled_rows), [-1.0] * len(plan.sampled_rows))])


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def count(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, **named: counts.update([name]) or function(*given, **named))

    count(prompts, "chain")
    count(KVCacheManager, "look_up")
    count(routing, "_block_hashes")
    return counts


def test_siblings_are_kept_hashed_and_looked_up_once_though_they_come_in_many_batches(calls):
    node, effects = node_with_a_stream()
    mail = submits([long_prompt(0)] * 4096 + [long_prompt(1)] * 4096)
    batches = []
    while mail:
        batches.append(pickle.dumps(mail[: (length := batch_length(mail))]))
        del mail[:length]
    assert max(map(len, batches)) < 200_000

    tracemalloc.start()
    turn(node, *(submit for batch in batches for submit in pickle.loads(batch)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert node.counters().load == 8193
    assert held < 8192 * LENGTH / 4  # a list for each would take 8 bytes a token
    assert (calls["chain"], calls["look_up"]) == (2 * PAGES, 1 + 4)
    for _ in range(8):
        calls.clear()
        effects = turn(node, step_ended(effects))
        assert calls["look_up"] <= 33 and not calls["chain"]
    assert node.counters().load < 8193


def test_long_prompts_that_share_a_prefix_are_looked_up_over_many_turns_and_none_is_refused_for_that(calls):
    node, effects = node_with_a_stream(max_queued_requests=1, look_up_tokens_per_turn=4 * LENGTH)
    stem = long_prompt(0)
    events, look_ups = submits([*stem, last] for last in range(60)), []
    outputs = []
    while events or node.counters().load > 1:
        calls.clear()
        effects, events = turn(node, step_ended(effects), *events), []
        look_ups.append(calls["look_up"])
        outputs += [effect for effect in effects if isinstance(effect, Output) and effect.key.client == "heavy"]
        assert node.was_cut_short or len(look_ups) > 1
    assert max(look_ups) == 4
    assert [output.token_ids for output in outputs] == [[7, 7]] * 60


def test_client_hashes_a_prompt_once_for_all_its_samples(calls):
    dispatcher, prompt = Dispatcher("client", now=0), long_prompt(0)
    dispatcher.on_view(View(decode_nodes=(ID, NodeId("d1", 1))), now=0)
    dispatcher.submit([(index, Request(prompt, Sampling(), 2, wait_for_room=True)) for index in range(4096)], now=0)
    while dispatcher.mail:
        _, message = dispatcher.mail.pop()
        if isinstance(message, Submit):
            dispatcher.on_replies([Output(message.key, Version(), [7, 7], finish=FinishReason("length"))])
    assert (len(dispatcher.outputs), calls["_block_hashes"]) == (4096, 1)
