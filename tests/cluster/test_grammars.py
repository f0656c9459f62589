"""Structured output from a random model, which left to itself would keep to no form."""

import json
import re
import signal
import time

import jsonschema
import pytest
import torch

import pdray
from pdray.client.grammars.lark import MAX_WHITESPACE, json_rule
from pdray.client.text.vocabulary import Vocabulary
from tests.engines import Checkpoint, assert_matches, fresh_prompt, in_background, launch, params, total, wait_until
from tests.faults import inside, signal_node, slow_steps
from tests.masks import assert_masks_match, output_logits
from tests.models import HYBRID, save_random_model
from tests.schemas import random_schema
from tests.trained_tokenizers import save_tokenizer, train_tokenizer

EOS_IDS, IM_START = (2, 4), 3
SERVED = {
    "overlap": ("llama", "byte_level", {"overlap": True, "prefill": 0}),
    "handoff": (HYBRID, "byte_level", {"min_handoff_tokens": 8}),
    "tp": ("llama", "sentencepiece", {"decode_tp": 2, "overlap": True, "prefill": 0}),
    "dp": ("qwen3_moe", "byte_level", {"dp_attention": 2, "overlap": True, "prefill": 0}),
    "gpu": ("llama", "byte_level", {"device": "cuda", "prefill": 0}),
}
MARKS = {"overlap": (), "gpu": pytest.mark.gpu}
# Each word depends on the one before, so a matcher that had lost its place would break the chain.
CHAIN = "(abc12 de345 f6 ){8}"


def checkpoint_in(folder, family, kind):
    return Checkpoint(save_tokenizer(save_random_model(folder, family, eos_token_id=list(EOS_IDS)), kind))


@pytest.fixture(scope="module", params=[pytest.param(name, marks=MARKS.get(name, pytest.mark.long)) for name in SERVED])
def served(request, shared_ray, tmp_path_factory):
    family, kind, settings = SERVED[request.param]
    checkpoint = checkpoint_in(tmp_path_factory.mktemp("grammars"), family, kind)
    with launch(checkpoint, kv_tokens=1024, **settings) as engine:
        bytes_of = Vocabulary(train_tokenizer(kind).to_str()).bytes_of
        engine.spellings, engine.checkpoint = [bytes_of(token) for token in range(512)], checkpoint
        yield engine


@pytest.fixture
def engine(served):
    yield served
    wait_until(lambda: not total(served, "load"))
    wait_until(lambda: not inside(served, "decode-0", lambda actor: len(actor._driver.ranks._matchers._followed)))
    assert served.status()["problems"] == []


def texts(engine, n=8, **fields):
    results = engine.generate(fresh_prompt(5), {"n": n, "sampling_seed": 0, "max_new_tokens": 300} | fields)
    assert {result.finish_reason.type for result in results} == {"stop"}
    return [result.text for result in results]


def test_a_random_model_keeps_to_100_schemas_beside_free_samples(engine):
    schemas, prompts = [random_schema(seed) for seed in range(100)], [fresh_prompt(20) for _ in range(110)]
    all_params = [{"json_schema": schema, "max_new_tokens": 900, "sampling_seed": 1} for schema in schemas]

    results = engine.generate(prompts, [params(30)] * 10 + all_params)

    assert len({json.dumps(schema) for schema in schemas}) == 100
    for prompt, result in zip(prompts[:10], results, strict=False):
        assert_matches(engine.checkpoint.oracle, prompt, result)
    for schema, result in zip(schemas, results[10:], strict=True):
        assert result.finish_reason.matched in EOS_IDS
        jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())


def test_each_other_kind_of_grammar(engine):
    choices = ["yes", 'a "quote"', "日本😀", "", "a/b\\", "<|im_end|>"]
    assert set(texts(engine, 200, choices=choices, temperature=50)) == set(choices)
    assert all(re.fullmatch(r"[0-9]{3}/é\n?", text) for text in texts(engine, regex=r"[0-9]{3}/é\n?"))
    gbnf = 'root ::= item ("," item){2}\nitem ::= [a-c] | "(" [0-9] ")"'
    assert all(re.fullmatch(r"(([a-c]|\(\d\))(,|$)){3}", text) for text in texts(engine, ebnf=gbnf))
    lark = f"start: <|im_start|> {json_rule({'type': 'boolean'})} <[{IM_START}]>"
    found = texts(engine, ebnf=lark, skip_special_tokens=False)
    assert set(found) <= {f"<|im_start|>{value}<|im_start|>" for value in ("true", "false")}


def test_any_json_cannot_run_on_in_whitespace(engine):
    liking = {b"[": 30, b"]": 45}
    bias = {token: 60 if text.isspace() else liking.get(text, 0) for token, text in enumerate(engine.spellings)}
    found = texts(engine, 1, json_schema={}, logit_bias=bias, temperature=0)
    assert json.loads(found[0]) == [] and len(found[0]) == 2 + MAX_WHITESPACE


def test_logprobs_and_sampling_masks_are_under_the_grammar(engine):
    banned = torch.tensor([not re.fullmatch(b"[a-m]+", text) for text in engine.spellings])
    prompt, fields = fresh_prompt(9), {"regex": "[a-m]{99}", "max_new_tokens": 6}
    for cut in {"temperature": 0.7}, {"top_k": 4}:
        (result,) = engine.generate(prompt, fields | cut, return_sampling_mask=True, top_logprobs_num=2)
        logits = output_logits(engine.checkpoint.oracle, prompt, result.token_ids).masked_fill(banned, -torch.inf)
        assert_masks_match(logits, cut, result.token_ids, result.sampling_mask, result.logprobs)
        assert [score.top[0][1] for score in result.output_scores] == logits.argmax(1).tolist()

    (result,) = engine.generate(prompt, fields | {"temperature": 0})
    raw = output_logits(engine.checkpoint.oracle, prompt, result.token_ids)
    assert result.token_ids == raw.masked_fill(banned, -torch.inf).argmax(1).tolist()
    assert_matches(engine.checkpoint.oracle, prompt, result)


