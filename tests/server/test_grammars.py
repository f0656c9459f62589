"""Structured output and sampling masks in each dialect, from a random model."""

import base64
import json
import re

import jsonschema
import numpy as np
import pytest

from tests.engines import Checkpoint, fresh_prompt, launch
from tests.http import events, get, post
from tests.masks import CUTS, assert_masks_match, output_logits
from tests.models import save_random_model
from tests.trained_tokenizers import save_tokenizer

TOKENS, CHAT = "/inference/v1/generate", "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
GBNF = 'root ::= "x" [0-9]'


def fits_schema(text):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))


fits_pattern = re.compile(r"x[0-9]").fullmatch
DIALECTS = [
    (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "strict": True, "schema": SCHEMA}}},
        fits_schema,
    ),
    ({"response_format": {"type": "json_object"}, "max_tokens": 1}, lambda text: text.startswith("{")),
    ({"response_format": {"type": "text"}, "guided_choice": None, "regex": "x[0-9]", "ebnf": ""}, fits_pattern),
    ({"structured_outputs": {"json": SCHEMA, "regex": None, "disable_any_whitespace": False}}, fits_schema),
    ({"structured_outputs": {"json_object": True}, "max_tokens": 1}, lambda text: text.startswith("{")),
    ({"structured_outputs": {"regex": "x[0-9]"}}, fits_pattern),
    ({"structured_outputs": {"choice": ["x1", "x2"]}}, fits_pattern),
    ({"structured_outputs": {"grammar": GBNF}}, fits_pattern),
    ({"guided_json": json.dumps(SCHEMA)}, fits_schema),
    ({"guided_regex": "x[0-9]"}, fits_pattern),
    ({"guided_choice": ["x1", "x2"]}, fits_pattern),
    ({"guided_grammar": GBNF}, fits_pattern),
    ({"json_schema": json.dumps(SCHEMA)}, fits_schema),
    ({"ebnf": GBNF}, fits_pattern),
]
REFUSED = [
    ({"guided_regex": "(a"}, "^guided_regex cannot be enforced"),
    ({"guided_choice": []}, "^guided_choice must be a list of at least one"),
    ({"structured_outputs": {"choice": []}}, "^structured_outputs.choice must be a list of at least one"),
    ({"guided_json": False}, "^guided_json must be a dict"),
    ({"guided_regex": 0}, "^guided_regex must be a string"),
    ({"guided_choice": [1]}, "each of guided_choice must be a string"),
    ({"structured_outputs": {"json": {"uniqueItems": True}}}, "^structured_outputs.json cannot be enforced"),
    ({"structured_outputs": {"structural_tag": "{}"}}, "in structured_outputs: structural_tag is not supported"),
    ({"structured_outputs": {"regexp": "a"}}, "did you mean 'regex'"),
    ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
    ({"response_format": {"type": "json_object", "schema": {}}}, "in response_format: unknown field 'schema'"),
    ({"response_format": {"type": "structural_tag"}}, "must be text, json_object or json_schema"),
    ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex and response_format each constrain"),
    ({"regex": "a" * 300_000}, "the limit is 262,144"),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}"
    folder = save_random_model(tmp_path_factory.mktemp("model"))
    return Checkpoint(save_tokenizer(folder, "byte_level", chat_template=template))


@pytest.fixture(scope="module")
def engine(shared_ray, checkpoint):
    with launch(checkpoint, prefill=0, port=0, kv_tokens=2048, return_sampling_mask=True) as engine:
        yield engine


def answer(engine, path, **body):
    reply = post(engine, path, **body)
    assert reply.status_code == 200, reply.text
    return events(reply) if body.get("stream") else reply.json()


def int32s(text):
    return np.frombuffer(base64.b64decode(text, validate=True), "<i4")


@pytest.mark.parametrize(("fields", "fits"), DIALECTS, ids=[str(fields)[:50] for fields, _ in DIALECTS])
def test_each_dialects_names_constrain_each_route(engine, fields, fits):
    fields = {"max_tokens": 200} | fields
    assert fits(answer(engine, "/v1/completions", prompt="a", **fields)["choices"][0]["text"])
    chunks = answer(engine, CHAT, messages=[{"role": "user", "content": "a"}], stream=True, **fields)
    assert fits("".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks))
    tokens = answer(engine, TOKENS, token_ids=[5], sampling_params=fields)["choices"][0]["token_ids"]
    assert fits(answer(engine, "/detokenize", tokens=tokens)["prompt"].removesuffix("</s>"))


def test_generate_takes_a_grammar_for_each_prompt(engine):
    params = [
        {"json_schema": json.dumps(SCHEMA), "regex": None, "max_new_tokens": 200},
        {"regex": "x[0-9]"},
        {"ebnf": GBNF},
    ]
    first, *others = (each["text"] for each in answer(engine, "/generate", text=["a"] * 3, sampling_params=params))
    assert fits_schema(first) and all(map(fits_pattern, others))


