"""A whole call on its way to becoming samples: its limits, its cost and its errors."""

import math
import pickle
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from pdray import InvalidRequestError, SamplingParams
from pdray.client import arguments
from pdray.client.prompts import PromptReader
from pdray.policies.backpressure import batch_length
from pdray.protocol import foreign_names, validation
from pdray.protocol.biases import unpack_biases
from pdray.protocol.budget import HTTP_BUDGET
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.options import Options
from pdray.protocol.requests import RequestKey, Submit

VOCABULARY, CONTEXT = 50_000, 1 << 17


@pytest.fixture(scope="module")
def reader():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    spec = SimpleNamespace(
        vocab_size=VOCABULARY, context_length=CONTEXT, eos_token_ids=(), expert_layers=range(16), experts_per_token=8
    )
    info = SimpleNamespace(deployment=SimpleNamespace(spec=spec), pool_tokens=1 << 20)
    return PromptReader(info, TokenizerSpec(tokenizer.to_str(), None, {}))


@pytest.fixture
def read(reader):
    def read(prompts=(5,), params=None, **options):
        return reader.read(prompts, params, options, stream=False, budget=HTTP_BUDGET)

    return read


def own_stops(length):
    return [{"stop": ["x" * min(1024, length - start)]} for start in range(0, length, 1024)]


EDGES = {
    "prompts times n is over 16,384": lambda more: {"prompts": [[5]] * (16_384 + more)},
    "n must be an integer from 1 to 4,096": lambda more: {"params": {"n": 4096 + more}},
    "prompt tokens times n is over": lambda more: {"prompts": [5] * (16_384 + more), "params": {"n": 4096}},
    "but the model takes 131,072,": lambda more: {"prompts": [5] * (CONTEXT - 1 + more)},
    "text has 8,388,609 characters": lambda more: {"prompts": "a".ljust(64 * CONTEXT + more)},
    "stop has 257 strings": lambda more: {"params": {"stop": list(map(str, range(256 + more)))}},
    "stop has 1,025 characters": lambda more: {"params": {"stop": "x" * (1024 + more)}},
    "all stop strings is over": lambda more: {"prompts": [[5]] * (2048 + more), "params": own_stops((1 << 21) + more)},
    "stop_token_ids has 1,048,577 tokens": lambda more: {"params": {"stop_token_ids": [7] * ((1 << 20) + more)}},
    "stop tokens times n is over": lambda more: {"params": {"n": 4096, "stop_token_ids": range(1024 + more)}},
    "logit_bias has 50,001": lambda more: {"params": {"logit_bias": dict.fromkeys(range(VOCABULARY + more), 1)}},
    "top_logprobs_num must be": lambda more: {"top_logprobs_num": 256 + more},
    "token_ids_logprob has 1,025": lambda more: {"token_ids_logprob": range(1024 + more)},
    "logprob_start_len asks for": lambda more: {
        "prompts": [5] * (16_385 + more),
        "logprob_start_len": 0,
        "top_logprobs_num": 255,
    },
    "logprobs for each token is over 33,554,432": lambda more: {
        "params": {"n": 64, "max_new_tokens": 2048},
        "top_logprobs_num": 255 + more,
    },
    "return_routed_experts could give is over": lambda more: {
        "params": {"n": 64, "max_new_tokens": 32_768 + more},
        "return_routed_experts": True,
    },
    "rid has 1,025 characters": lambda more: {"rid": "x" * (1024 + more)},
    "cache_salt has 1,025 characters": lambda more: {"cache_salt": "x" * (1024 + more)},
}


@pytest.mark.parametrize("refusal", EDGES)
def test_each_limit_holds_at_its_edge_and_not_before(read, refusal):
    assert read(**EDGES[refusal](0))
    with pytest.raises(InvalidRequestError, match=refusal):
        read(**EDGES[refusal](1))


