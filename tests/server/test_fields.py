import pytest

from pdray.protocol.cluster import NodeId, View
from pdray.protocol.settings import Settings
from pdray.server.control_requests import VllmPauseBody
from pdray.server.fields import parse
from pdray.server.generate_request import Generate
from pdray.server.openai_requests import Completion
from pdray.server.retry_hint import RetryHint
from tests.server.route_table import ALWAYS_REFUSED, REQUIRED, ROUTES, call, gateway

TOKENS = "/inference/v1/generate"


@pytest.fixture(scope="module")
def client():
    with gateway() as client:
        yield client


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("route", sorted(ROUTES.keys() - ALWAYS_REFUSED), ids=" ".join)
def test_every_route_refuses_a_field_that_it_does_not_know_and_takes_its_hints(client, route):
    plain = call(client, route).status_code
    assert plain in (200, 503)
    for value in 0, False, "", [], {}, "7", True:
        assert "'surprise'" in refusal(call(client, route, {"surprise": value}))
    assert "'surprise'" in refusal(call(client, route, params={"surprise": "0"}))
    hints = dict.fromkeys(ROUTES[route]["x-ignored-fields"], "anything")
    assert call(client, route, hints | {"surprise": None}).status_code == plain
    assert call(client, route, params=hints).status_code == plain


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("/generate", {"temperature": 0}, "use sampling_params.temperature"),
        ("/generate", {"do_sample": False}, "where 0 is greedy"),
        ("/generate", {"max_tokens": 0}, "use sampling_params.max_new_tokens"),
        ("/generate", {"lora_id": [None, "a"]}, "lora_id is not supported"),
        ("/generate", {"bootstrap_room": 0}, "bootstrap_room is not supported"),
        ("/generate", {"top_logprobs_num": 2}, "top_logprobs_num needs return_logprob"),
        ("/generate", {"logprob_start_len": 0}, "logprob_start_len needs return_logprob"),
        ("/generate", {"token_ids_logprob": [0]}, "token_ids_logprob needs return_logprob"),
        ("/generate", {"routed_experts_start_len": 3}, "needs return_routed_experts"),
        ("/v1/completions", {"do_sample": False}, "where 0 is greedy"),
        ("/v1/completions", {"max_new_tokens": 0}, "use max_tokens"),
        ("/v1/completions", {"prompt_logprobs": 0, "stream": True}, "prompt_logprobs cannot be streamed"),
        ("/v1/chat/completions", {"prompt_logprobs": 1, "stream": True}, "prompt_logprobs cannot be streamed"),
        (TOKENS, {"sampling_params": {"prompt_logprobs": 0}, "stream": True}, "prompt_logprobs cannot be streamed"),
        (TOKENS, {"token_ids": "a"}, "token_ids must be one list"),
        (TOKENS, {"token_ids": [[1], [2]]}, "token_ids must be one list"),
        (TOKENS, {"temperature": 0}, "use sampling_params.temperature"),
        (TOKENS, {"features": {"mm_hashes": {}}}, "features is not supported"),
        (TOKENS, {"output_mode": "text"}, "output_mode is not supported"),
        (TOKENS, {"sampling_params": {"surprise": 0}}, "'surprise'"),
        (TOKENS, {"sampling_params": {"max_new_tokens": 1}}, "use max_tokens"),
        (TOKENS, {"sampling_params": {"bad_words": ["a"]}}, "bad_words is not supported"),
        ("/update_weights", {"weight_dir": None, "update_info": {"names": ["a"]}}, "use engine.update_weights"),
        ("/update_weights", {"weight_dir": None}, "weight_dir"),
        ("/abort_requests", {"request_id": "a"}, "use request_ids"),
        ("/abort_requests", {"request_ids": ["a"] * 1025}, "<= 1024"),
        ("/weights_checker", {"action": "raw_checksum"}, "'raw_checksum'"),
        ("/weights_checker", {"action": "compare", "skip_tensor_list": ["a"]}, "skip_tensor_list is not supported"),
        ("/v1/completions", {"best_of": 2}, "use n"),
        ("/v1/completions", {"length_penalty": 0}, "length_penalty is not supported"),
        ("/v1/completions", {"stream_options": {"include_usag": True}}, "include_usag"),
        ("/v1/chat/completions", {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ("/v1/chat/completions", {"add_special_tokens": True}, "add_special_tokens is not supported"),
        ("/tokenize", {"prompt": "a", "messages": [{}]}, "either prompt, or messages"),
        ("/detokenize", {"skip_special_tokens": True}, "skip_special_tokens is not supported"),
        ("/pause_generation", {"pause_mode": "retract"}, "use mode"),
        ("/pause?mode=keep", {"mode": "abort"}, "'mode' is given twice"),
        ("/pause?mode=keep&mode=wait", {}, "'mode' is given twice"),
        ("/update_weights_from_disk", {"version": "7"}, "use weight_version"),
        ("/update_weights_from_disk", {"load_format": "dummy"}, "load_format is not supported"),
        ("/update_weights_from_distributed", {"version": "7"}, "use weight_version"),
        ("/begin_weight_update", {"selector": "draft"}, "selector is not supported"),
        ("/abort_request", {"rid": "a", "prefix": True}, "one whole rid"),
    ],
)
def test_a_refusal_names_the_field_or_our_equivalent(client, path, fields, message):
    assert message in refusal(call(client, ("POST", path), fields))