def test_stop_tokens_come_only_where_the_text_is_complete(engine):
    eager = {"regex": "(xq){2,5}", "logit_bias": {EOS_IDS[1]: 50}, "n": 1}
    assert texts(engine, **eager) == ["xq" * 2]
    assert texts(engine, **eager, min_new_tokens=7) == ["xq" * 4]
    assert texts(engine, **eager, min_new_tokens=99) == texts(engine, **eager, ignore_eos=True) == ["xq" * 5]
    own = {"stop_token_ids": [IM_START], "logit_bias": {IM_START: 50}, "ignore_eos": True}
    assert texts(engine, **eager | own) == ["xq" * 2]


def test_a_grammar_survives_preemption_and_a_retracting_pause(engine):
    prompts, fields = [fresh_prompt(210) for _ in range(5)], {"regex": CHAIN, "max_new_tokens": 200}
    results = engine.generate(prompts, fields, routed_dp_rank=0)
    assert any(result.num_retractions for result in results)

    with slow_steps(engine, "decode-0", 0.01):
        stream = engine.stream(prompts[0], fields)
        pieces = [next(stream) for _ in range(3)]
        engine.pause_generation("retract")
    engine.continue_generation()
    pieces += stream

    assert pieces[-1].num_retractions == 1
    for text in "".join(piece.text for piece in pieces), *(result.text for result in results):
        assert re.fullmatch(CHAIN, text)


def test_a_grammar_that_dead_ends_midway_ends_only_its_own_sample(engine):
    prompt = fresh_prompt(5)
    doomed, free = engine.generate([prompt] * 2, [{"ebnf": 'start: "xq" more\nmore: more "x"'}, params(12)])
    assert (doomed.text, doomed.finish_reason.type) == ("xq", "abort")
    assert doomed.finish_reason.message == "its ebnf failed after 2 tokens: no token can continue the text"
    assert_matches(engine.checkpoint.oracle, prompt, free)


def test_a_grammar_that_compiles_or_masks_slowly_holds_up_no_other_sample(engine):
    def plant(actor):
        import threading

        from pdray.actors.node import matchers

        compile_grammar, allowed, actor.go = matchers.compile_grammar, matchers.Matcher.allowed, threading.Event()
        actor.in_step = []

        def slow(matcher):
            actor.in_step.append(threading.current_thread().name in ("loop", "grammar-masks"))
            deadline = time.thread_time() + 0.02
            while time.thread_time() < deadline:
                pass
            return allowed(matcher)

        matchers.compile_grammar = lambda *arguments: actor.go.wait() and compile_grammar(*arguments)
        matchers.Matcher.allowed = slow
        actor.undo = lambda: (
            vars(matchers).update(compile_grammar=compile_grammar),
            setattr(matchers.Matcher, "allowed", allowed),
        )

    inside(engine, "decode-0", plant)
    prompt = fresh_prompt(40)
    try:
        constrained = in_background(engine.generate, prompt, {"regex": "(xq){5}"})
        wait_until(lambda: total(engine, "load"))
        assert_matches(engine.checkpoint.oracle, prompt, *engine.generate(prompt, params(5)))
        assert not constrained.done()
        inside(engine, "decode-0", lambda actor: actor.go.set())
        assert constrained.result()[0].text == "xq" * 5
        assert inside(engine, "decode-0", lambda actor: actor.in_step) == [False] * 11
    finally:
        inside(engine, "decode-0", lambda actor: (actor.go.set(), actor.undo()))


def test_a_bad_grammar_fails_its_whole_call_by_its_prompt(engine):
    with pytest.raises(pdray.InvalidRequestError, match=r"prompt 1: json_schema cannot be enforced.*uniqueItems"):
        engine.generate([[5], [6]], [{}, {"json_schema": {"uniqueItems": True}}])


@pytest.mark.long
def test_a_grammar_and_sampling_masks_survive_failover(shared_ray, tmp_path):
    checkpoint, prompt = checkpoint_in(tmp_path, "llama", "byte_level"), fresh_prompt(9)
    fields = {"regex": CHAIN, "max_new_tokens": 200, "sampling_seed": 3}
    with launch(checkpoint, prefill=0, decode=2, kv_tokens=1024, node_timeout=8) as engine:
        (undisturbed,) = engine.generate(prompt, fields, return_sampling_mask=True)
        for name in "decode-0", "decode-1":
            inside(engine, name, lambda actor: _slow_down(actor._driver.ranks))
        wait_until(lambda: not total(engine, "load"))
        stream = engine.stream(prompt, fields, return_sampling_mask=True)
        pieces = [next(stream) for _ in range(5)]
        (victim,) = wait_until(lambda: [node["name"] for node in engine.nodes() if node["load"]])
        signal_node(engine, victim, signal.SIGKILL)
        pieces += stream

    assert len(pieces[-1].kv_versions) == 2
    assert "".join(piece.text for piece in pieces) == undisturbed.text
    assert [mask for piece in pieces for mask in piece.sampling_mask] == undisturbed.sampling_mask


def _slow_down(ranks):
    collect = ranks.collect
    ranks.collect = lambda: time.sleep(0.1) or collect()
