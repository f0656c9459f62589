"""What a node says of itself, one event at a time."""

import math

import pytest

from pdray.core.node.node import Node
from pdray.core.scheduling.scheduler import Scheduler
from pdray.protocol.cluster import ClusterState, Endpoint, Member, NodeId
from pdray.protocol.events import Send, Staged, StepEnded, WeightsInstalled
from pdray.protocol.handoff import Settled
from pdray.protocol.plan import LogprobSpec, Sampling, ScoreRun, StepResult
from pdray.protocol.requests import Output, Request, RequestKey, Span, StepTokens, Submit, Version
from pdray.sim.setup import Setup
from tests.outputs import score_row

ID = NodeId("d0", 1)
ENDPOINT = Endpoint("agent", 0, b"", 0, "cpu", 0, 0, 0, "machine", False)


def turn(node, *events, now=0.0):
    batches = iter([events, ()])
    return node.turn(lambda: next(batches), now)


def serving_node():
    node = Node(Setup().node_config(ID, "decode"), ENDPOINT, now=0.0)
    turn(node, WeightsInstalled(Version()), ClusterState(serial=(1, 1), members=(Member(ID, "decode", ENDPOINT),)))
    return node


def submit(number):
    return Submit(RequestKey("client", number), Request([number], Sampling(), max_new_tokens=1))


def test_runnable_work_that_does_not_move_is_ill_health(monkeypatch):
    node = serving_node()
    monkeypatch.setattr(Scheduler, "plan_step", lambda self, preempt: None)
    turn(node, submit(1))
    errors = [turn(node, now=float(second)) or node.status().error for second in range(1, 6)]
    assert errors == [None] * 4 + ["it has work that could run, and does not"]


def test_a_steps_tokens_for_streams_leave_in_one_message():
    node, request = serving_node(), Request([5], Sampling(), max_new_tokens=9, stream=True)
    turn(node, *(Submit(RequestKey("client", number), request) for number in (1, 2)))
    turn(node, StepEnded([StepResult([3, 4], [-1.0, -2.0])]), now=2.0)
    effects = turn(node, StepEnded([StepResult([6, 7], [-3.0, -4.0])]), now=3.0)
    (tokens,) = [effect for effect in effects if isinstance(effect, Output | StepTokens)]
    assert (tokens.numbers, tokens.token_ids, tokens.logprobs) == ([1, 2], [6, 7], [-3.0, -4.0])


def test_logits_that_are_not_finite_end_only_their_own_request():
    node = serving_node()
    turn(node, submit(1), submit(2))
    effects = turn(node, StepEnded([StepResult([3, 4], [math.nan, -1.0])]))
    outputs = [effect for effect in effects if isinstance(effect, Output)]
    assert [(output.token_ids, output.finish.type) for output in outputs] == [([], "abort"), ([4], "length")]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("logprob", [math.nan, -math.inf])
def test_prompt_logprob_that_is_not_finite_is_an_abort_that_says_where(logprob, remote):
    node = serving_node()
    if remote:
        members = (Member(ID, "decode", ENDPOINT), Member(NodeId("p0", 1), "prefill", ENDPOINT))
        turn(node, ClusterState(serial=(1, 2), members=members))
    request = Request([5] * 20, Sampling(), max_new_tokens=1, scoring=ScoreRun(9, [5] * 10, LogprobSpec()))
    scores = [score_row((logprob if position == 13 else -1.0, 5)) for position in range(10, 20)]

    effects = turn(node, Submit(RequestKey("client", 1), request))
    if remote:
        (job,) = [effect.message for effect in effects if isinstance(effect, Send)]
        turn(node, Settled(job.attempt, True, [Span(Version(), 19)], scores=scores))
    (output,) = turn(node, StepEnded([StepResult([3], [-1.0], prompt_scores=[] if remote else [scores])]))

    assert (output.token_ids, output.prompt_scores, output.finish.type) == ([], None, "abort")
    assert "not finite for prompt token 13" in output.finish.message


def test_join_withdraws_an_update_that_was_staged_before_it():
    node = Node(Setup().node_config(ID, "decode"), ENDPOINT, now=0.0)
    turn(node, Staged("update"), WeightsInstalled(Version()))
    assert node.status().staged_update is None