@pytest.mark.parametrize(("fields", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_grammar_gets_a_400_in_the_callers_names(engine, fields, message):
    for reply in (
        post(engine, "/v1/completions", prompt="a", **fields),
        post(engine, CHAT, messages=[{"role": "user", "content": "a"}], stream=True, **fields),
        post(engine, TOKENS, token_ids=[5], sampling_params=fields),
    ):
        assert reply.status_code == 400 and re.search(message, reply.json()["error"]["message"]), reply.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cut", CUTS[1:3], ids=str)
def test_slime_gets_the_kept_ids_and_logprobs_over_them(engine, checkpoint, cut, stream):
    prompt = fresh_prompt(6)
    params = cut | {"max_new_tokens": 90, "ignore_eos": True, "custom_params": {"return_top_p_token_ids": True}}
    reply = answer(engine, "/generate", input_ids=prompt, sampling_params=params, return_logprob=True, stream=stream)

    meta = (reply[-1] if stream else reply)["meta_info"]
    logprobs, tokens, _ = zip(*meta["output_token_logprobs"], strict=True)
    ids, offsets = int32s(meta["top_p_token_ids"]), int32s(meta["top_p_token_offsets"])
    assert (len(offsets), offsets[0], offsets[-1]) == (91, 0, len(ids))
    masks = [mask.tolist() for mask in np.split(ids, offsets[1:-1])]
    assert_masks_match(output_logits(checkpoint.oracle, prompt, tokens), cut, tokens, masks, logprobs)


def test_slimes_flag_without_a_cut_gives_nothing_and_with_greedy_decoding_the_token_alone(engine):
    def meta_info(**params):
        params |= {"max_new_tokens": 2, "ignore_eos": True, "custom_params": {"return_top_p_token_ids": True}}
        return answer(engine, "/generate", input_ids=[5], sampling_params=params, return_logprob=True)["meta_info"]

    assert "top_p_token_ids" not in meta_info(top_p=1.0, top_k=-1)
    assert "top_p_token_ids" not in meta_info(top_k=1_000_000)
    greedy = meta_info(top_p=0.9, temperature=0)
    assert meta_info(top_p=0.9, temperature=1e-7)["top_p_token_ids"] == greedy["top_p_token_ids"]
    logprobs, tokens, _ = zip(*greedy["output_token_logprobs"], strict=True)
    assert tuple(int32s(greedy["top_p_token_ids"])) == tokens and max(logprobs) < 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"sampling_params": {"custom_params": {"return_top_p_log_probs": True}}}, "return_top_p_log_probs"),
        ({"sampling_params": [{"top_p": 0.5, "custom_params": {"return_top_p_token_ids": True}}, {}]}, "alike"),
        ({"return_sampling_mask": True, "sampling_logprobs_mode": "support"}, "sampling_logprobs_mode"),
        ({"return_sampling_mask": True, "sampling_params": {"n": 128, "max_new_tokens": 2000}}, "sampling mask"),
    ],
)
def test_masks_that_cannot_be_given_are_refused(engine, body, message):
    reply = post(engine, "/generate", input_ids=[[5], [6]], **body)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_sglangs_own_flag_gives_both_kinds_of_logprob(engine, checkpoint):
    prompt, params = fresh_prompt(6), {"top_k": 7, "max_new_tokens": 5}
    reply = answer(
        engine, "/generate", input_ids=prompt, sampling_params=params, return_logprob=True, return_sampling_mask=True
    )

    meta, tokens = reply["meta_info"], reply["output_ids"]
    masks, over_masks = meta["output_token_sampling_mask"], meta["output_token_sampling_logprobs"]
    assert_masks_match(output_logits(checkpoint.oracle, prompt, tokens), {"top_k": 7}, tokens, masks, over_masks)
    whole = [logprob for logprob, _, _ in meta["output_token_logprobs"]]
    assert whole == pytest.approx(checkpoint.oracle.logprobs(prompt, tokens), abs=2e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_trl_finds_the_masks_that_the_engine_announces(engine, checkpoint, stream):
    model = get(engine, "/server_info", params={"config_format": "json"}).json()["vllm_config"]["model_config"]
    assert (model["logprobs_mode"], model["return_sampling_mask"]) == ("processed_logprobs", True)
    prompt, params = fresh_prompt(6), CUTS[3] | {"max_tokens": 6, "logprobs": 2, "seed": 1}

    reply = answer(engine, TOKENS, token_ids=prompt, sampling_params=params, stream=stream)

    choices = [each["choices"][0] for each in (reply if stream else [reply])]
    tokens, masks = ([item for choice in choices for item in choice[name]] for name in ("token_ids", "sampling_mask"))
    logprobs = [entry["logprob"] for choice in choices for entry in choice["logprobs"]["content"]]
    assert_masks_match(output_logits(checkpoint.oracle, prompt, tokens), CUTS[3], tokens, masks, logprobs)
    completion = answer(engine, "/v1/completions", prompt=prompt, **params)["choices"][0]
    assert completion["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)


def test_the_token_route_gives_no_mask_of_the_whole_vocabulary_or_unwanted(engine):
    for more in (
        {"sampling_params": {"max_tokens": 2}},
        {"sampling_params": {"max_tokens": 2, "top_k": 3}, "return_sampling_mask": False},
    ):
        assert answer(engine, TOKENS, token_ids=[5], **more)["choices"][0]["sampling_mask"] is None
