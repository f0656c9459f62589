"""Generation in vLLM's dialect, with the bodies that TRL, SkyRL and prime-rl send, against transformers."""

import httpx
import pytest
import torch
from transformers import AutoTokenizer

import pdray
from pdray.protocol.version import VERSION
from tests.engines import SMOL, TOLERANCE, fresh_prompt
from tests.http import events, get, post
from tests.models import Oracle

ROUTE = "/inference/v1/generate"
MESSAGES = [{"role": "user", "content": "Name the capital of France."}]
TRL = {"n": 2, "repetition_penalty": 1.0, "temperature": 0.7, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "max_tokens": 3}
SAMPLING = {
    "TRL": TRL | {"logprobs": 2, "output_kind": 2},
    "SkyRL": {"min_tokens": 1, "skip_special_tokens": True, "include_stop_str_in_output": True, "max_tokens": 3}
    | {"temperature": 1.0, "top_p": 0.5, "top_k": -1, "min_p": 0.0, "logprobs": 0, "stop": None},
    "prime-rl": {"temperature": 1.3, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "max_tokens": 3, "logprobs": 1}
    | {"stop_token_ids": [2], "skip_special_tokens": False, "return_token_ids": True, "routed_experts_prompt_start": 4},
}


@pytest.fixture(scope="module")
def table():
    """Row `i` has the logprob of every token that could follow `tokens[i]`."""
    model = Oracle(SMOL).model

    @torch.inference_mode()
    def table(tokens, temperature=1.0):
        return (model(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)

    return table


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def answer(engine, path, **body):
    reply = post(engine, path, **body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def assert_likeliest(logprobs, row, own, count):
    """`logprobs`, by token id, are those of the position's own token and of the likeliest."""
    assert logprobs == pytest.approx({token: row[token].item() for token in logprobs}, abs=TOLERANCE)
    assert set(logprobs) == {own, *row.topk(count).indices.tolist()}


def assert_prompt_scored(positions, prompt, table, count):
    assert positions[0] is None
    for entries, own, row in zip(positions[1:], prompt[1:], table(prompt)[:-1], strict=True):
        assert next(iter(entries)) == str(own)
        assert_likeliest({int(token): entry["logprob"] for token, entry in entries.items()}, row, own, count)
        for token, entry in entries.items():
            logprob = row[int(token)]
            assert (row > logprob + 2e-4).sum() < entry["rank"] <= (row >= logprob - 2e-4).sum()


def id_of(name):
    prefix, _, token = name.partition(":")
    assert prefix == "token_id"
    return int(token)


@pytest.mark.parametrize("sender", SAMPLING)
def test_the_token_route_gives_each_client_its_logprobs(smol, table, sender):
    prompt, sampling = fresh_prompt(9), SAMPLING[sender] | {"seed": 1}
    body = {"model": SMOL, "token_ids": prompt, "features": None, "cache_salt": "v1", "request_id": "mine"}
    reply = answer(smol, ROUTE, **body, sampling_params=sampling)

    assert (reply["request_id"], reply["output_mode"], reply["usage"]["prompt_tokens"]) == ("mine", "tokens", 9)
    assert [choice["index"] for choice in reply["choices"]] == list(range(sampling.get("n", 1)))
    for choice in reply["choices"]:
        tokens = choice["token_ids"]
        assert choice["finish_reason"] == "length"
        assert choice["weight_versions"] == [{"version": "default", "start": 0, "end": 3}]
        rows = table(prompt + tokens, sampling["temperature"])[8:-1]
        for entry, token, row in zip(choice["logprobs"]["content"], tokens, rows, strict=True):
            top = entry.pop("top_logprobs")
            assert (entry["token_id"], id_of(entry["token"]), top[0]) == (token, token, entry)
            assert_likeliest({each["token_id"]: each["logprob"] for each in top}, row, token, sampling["logprobs"])
            ranks = {best: rank for rank, best in enumerate(row.topk(sampling["logprobs"]).indices.tolist(), 1)}
            assert [each["rank"] for each in top] == [ranks.get(each["token_id"]) for each in top]


def test_the_token_routes_stream_joins_into_its_whole_reply(smol):
    body = {"token_ids": (prompt := fresh_prompt(5)), "return_token_ids": True}
    body["sampling_params"] = {"max_tokens": 4, "ignore_eos": True, "seed": 3, "logprobs": 0}
    whole = answer(smol, ROUTE, **body)
    *chunks, last = events(post(smol, ROUTE, **body, stream=True, stream_options={"include_usage": True}))
    pieces = [chunk["choices"][0] for chunk in chunks]

    assert [token for piece in pieces for token in piece["token_ids"]] == whole["choices"][0]["token_ids"]
    assert [entry["logprob"] for piece in pieces for entry in piece["logprobs"]["content"]] == pytest.approx(
        [entry["logprob"] for entry in whole["choices"][0]["logprobs"]["content"]], abs=TOLERANCE
    )
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert whole["prompt_token_ids"] == prompt
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [prompt] + [None] * (len(chunks) - 1)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)


def test_the_token_route_runs_to_a_stop_and_names_only_one_that_was_given(smol, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]

    def choice(**sampling):
        return answer(smol, ROUTE, token_ids=prompt, sampling_params={"temperature": 0} | sampling)["choices"][0]

    ended = choice(min_tokens=17, logit_bias={tokenizer.eos_token_id: 100})  # past the 16 of /v1/completions
    assert (len(ended["token_ids"]), ended["token_ids"][-1]) == (18, tokenizer.eos_token_id)
    assert (ended["finish_reason"], ended["stop_reason"], ended["logprobs"]) == ("stop", None, None)
    assert choice(stop=[" of"])["stop_reason"] == " of"
    assert choice(stop_token_ids=ended["token_ids"][1:2])["stop_reason"] == ended["token_ids"][1]


@pytest.mark.parametrize(("length", "count"), [(80, 1), (4, 0), (1, 2)])
def test_the_token_route_scores_and_ranks_the_prompt_at_any_temperature(smol, table, length, count):
    prompt = fresh_prompt(length)
    sampling = {"max_tokens": 1, "n": 2, "temperature": 0.5, "prompt_logprobs": count, "logprobs": 3}
    reply = answer(smol, ROUTE, token_ids=prompt, sampling_params=sampling)
    assert_prompt_scored(reply["prompt_logprobs"], prompt, table, count)
    assert all(len(choice["logprobs"]["content"][0]["top_logprobs"]) in (3, 4) for choice in reply["choices"])


def test_a_teacher_scores_a_batch_of_completions(smol, table, tokenizer):
    prompts = [tokenizer.encode("The capital of France is Paris"), fresh_prompt(4)]
    choices = answer(smol, "/v1/completions", prompt=prompts, max_tokens=1, prompt_logprobs=5)["choices"]
    for choice, prompt in zip(choices, prompts, strict=True):
        assert_prompt_scored(choice["prompt_logprobs"], prompt, table, 5)
        assert choice["logprobs"] is None
    assert choices[0]["prompt_logprobs"][-1][str(prompts[0][-1])]["decoded_token"] == " Paris"


@pytest.mark.parametrize("echo", [False, True])
def test_completions_spell_tokens_as_ids_beside_prompt_logprobs(smol, table, echo):
    asks = TRL | {"n": 1, "seed": 1, "logprobs": 2, "return_token_ids": True, "return_tokens_as_token_ids": True}
    prompt = fresh_prompt(5)
    (choice,) = answer(smol, "/v1/completions", prompt=prompt, echo=echo, prompt_logprobs=4, **asks)["choices"]
    logprobs, tokens, first = choice["logprobs"], prompt + choice["token_ids"], 1 if echo else 5

    assert list(map(id_of, logprobs["tokens"])) == (tokens if echo else choice["token_ids"])
    rows = torch.cat([table(prompt)[:-1], table(tokens, 0.7)[4:-1]])[first - 1 :]
    positions = zip(logprobs["token_logprobs"][echo:], logprobs["top_logprobs"][echo:], strict=True)
    for (logprob, top), token, row in zip(positions, tokens[first:], rows, strict=True):
        assert logprob == top[f"token_id:{token}"]
        assert_likeliest({id_of(name): value for name, value in top.items()}, row, token, 2)
    assert_prompt_scored(choice["prompt_logprobs"], prompt, table, 4)


def test_chat_spells_tokens_as_ids_and_scores_its_prompt(smol, table):
    asks = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = answer(
        smol, "/v1/chat/completions", messages=MESSAGES, temperature=0, max_tokens=2, prompt_logprobs=0, **asks
    )
    prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
    content, rows = choice["logprobs"]["content"], table(prompt + choice["token_ids"])[-3:-1]

    assert bytes(byte for entry in content for byte in entry["bytes"]) == b"The capital"
    for entry, token, row in zip(content, choice["token_ids"], rows, strict=True):
        assert id_of(entry["token"]) == token
        assert_likeliest({id_of(each["token"]): each["logprob"] for each in entry["top_logprobs"]}, row, token, 2)
    assert_prompt_scored(reply["prompt_logprobs"], prompt, table, 0)


def test_in_python_a_rank_is_not_taken_for_a_chosen_token(smol, table):
    prompt, options = fresh_prompt(3), {"token_ids_logprob": [7], "prompt_top_logprobs_num": 1}
    (result,) = smol.generate(prompt, {"max_new_tokens": 1}, logprob_start_len=0, **options)
    assert [[token for _, token in score.chosen] for score in result.prompt_scores] == [[], [7], [7]]
    ranks = [(row >= row[token]).sum().item() for row, token in zip(table(prompt), prompt[1:], strict=False)]
    assert result.prompt_scores.ranks() == pytest.approx([None, *ranks], abs=3)
    assert result.output_scores.ranks() == [None]
    with pytest.raises(pdray.InvalidRequestError, match="without logprob_start_len"):
        smol.generate(prompt, **options)


def test_a_header_names_a_request_whose_body_does_not(smol):
    body, headers = {"token_ids": [5], "sampling_params": {"max_tokens": 1}}, {"X-Request-Id": "from-header"}
    assert httpx.post(smol.url + ROUTE, json=body, headers=headers, timeout=60).json()["request_id"] == "from-header"


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [
        ([], {}, "prompt is empty"),
        ([49152], {}, "a token id in token_ids"),
        ([5] * 5000, {}, "prompt has 5,000 tokens"),
        ([5], {"max_tokens": -1}, "max_tokens must be"),
        ([5], {"logprobs": 257}, "logprobs must be an integer from 0 to 256"),
        ([5], {"prompt_logprobs": -1}, "prompt_logprobs must be an integer from 0 to 256"),
        ([5], {"n": 4097}, "n must be"),
        ([5] * 2000, {"n": 9, "prompt_logprobs": 256}, "over 4,194,304"),
        ([5], {"n": 64, "logprobs": 256}, "over 33,554,432"),
    ],
)
def test_the_token_route_keeps_the_limits_on_a_request(smol, prompt, sampling, message):
    reply = post(smol, ROUTE, token_ids=prompt, sampling_params=sampling)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_the_token_route_serves_no_other_model(smol):
    assert post(smol, ROUTE, token_ids=[5], model="skyrl-lora").status_code == 404


def test_the_engine_describes_itself_as_trl_asks(smol):
    assert get(smol, "/version").json() == {"version": VERSION}
    assert get(smol, "/get_world_size", params={"include_dp": "false"}).json() == {"world_size": 1}
    config = get(smol, "/server_info", params={"config_format": "json"}).json()["vllm_config"]
    model = config["model_config"]
    assert (model["dtype"], model["max_model_len"], model["return_sampling_mask"]) == ("torch.float32", 4096, False)
    assert model["logprobs_mode"] not in ("raw_logprobs", "processed_logprobs")
    assert config["weight_transfer_config"] is config["lora_config"] is None