@pytest.mark.parametrize(
    "path",
    [
        *("/init_weight_transfer_engine", "/start_weight_update", "/finish_weight_update"),
        *("/shutdown_weight_transfer_engine", "/collective_rpc", "/init_broadcaster", "/update_weights_from_tensor"),
    ],
)
def test_another_engines_transfer_is_refused_with_what_works(client, path):
    reply = call(client, ("POST", path), {"init_info": {"world_size": 2}})
    assert reply.status_code == 501
    for words in path, "engine.update_weights", "pdray.integrations.trl", "weight_dir":
        assert words in reply.json()["error"]["message"]


_ROUTER_OPENAI = {"no_stop_trim": False, "ignore_eos": False, "return_hidden_states": False, "stream": False}
_SGLANG_UPDATE = {"flush_cache": True, "torch_empty_cache": False}
SENT_BY = {
    "sglang-router, generate": (
        "/generate",
        dict.fromkeys(("return_text_in_logprobs", "return_hidden_states", "background", "no_logs"), False)
        | {"return_bytes": False, "return_entropy": False, "log_metrics": True, "data_parallel_rank": 1},
    ),
    "sglang-router, completions": ("/v1/completions", _ROUTER_OPENAI | {"echo": False, "skip_special_tokens": True}),
    "sglang-router, chat": (
        "/v1/chat/completions",
        _ROUTER_OPENAI | {"continue_final_message": False, "separate_reasoning": True, "stream_reasoning": True},
    ),
    "SGLang, generate": ("/generate", {"lora_path": None, "return_logprob": False, "logprob_start_len": -1}),
    "SGLang, disk": (
        "/update_weights_from_disk",
        _SGLANG_UPDATE | {"is_async": False, "recapture_cuda_graph": False, "token_step": 0, "manifest": None},
    ),
    "AReaL, SGLang": ("/generate", {"image_data": [], "top_logprobs_num": 0, "stream": False}),
    "AReaL, vLLM": ("/v1/completions", {"use_beam_search": False, "logprobs": 0}),
    "miles, generate": ("/generate", {"return_routed_experts": False, "return_indexer_topk": False}),
    "miles, bucket": ("/update_weights_from_distributed", {"flush_cache": False, "selector": "all"}),
    "miles, checker": ("/weights_checker", {"allow_quant_error": False, "selector": "all"}),
    "guidellm": ("/v1/completions", {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}),
    "TRL": ("/pause?mode=keep&clear_cache=false", {}),
}


@pytest.mark.parametrize("sender", SENT_BY)
def test_what_real_clients_send_is_accepted(client, sender):
    path, fields = SENT_BY[sender]
    assert "is starting" in call(client, ("POST", path), fields).json()["error"]["message"]


def test_fields_mean_what_they_mean_in_their_dialect():
    def sampling(**fields):
        return parse(REQUIRED["/v1/completions"] | fields, Completion).sampling_params(16)

    assert [sampling(seed=seed)["sampling_seed"] for seed in (-1, 0, -2)] == [None, 0, -2]
    assert sampling(no_stop_trim=True)["no_stop_trim"] is True
    assert parse({"prompt": "a", "wait_for_room": True}, Completion).options("rid")["wait_for_room"] is True
    options = parse({"add_special_tokens": False, "data_parallel_rank": 1}, Generate).options()
    assert (options["add_special_tokens"], options["routed_dp_rank"]) == (False, 1)
    pauses = [{}, {"mode": "keep"}, {"mode": "keep", "clear_cache": "false"}, {"wait_for_inflight_requests": "true"}]
    assert [parse(fields, VllmPauseBody).our_mode for fields in pauses] == ["abort", "retract", "in_place", "drain"]


def test_while_the_engine_starts_replies_keep_their_shape(client):
    for path in "/health", "/health_generate":
        reply = client.get(path)
        assert (reply.status_code, reply.json()) == (503, {"healthy": False, "problems": ["the engine is starting"]})
    starting = dict.fromkeys([("POST", "/pause_generation"), ("GET", "/flush_cache")], 503)
    for route, status in (starting | dict.fromkeys(ALWAYS_REFUSED, 501)).items():
        reply = call(client, route)
        assert (reply.status_code, reply.json()["success"], reply.json()["status"]) == (status, False, "error")


def test_the_retry_hint_follows_the_backlog_and_how_long_it_lasts():
    def hints(times, **settings):
        hint, view = RetryHint(iter(times).__next__), View(decode_nodes=(NodeId("decode-0", 0),))
        return [hint.on_refusal(view, Settings(model="m", **settings)) for _ in times]

    assert hints([0, 16, 32, 64, 124, 300]) == [16, 16, 32, 60, 60, 16]
    assert hints([0, 1, 2, 4], max_queued_requests=4) == [1, 1, 2, 4]
    assert hints([0], max_running_requests=1) == [60]
