"""Experts, and nodes of several ranks, against transformers."""

import time

import psutil
import pytest
import torch

from pdray.model.backend import Backend, torch_kernels
from pdray.model.ranks import join
from pdray.protocol.plan import LogprobSpec, PageGrant, RouteRead, ScoreRun, StepPlan
from pdray.protocol.scores import own_logprob
from pdray.protocol.shard import Shard
from tests.model.driver import DEVICES, assert_matches_transformers, generate, load_runner, random_prompts
from tests.model.node import Node, at_once
from tests.models import Oracle, save_random_model

UNEVEN = {"vocab_size": 501, "intermediate_size": 150}
MIXED = {"num_hidden_layers": 3, "mlp_only_layers": [1]}


def assert_routes_match(node, folder, outputs, prompts):
    reads = [[RouteRead(slot, 0, len(prompt) + 3) for slot, prompt in enumerate(own)] for own in prompts]
    oracle = Oracle(folder)
    assert node.routes(*reads) == [oracle.routes(output.prompt + output.token_ids[:3]) for output in outputs]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "overrides", [MIXED, {"norm_topk_prob": False}, {"num_hidden_layers": 4, "decoder_sparse_step": 2}], ids=str
)
def test_experts_match_transformers(tmp_path, device, overrides):
    folder = save_random_model(tmp_path, "qwen3_moe", **overrides)
    assert_matches_transformers(generate(load_runner(folder, device=device), random_prompts(1, 40), chunk=16), folder)


@pytest.mark.parametrize(
    ("num_ranks", "overrides"), [(2, UNEVEN), (4, UNEVEN | {"family": "qwen2", "tie_word_embeddings": True})]
)
def test_tensor_parallel_ranks_match_transformers(tmp_path, num_ranks, overrides):
    folder = save_random_model(tmp_path, **overrides)
    node, prompts = Node(folder, num_ranks), random_prompts(1, 20, 37)
    assert_matches_transformers(node.generate(prompts), folder)

    prompt, run = prompts[1], ScoreRun(0, prompts[1][1:], LogprobSpec())
    (scores,) = node.step(StepPlan([], [PageGrant(0, 0, [0, 1])], [0], [0], [20], prompt, score_runs=[run]))[
        0
    ].prompt_scores
    expected = Oracle(folder).logprobs(prompt[:1], prompt[1:])
    assert [own_logprob(score) for score in scores] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("num_ranks", "overrides"),
    [
        (4, MIXED),
        pytest.param(1, {"num_experts": 260, "num_experts_per_tok": 9, "head_dim": 4}, id="routes of two layers"),
    ],
)
def test_tensor_parallel_experts_and_their_routes_match_transformers(tmp_path, num_ranks, overrides):
    folder = save_random_model(tmp_path, "qwen3_moe", **overrides)
    node, prompts = Node(folder, num_ranks), random_prompts(3, 37)
    outputs = node.generate(prompts)
    assert_matches_transformers(outputs, folder)
    assert_routes_match(node, folder, outputs, [prompts])


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("lengths", "short_steps", "heads"),
    [([(5,), (1, 60)], 4, 5), ([(1, 2, 3, 4, 40), (), (70,), (1,)], 6, 10)],
    ids=["2", "4"],
)
def test_data_parallel_ranks_under_uneven_load_match_transformers(tmp_path, lengths, short_steps, heads, graphs):
    replayed = []

    def capture(run):
        return lambda: (replayed.append(run), run())

    folder, prompts = save_random_model(tmp_path, "qwen3_moe", **MIXED), [random_prompts(*own) for own in lengths]
    node = Node(folder, len(lengths), True, Backend(torch_kernels(), capture if graphs else None), max_step_tokens=16)
    replayed.clear()
    outputs = node.generate(*prompts)
    assert len(replayed) == graphs * (short_steps * len(lengths) + heads)  # every rank, once none has over 16 tokens
    assert_matches_transformers(outputs, folder)
    assert_routes_match(node, folder, outputs, prompts)


def test_routes_go_with_any_one_head_of_a_page(tmp_path):
    folder, (prompt,) = save_random_model(tmp_path, "qwen3_moe"), random_prompts(20)
    source, target = Node(folder), Node(folder, 2)
    source.step(StepPlan([], [PageGrant(0, 0, [4, 2])], [0], [0], [20], prompt))
    target.runners[0].kv[[7, 9]] = source.runners[0].kv[[4, 2], 1:]
    target.step(StepPlan(grants=[PageGrant(3, 0, [7, 9])]))
    assert target.routes([RouteRead(3, 5, 5), RouteRead(3, 5, 20)]) == [[], Oracle(folder).routes(prompt)[5:]]
    assert target.routes([RouteRead(3, 0, 0)]) == [[]]


def pair(tmp_path, timeout):
    return at_once(lambda rank: join(Shard(rank, 2), str(tmp_path / "store"), "cpu", timeout), range(2))


def test_ranks_use_only_loopback_and_notice_a_lost_peer(tmp_path):
    def addresses():
        return {connection.laddr for connection in psutil.Process().net_connections("tcp")}

    before, groups = addresses(), pair(tmp_path, timeout=60)
    assert {address.ip for address in addresses() - before} == {"127.0.0.1"}
    del groups[1]
    with pytest.raises(RuntimeError, match=r"(closed|reset) by peer|Broken pipe"):
        groups[0].sum(torch.ones(1))


def test_wait_for_a_silent_peer_ends_without_spinning(tmp_path):
    groups, began = pair(tmp_path, timeout=1), time.process_time()
    with pytest.raises(RuntimeError, match="Timed out"):
        groups[0].sum(torch.ones(1))
    assert time.process_time() - began < 0.5