@pytest.mark.parametrize("max_new_tokens", [32_768, CONTEXT])  # the second is a chat's default
def test_a_real_rollouts_scores_are_within_the_budget(read, max_new_tokens):
    assert len(read(params={"n": 8, "max_new_tokens": max_new_tokens}, top_logprobs_num=20)) == 8


def test_shared_parameters_are_checked_and_held_once(read, monkeypatch):
    checked, check = [], validation._sampling
    monkeypatch.setattr(validation, "_sampling", lambda *given: checked.append(None) or check(*given))
    shared, other = {"stop_token_ids": [7] * 1_000_000}, {"temperature": 0}
    samples = read([[5]] * 16_384, [shared] * 16_383 + [other])
    assert len(checked) == 2
    assert len({id(sample.request.sampling.stop_token_ids) for sample in samples[:-1]}) == 1
    assert len({sample.request.sampling.seed for sample in samples}) == 16_384
    assert [sample.request.sampling.temperature for sample in samples[-2:]] == [1, 0]


@pytest.mark.parametrize("params", [{"n": 4096}, {"stop_token_ids": range(1 << 15), "n": 32}, {"top_p": 2}])
def test_parameters_are_refused_before_any_text_is_tokenised(read, reader, monkeypatch, params):
    monkeypatch.setattr(reader, "encode", lambda *_, **__: pytest.fail("it tokenised"))
    with pytest.raises(InvalidRequestError):
        read(["a b"] * 5, params)


def test_reading_stops_once_the_caller_has_left(reader, monkeypatch):
    texts = []
    monkeypatch.setattr(reader, "encode", lambda text, **_: texts.append(text) or [5])
    assert reader.read(["a"] * 100, None, {}, stream=False, is_wanted=lambda: len(texts) < 3) == []
    assert len(texts) == 3


def test_many_samples_hold_and_send_their_prompt_once(read):
    tracemalloc.start()
    samples = read([1000] * 16_000, {"n": 4096})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16 << 20  # a copy for each would take 500 MiB
    assert len(pickle.dumps([sample.request for sample in samples])) < 1 << 20
    assert [sample.request.sample_index for sample in samples] == list(range(4096))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    {
        "max_tokens": "'max_new_tokens'",
        "min_tokens": "'min_new_tokens'",
        "seed": "'sampling_seed'",
        "logprobs": "'top_logprobs_num'",
        "prompt_logprobs": "'logprob_start_len'",
        "num_return_sequences": "'n'",
        "eos_token_id": "'stop_token_ids'",
        "include_stop_str_in_output": "'no_stop_trim'",
        "do_sample": "'temperature'",
        "guided_json": "'json_schema'",
    }.items(),
)
def test_another_engines_name_gets_ours_wherever_it_is_typed(read, theirs, ours):
    for call in lambda given: SamplingParams(**given), lambda given: read(params=given), lambda given: read(**given):
        with pytest.raises(InvalidRequestError, match=f"{theirs}.*{ours}"):
            call({theirs: 1})


def test_our_own_name_in_the_wrong_place_is_sent_to_the_right_one(read):
    with pytest.raises(InvalidRequestError, match=r"SamplingParams\(max_new_tokens=\.\.\.\)"):
        read(max_new_tokens=5)
    with pytest.raises(InvalidRequestError, match="'timeout'; it belongs to the call"):
        read(params={"timeout": 5})
    with pytest.raises(InvalidRequestError, match="did you mean 'params'"):
        read(sampling_params={})
    with pytest.raises(InvalidRequestError, match="apply a chat template"):
        read([{"role": "user", "content": "a"}])
    with pytest.raises(InvalidRequestError, match="did you mean 'drain'"):
        arguments.pause_mode("wait")


def test_no_hint_is_for_a_name_that_we_take():
    assert not foreign_names.SAMPLING_HINTS.keys() & vars(SamplingParams())
    assert not foreign_names.OPTION_HINTS.keys() & Options.__annotations__
    assert set(foreign_names.SAMPLING_EQUIVALENTS.values()) < set(vars(SamplingParams()))
    assert pickle.loads(pickle.dumps(replace(SamplingParams(n=2), top_k=3))) == SamplingParams(n=2, top_k=3)


