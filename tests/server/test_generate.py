import json

import httpx
import pytest

from tests.engines import SMOL, total, wait_until
from tests.http import events, get, post

QUESTION = "<|im_start|>user\nWhat is the capital of France? Be brief.<|im_end|>\n<|im_start|>assistant\n"
GREEDY = {"temperature": 0, "max_new_tokens": 12}


def test_the_reply_has_sglangs_shape(smol):
    reply = post(smol, "/generate", text=QUESTION, sampling_params=GREEDY, return_logprob=True, rid='é\n"').json()
    (expected,) = smol.generate(QUESTION, GREEDY)
    meta, count = reply.pop("meta_info"), len(expected.token_ids)

    assert reply == {"text": "The capital of France is Paris.", "output_ids": expected.token_ids}
    assert meta.pop("e2e_latency") > 0
    assert meta.pop("cached_tokens") in (0, 16)
    assert meta == {
        "id": 'é\n"',
        "finish_reason": {"type": "stop", "matched": 2},
        "prompt_tokens": expected.prompt_tokens,
        "completion_tokens": count,
        "num_retractions": 0,
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": count}],
        "prefill_weight_versions": [{"version": "default", "start": 0, "end": expected.prompt_tokens}],
        "kv_versions": [
            {"first_token": 0, "spans": [{"version": "default", "start": 0, "end": expected.prompt_tokens}]}
        ],
        "output_token_logprobs": [
            [pytest.approx(logprob, abs=1e-4), token, None]
            for logprob, token in zip(expected.logprobs, expected.token_ids, strict=True)
        ],
        "input_token_logprobs": [],
    }


def test_fields_that_ask_for_nothing_are_accepted(smol):
    idle = {"image_data": [], "lora_path": None, "model": "any", "logprob_start_len": -1, "top_logprobs_num": 0}
    idle |= {"return_hidden_states": False, "routing_key": "r", "return_logprob": True, "extra_key": "k"}
    idle |= {"return_routed_experts": False, "routed_experts_start_len": 0, "routed_dp_rank": 3}
    reply = post(smol, "/generate", input_ids=[5], sampling_params={"max_new_tokens": 0, "top_p": None}, **idle)
    assert reply.json()["meta_info"]["finish_reason"] == {"type": "length", "length": 0}


def test_a_batch_or_several_samples_give_a_list(smol):
    one = {"max_new_tokens": 1}
    batch = post(smol, "/generate", input_ids=[[5], [5, 6]], sampling_params=[one, one | {"n": 2}]).json()
    assert [reply["meta_info"]["prompt_tokens"] for reply in batch] == [1, 2, 2]
    assert len(post(smol, "/generate", text=["a"], sampling_params=one).json()) == 1


def test_a_stream_is_cumulative_and_ends_as_the_whole_reply_does(smol):
    body = {"text": QUESTION, "sampling_params": GREEDY | {"stop": "s Par"}}
    *earlier, last = events(post(smol, "/generate", stream=True, **body))
    whole = post(smol, "/generate", **body).json()

    assert last["text"] == whole["text"] == "The capital of France i"
    assert last["output_ids"] == whole["output_ids"]
    assert [event["output_ids"] for event in earlier] == [whole["output_ids"][:end] for end in range(1, 6)]
    assert all(whole["text"].startswith(event["text"]) and not event["meta_info"]["finish_reason"] for event in earlier)


BAD = [
    ('{"text": "a", "input_ids": [1]}', "exactly one of text and input_ids"),
    ('{"text": ""}', "prompt is empty"),
    ('{"input_ids": []}', "prompt is empty"),
    ('{"text": [1]}', "text must be a string"),
    ('{"input_ids": "a"}', "input_ids must be a list"),
    ('{"input_ids": [[1], 2]}', "prompt 1: input_ids must be a list"),
    ('{"input_ids": [49152]}', "from 0 to 49,151"),
    ('{"text": "\\ud800"}', "text is not valid Unicode"),
    ('{"text": "a", "\\ud800": 1}', "unknown field '\\ud800'"),
    ('{"text": "a", "sampling_params": {"top_p": NaN}}', "top_p must be"),
    ('{"text": "a", "sampling_params": {"temprature": 1}}', "did you mean 'temperature'"),
    ('{"text": "a", "sampling_params": 3}', "sampling_params must"),
    ('{"text": "a", "stream": "maybe"}', "stream"),
    ('{"text": "a", "image_data": ["x"]}', "image_data is not supported"),
    ('{"text": "a", "lora_path": "x"}', "the adapter 'x' is not loaded"),
    ('{"text": "a", "return_logprobs": true}', "did you mean 'return_logprob'"),
    (json.dumps({"input_ids": [5] * 9000, "stream": True}), "9,000 tokens but the model takes 8,192"),
    ('{"text": "a", "return_logprob": true, "top_logprobs_num": 1000000}', "top_logprobs_num must be an integer"),
    ('{"text": "a", "return_logprob": true, "token_ids_logprob": [-1]}', "token_ids_logprob must be an integer"),
    ('{"text": "a", "return_logprob": true, "logprob_start_len": 2}', "logprob_start_len must be an integer"),
    ('{"text": "a", "return_routed_experts": true}', "return_routed_experts needs a mixture-of-experts model"),
    ('{"text": "a", "routed_dp_rank": "any"}', "routed_dp_rank must be an integer"),
    (json.dumps({"input_ids": [[5]] * 20_000}), "over 16,384"),
    (json.dumps({"input_ids": [[5]] * 5, "sampling_params": {"n": 4096}}), "over 16,384"),
    (
        json.dumps(
            {"input_ids": [5] * 2000, "sampling_params": {"n": 4096}, "return_logprob": True, "logprob_start_len": 0}
        ),
        "over 4,194,304",
    ),
    ('{"text": "a"}'.encode("utf-16"), "not valid JSON"),
    ('{"text": "[[", "model": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32 deep"),
    ("[" * 100_000, "nested more than 32 deep"),
    ("{", "not valid JSON"),
    ("[]", "JSON object"),
]


def test_bad_requests_fail_alone(smol):
    healthy = smol.stream(QUESTION, GREEDY)
    text = next(healthy).text
    for body, message in BAD:
        reply = httpx.post(f"{smol.url}/generate", content=body, timeout=120)
        assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True), reply.text
    assert text + "".join(piece.text for piece in healthy) == "The capital of France is Paris."


