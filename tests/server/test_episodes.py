"""Agents that know only the `openai` package, on a real model behind two gateways. The last test loses the episodes."""

import asyncio
import copy
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import openai
import pytest
import ray
import torch
from transformers import AutoTokenizer

import pdray
from examples.agent_grpo import SHOWN, TEMPLATE, TOOLS
from tests.agents import check_trajectory, tool_loop
from tests.engines import SMOL, launch, total, wait_until
from tests.faults import inside
from tests.models import Oracle
from tests.tools import tool

ADMIN = {"Authorization": "Bearer admin"}
ASK = [*SHOWN, {"role": "user", "content": "What is the price of milk?"}]
HI = {"model": SMOL, "messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 4}


@pytest.fixture(scope="module")
def served(shared_ray):
    keys = {"api_key": "api", "admin_key": "admin"}
    with launch(
        SMOL, port=0, gateways=2, kv_tokens=4096, chat_template=TEMPLATE, episode_kv_versions=1, **keys
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def models():
    first = Oracle(SMOL).model
    second = copy.deepcopy(first)
    with torch.no_grad():
        for layer in second.model.layers:
            layer.self_attn.k_proj.weight *= 0.97
    return {"default": first, "a": first, "b": second}


def client_of(episode, kind=openai.OpenAI):
    """Each call has a new connection, which either gateway may take."""
    return kind(
        base_url=episode.base_url, api_key=episode.api_key, max_retries=0, default_headers={"Connection": "close"}
    )


def update(engine, models, version, mode):
    engine.pause_generation(mode)
    engine.update_weights(models[version].named_parameters(), version)
    engine.continue_generation()


def kv_versions(turn):
    return [span.version for span in turn.kv_versions[0].spans]


@pytest.mark.parametrize(("mode", "stream"), [("retract", False), ("in_place", True)])
def test_a_tool_loop_across_an_update_has_the_logprobs_of_transformers(served, models, mode, stream):
    update(served, models, "a", "retract")
    episode, other = served.create_episode(), served.create_episode()

    def get_price(item):
        update(served, models, "b", mode)
        return f"{item} costs 417"

    messages = tool_loop(
        client_of(episode), ASK, TOOLS, {"get_price": get_price}, stream=stream, max_tokens=40, temperature=0
    )
    assert "417" in messages[-1]["content"]
    (segment,) = check_trajectory(served.get_trajectory(episode), models).segments
    first, second = segment.turns
    assert segment.weight_versions == [("a", first.start, first.end), ("b", second.start, second.end)]
    assert kv_versions(second) == (["a", "b"] if mode == "in_place" else ["b"])
    assert second.cached_tokens == ((first.end - 1) // 16 * 16 if mode == "in_place" else 0)

    client_of(other).completions.create(model=SMOL, prompt=segment.token_ids[: second.start], max_tokens=2)
    (turn,) = check_trajectory(served.get_trajectory(other), models).segments[0].turns
    assert kv_versions(turn) == ["b"]


def test_tokens_that_encoding_would_change_are_kept_and_hit_the_cache(served, models):
    episode, messages, tokenizer = served.create_episode(), [*HI["messages"]], AutoTokenizer.from_pretrained(SMOL)
    for seed in range(3):
        reply = client_of(episode).chat.completions.create(
            **HI | {"messages": messages, "max_tokens": 20}, temperature=3, seed=seed
        )
        messages += [reply.choices[0].message, {"role": "user", "content": "Go on."}]
    (segment,) = check_trajectory(served.get_trajectory(episode.id), models).segments
    text = tokenizer.decode(segment.token_ids)
    assert tokenizer.encode(text) != segment.token_ids
    assert text.count("<|im_end|>\n<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n") == 2
    assert [turn.cached_tokens for turn in segment.turns[1:]] == [
        (turn.end - 1) // 16 * 16 for turn in segment.turns[:2]
    ]


def test_required_and_named_calls_fit_and_stream_as_they_are(served):
    tools = [tool("paint", ["colour", "coats"], colour={"enum": ["red", "blue"]}, coats={"enum": [1, 2]}), tool("rest")]
    client = client_of(episode := served.create_episode())
    for choice in "required", {"type": "function", "function": {"name": "paint"}}:
        asks = HI | {
            "tools": tools,
            "tool_choice": choice,
            "parallel_tool_calls": False,
            "n": 2,
            "seed": 1,
            "max_tokens": 80,
        }
        whole = client.chat.completions.create(**asks)
        with client.chat.completions.stream(**asks) as stream:
            streamed = stream.get_final_completion()
        for pair in zip(whole.choices, streamed.choices, strict=True):
            (call,), (again,) = (each.message.tool_calls for each in pair)
            assert [each.finish_reason for each in pair] == ["tool_calls"] * 2
            assert (call.function.name, call.function.arguments) == (again.function.name, again.function.arguments)
            schema = tools[choice == "required" and call.function.name == "rest"]["function"]["parameters"]
            jsonschema.validate(json.loads(call.function.arguments), schema)
    assert [turn.is_adjusted for each in served.get_trajectory(episode).segments for turn in each.turns] == [True] * 8
    with pytest.raises(openai.BadRequestError, match="tools"):
        client.chat.completions.create(**HI, tools=[tool("f", x={"type": "thing"})], tool_choice="required")


def test_concurrent_calls_are_recorded_once_each_and_any_caller_can_fetch_them(served):
    async def play():
        episode = await served.aio.create_episode()
        async with client_of(episode, openai.AsyncOpenAI) as client:
            asks = HI | {"seed": 0, "extra_body": {"return_token_ids": True}}
            replies = await asyncio.gather(
                *(client.chat.completions.create(**asks | {"seed": n // 2}) for n in range(8))
            )
        return episode, replies, await served.aio.get_trajectory(episode)

    episode, replies, trajectory = asyncio.run(play())
    recorded = [(each.turns[0].rid, each.token_ids) for each in trajectory.segments]
    assert sorted(recorded) == sorted((each.id, each.prompt_token_ids + each.choices[0].token_ids) for each in replies)
    assert ThreadPoolExecutor().submit(served.get_trajectory, episode).result() == trajectory
    assert ray.get(ray.remote(num_cpus=0)(lambda engine: engine.get_trajectory(episode)).remote(served)) == trajectory
    over_http = httpx.get(f"{served.url}/episodes/{episode.id}", headers=ADMIN).json()["segments"]
    assert [(each["mask"], each["logprobs"]) for each in over_http] == [
        (each.mask, each.logprobs) for each in trajectory.segments
    ]
    assert over_http[0]["weight_versions"] == [trajectory.segments[0].weight_versions[0]._asdict()]


def test_a_call_that_timed_out_leaves_nothing_and_a_stream_that_was_left_keeps_what_it_sent(served):
    client = client_of(episode := served.create_episode())
    endless = HI | {"max_tokens": 2000, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(**endless, timeout=1)
    with client.chat.completions.create(**endless, stream=True) as stream:
        read = next(stream).choices[0].token_ids + next(stream).choices[0].token_ids
    wait_until(lambda: total(served, "load") == 0)
    (segment,) = wait_until(lambda: served.get_trajectory(episode).segments)
    (turn,) = segment.turns
    assert (turn.finish_reason, segment.token_ids[turn.start :][: len(read)]) == ("abort", read)


def test_an_episodes_key_opens_only_its_own_generation(served):
    mine = pdray.Episode(**httpx.post(f"{served.url}/episodes", headers=ADMIN).json())
    other = served.create_episode()

    def status(method, url, key):
        body = HI if "chat" in url else None
        return httpx.request(method, url, json=body, headers={"Authorization": f"Bearer {key}"}, timeout=60).status_code

    assert status("GET", f"{mine.base_url}/models", mine.api_key) == 200
    for key in other.api_key, "api", "admin", "none":
        assert status("POST", f"{mine.base_url}/chat/completions", key) == 401
    for path in "/episodes", "/pause_generation", "/v1/chat/completions":
        assert status("POST", served.url + path, mine.api_key) in (401, 403)
    for method in "GET", "DELETE":
        assert [status(method, f"{served.url}/episodes/{mine.id}", key) for key in (mine.api_key, "api")] == [401] * 2
    assert status("POST", f"{mine.base_url}/pause_generation", mine.api_key) == 404
    assert served.get_trajectory(mine).segments == []


def test_an_episode_outlasts_a_gateway_and_one_that_is_gone_is_an_error(served):
    deleted, lost = served.create_episode(), served.create_episode()
    client_of(lost).chat.completions.create(**HI)
    assert httpx.delete(f"{served.url}/episodes/{deleted.id}", headers=ADMIN).status_code == 200
    served.delete_episode(deleted)
    os.kill(inside(served, "gateway", lambda _: os.getpid()), signal.SIGKILL)
    client_of(lost).with_options(max_retries=20).chat.completions.create(**HI)
    assert len(served.get_trajectory(lost).segments) == 2

    def has_restarted():
        with pytest.raises((pdray.EpisodeNotFoundError, pdray.EngineUnavailableError)) as caught:
            served.get_trajectory(lost)
        return caught.type is pdray.EpisodeNotFoundError

    os.kill(inside(served, "episodes", lambda _: os.getpid()), signal.SIGKILL)
    wait_until(has_restarted)
    for episode in deleted, lost:
        with pytest.raises(openai.NotFoundError, match="there is no episode"):
            client_of(episode).with_options(max_retries=20).chat.completions.create(**HI)
    assert served.get_trajectory(served.create_episode()).segments == []