@pytest.mark.parametrize("scalar", [np.int64, np.uint8, torch.tensor])
def test_numpys_and_torchs_integers_work_wherever_pythons_do(read, scalar):
    def requests(integer):
        params = dict.fromkeys(["max_new_tokens", "min_new_tokens", "n", "top_k", "sampling_seed"], integer(2))
        params |= {"temperature": integer(2), "stop_token_ids": [integer(3)], "logit_bias": {integer(4): integer(1)}}
        numbers = ["timeout", "logprob_start_len", "top_logprobs_num", "routed_experts_start_len", "routed_dp_rank"]
        options = dict.fromkeys(numbers, integer(1)) | {"return_routed_experts": integer(1) == 1}
        samples = read([integer(5), integer(6)], params, rid="r", token_ids_logprob=[integer(7)], **options)
        return repr([sample.request for sample in samples])

    assert requests(scalar) == requests(int)
    assert arguments.version_name(scalar(7)) == "7"
    assert repr(arguments.node_counts(scalar(0), scalar(2))) == "(0, 2)"


@pytest.mark.parametrize("name", Options.__annotations__)
def test_no_option_takes_a_value_of_another_kind(read, name):
    for value in b"no", math.nan, {1: 2}, 1 if Options.__annotations__[name] is bool else True:
        with pytest.raises(InvalidRequestError, match=name):
            read(**{"return_routed_experts": True, name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda read: read(add_special_tokens="no"), "add_special_tokens must be true or false"),
        (lambda read: read(routed_experts_start_len=1), "does nothing without return_routed_experts"),
        (lambda read: read([[4], {5, 6}]), "prompt 1: input_ids must be a list"),
        (lambda read: read(params={"logit_bias": {5: 1, "5": 2}}), "two entries for one token"),
        (lambda read: read([[4], [5]], [{}, {"top_p": 2}]), "prompt 1: top_p"),
        (lambda _: arguments.drain_seconds(math.nan), "drain_timeout must be a number"),
        (lambda _: arguments.drain_seconds("5"), "drain_timeout must be a number"),
        (lambda _: arguments.commit_for(None, "no", None), "partial must be true or false"),
        (lambda _: arguments.commit_for(None, False, None, "no"), "keep_pause must be true or false"),
        (lambda _: arguments.version_name(True), "weight_version must be a string or an integer"),
        (lambda _: arguments.version_name(torch.tensor(1.5)), "weight_version must be a string or an integer"),
    ],
)
def test_nothing_is_coerced_or_dropped_in_silence(read, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(read)


def test_a_text_of_millions_of_tokens_is_refused_without_being_tokenised_whole(reader, monkeypatch):
    assert len(reader.encode(("a" + " " * 9) * 60_000)) == 60_000
    lengths, encode = [], reader.vocabulary.encode
    monkeypatch.setattr(reader.vocabulary, "encode", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(InvalidRequestError, match="text has over 524,288 tokens but the model takes 131,072"):
        reader.encode("a " * 4_000_000)
    assert (max(lengths), sum(lengths) < 1_100_000) == (1 << 15, True)


def test_biases_for_a_whole_vocabulary_travel_packed_in_batches_of_bounded_size(read):
    (sample,) = read(params={"logit_bias": dict.fromkeys(range(VOCABULARY), -1.5)})
    biases = sample.request.sampling.logit_bias
    assert len(biases) == 8 * VOCABULARY
    assert unpack_biases(biases)[-1].tolist() == (VOCABULARY - 1, -1.5)

    shared = [Submit(RequestKey("client", 0), sample.request)] * 100
    assert batch_length(shared) == 100
    assert batch_length(pickle.loads(pickle.dumps(submit)) for submit in shared) < 100