def test_a_body_over_the_limit_is_refused_unread(smol):
    assert httpx.post(f"{smol.url}/generate", content=b" " * (33 << 20), timeout=120).status_code == 413


def test_logprobs_come_as_triples(smol):
    asks = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [9]}
    body = {"input_ids": [6, 7, 8], "sampling_params": {"max_new_tokens": 2, "temperature": 0}, **asks}
    for meta in post(smol, "/generate", **body).json(), events(post(smol, "/generate", stream=True, **body))[-1]:
        meta = meta["meta_info"]
        assert [triple[1:] for triple in meta["input_token_logprobs"]] == [[6, None], [7, None], [8, None]]
        assert meta["input_token_logprobs"][0][0] is meta["input_top_logprobs"][0] is None
        assert [len(top) for top in meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]] == [2] * 4
        assert [top[0][1] for top in meta["output_top_logprobs"]] == [t[1] for t in meta["output_token_logprobs"]]
        chosen = meta["input_token_ids_logprobs"][1:] + meta["output_token_ids_logprobs"]
        assert [[triple[1] for triple in position] for position in chosen] == [[9]] * 4


def test_info_routes_describe_one_engine(smol):
    wait_until(lambda: total(smol, "load") == 0)
    for path in "/server_info", "/get_server_info":
        info = get(smol, path).json()
        assert info.items() >= {"tp_size": 1, "dp_size": 1, "dtype": "float32", "disaggregation_mode": "null"}.items()
    assert get(smol, "/get_model_info").json().items() >= {"served_model_name": SMOL, "is_generation": True}.items()
    worker = {"id": smol.name, "url": smol.url, "worker_type": "regular", "is_healthy": True, "load": 0}
    assert get(smol, "/workers").json() == {"workers": [worker], "total": 1}

    stream = smol.stream([5], {"max_new_tokens": 4000, "ignore_eos": True, "n": 2})
    next(stream)
    assert get(smol, "/v1/loads").json()["loads"][0].items() >= {"num_running_reqs": 2, "num_waiting_reqs": 0}.items()
    assert post(smol, "/pause?mode=keep&clear_cache=false").json()["status"] == "paused"
    assert (get(smol, "/is_paused").json(), smol.status()["gate"]) == ({"is_paused": True}, "in_place")
    assert (post(smol, "/pause?mode=keep").status_code, smol.status()["gate"]) == (200, "retract")
    assert get(smol, "/v1/loads").json()["loads"][0]["num_waiting_reqs"] == 2
    assert post(smol, "/resume").json()["status"] == "resumed"
    assert get(smol, "/is_paused").json() == {"is_paused": False}
    stream.close()


def test_nodes_show_what_crossed_ucx(smol):
    post(smol, "/generate", input_ids=list(range(100, 300)), sampling_params={"max_new_tokens": 1})
    wait_until(lambda: total(smol, "pages_in_use") == 0)
    prefill, decode = httpx.get(f"{smol.url}/nodes").json()

    assert prefill["kv_bytes_sent"] == decode["kv_bytes_received"] > 0
    assert prefill["pid"] != decode["pid"]
    for node, role in (prefill, "prefill"), (decode, "decode"):
        assert node["steps"] > 0
        assert node.items() >= {"name": f"{role}-0", "role": role, "state": "serving", "host": "127.0.0.1"}.items()
        assert (node["weight_version"], node["pages_in_use"]) == ("default", 0)
