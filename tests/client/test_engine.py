"""The Python API, on a real model."""

import asyncio
import sys
from dataclasses import replace

import pytest
import ray
import torch
from transformers import AutoTokenizer

import pdray
from pdray import SamplingParams
from pdray.protocol.requests import FinishReason
from tests.engines import SMOL, TOLERANCE, fresh_prompt, in_background, params, total, wait_until
from tests.models import Oracle

QUESTION = "<|im_start|>user\nWhat is the capital of France? Be brief.<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "The capital of France is Paris."
GREEDY = SamplingParams(temperature=0, max_new_tokens=12)
END = 2


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def oracle():
    return Oracle(SMOL)


def answer(engine, **changes):
    (result,) = engine.generate(QUESTION, replace(GREEDY, **changes))
    return result


def test_text_and_token_ids_give_one_answer(smol, tokenizer):
    by_text, by_ids = smol.generate([QUESTION, tokenizer.encode(QUESTION)], GREEDY)
    assert by_text.text == by_ids.text == ANSWER
    assert by_text.token_ids == [*tokenizer.encode(ANSWER), END]
    assert by_text.finish_reason == FinishReason("stop", matched=END)
    assert by_text.weight_versions == [("default", 0, len(by_text.token_ids))]


def test_all_four_forms_agree(smol):
    async def awaited():
        return await smol.aio.generate(QUESTION, GREEDY), [piece async for piece in smol.aio.stream(QUESTION, GREEDY)]

    (result,), async_pieces = asyncio.run(awaited())
    assert result.text == ANSWER
    for pieces in async_pieces, list(smol.stream(QUESTION, GREEDY)):
        assert "".join(piece.text for piece in pieces) == ANSWER
        assert [piece.token_ids for piece in pieces] == [[token] for token in result.token_ids]
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [result.finish_reason]


def test_samples_differ_share_one_handoff_and_follow_their_seed(smol):
    prompt, received = fresh_prompt(128), total(smol, "kv_bytes_received")
    first, again, unseeded = (smol.generate(prompt, params(6, n=4, sampling_seed=seed)) for seed in (1, 1, None))

    assert [result.sample_index for result in first] == [0, 1, 2, 3]
    assert [result.token_ids for result in first] == [result.token_ids for result in again]
    assert len({tuple(result.token_ids) for result in first + unseeded}) == 8
    kv_bytes_per_token = 30 * 2 * 3 * 64 * 4
    assert total(smol, "kv_bytes_received") - received == 128 * kv_bytes_per_token


def test_a_salt_is_a_namespace_in_the_cache(smol):
    prompt = fresh_prompt(70)
    assert [smol.generate(prompt, params(1), cache_salt=salt)[0].cached_tokens for salt in "aba"] == [0, 0, 64]


def test_stop_strings(smol):
    stopped = answer(smol, stop=["never", "ance i"])
    assert (stopped.text, stopped.finish_reason.matched, len(stopped.token_ids)) == ("The capital of Fr", "ance i", 5)
    assert answer(smol, stop="ance i", no_stop_trim=True).text == "The capital of France i"
    assert answer(smol, stop=" of", min_new_tokens=4).text == ANSWER
    wait_until(lambda: total(smol, "load") == 0)


def test_stop_tokens_and_lengths(smol, tokenizer):
    (of,) = tokenizer.encode(" of")
    assert answer(smol, stop_token_ids=[of]).text == "The capital"
    assert answer(smol, stop_token_ids=[of], no_stop_trim=True).text == "The capital of"
    assert answer(smol, no_stop_trim=True, skip_special_tokens=False).text == ANSWER + "<|im_end|>"
    assert END in answer(smol, ignore_eos=True).token_ids[:-1]
    assert END not in answer(smol, min_new_tokens=12).token_ids
    nothing = answer(smol, max_new_tokens=0)
    assert (nothing.token_ids, nothing.finish_reason) == ([], FinishReason("length", length=0))


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}], ids=str)
def test_logprobs_come_after_temperature_and_before_truncation(smol, oracle, tokenizer, narrow):
    result = answer(smol, temperature=5, **narrow)
    assert result.text == ANSWER
    expected = oracle.logprobs(tokenizer.encode(QUESTION), result.token_ids, temperature=5)
    assert result.logprobs == pytest.approx(expected, abs=TOLERANCE)


def test_bias_and_penalties(smol, oracle, tokenizer):
    assert answer(smol, logit_bias={"1000": 100}, max_new_tokens=3).token_ids == [1000] * 3
    prompt = tokenizer.encode("a b a b a b a b")
    plain = smol.generate(prompt, GREEDY)[0].token_ids
    expected = oracle.model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False, repetition_penalty=2.0)
    penalised = smol.generate(prompt, replace(GREEDY, repetition_penalty=2))[0].token_ids
    assert plain != penalised == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("penalty", "most"), [("frequency_penalty", 12), ("presence_penalty", 1)])
def test_penalties_count_the_output(smol, oracle, tokenizer, penalty, most):
    prompt, expected = tokenizer.encode("The cat sat. The"), []
    for _ in range(12):
        logits = oracle.model(torch.tensor([prompt + expected])).logits[0, -1]
        counts = torch.tensor(expected, dtype=torch.long).bincount(minlength=len(logits))
        expected.append(int((logits - 2 * counts.clamp(max=most)).argmax()))
    plain, penalised = smol.generate([prompt] * 2, [GREEDY, replace(GREEDY, **{penalty: 2})])
    assert plain.token_ids != penalised.token_ids == expected


def test_abort_ends_only_its_own_request(smol):
    doomed, other = (smol.stream(QUESTION, params(count), rid=rid) for count, rid in ((2000, "doomed"), (20, "other")))
    tokens = len(next(other).token_ids)
    next(doomed)
    with pdray.connect(smol.name) as elsewhere:
        elsewhere.abort("doomed")
    assert list(doomed)[-1].finish_reason.type == "abort"
    assert tokens + sum(len(piece.token_ids) for piece in other) == 20


def test_leaving_a_stream_or_cancelling_a_call_frees_the_request(smol):
    async def cancelled():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(smol.aio.generate(QUESTION, params(4000)), 0.5)

    steps = total(smol, "steps")
    next(smol.stream(QUESTION, params(4000)))
    asyncio.run(cancelled())
    wait_until(lambda: total(smol, "load") == total(smol, "pages_in_use") == 0)
    assert total(smol, "steps") - steps < 1000


def test_a_timeout_returns_the_tokens_so_far(smol):
    (result,) = smol.generate(QUESTION, params(4000), timeout=1)
    assert result.finish_reason.message == "its timeout of 1 s passed"


def test_a_bad_prompt_is_named_and_nothing_runs(smol):
    steps = total(smol, "steps")
    with pytest.raises(pdray.InvalidRequestError, match=r"prompt 1: .* KV pool holds 4,096"):
        smol.generate([QUESTION, [5] * 5000])
    with pytest.raises(pdray.InvalidRequestError, match="did you mean 'timeout'"):
        smol.generate(QUESTION, time_out=1)
    assert total(smol, "steps") == steps


def test_closing_a_handle_ends_its_requests_and_not_the_engine(smol):
    other = pdray.connect(smol.name)
    request = in_background(other.generate, QUESTION, params(4000))
    wait_until(lambda: total(smol, "load"))
    other.close()
    assert request.result()[0].finish_reason.message == "aborted, as its handle was closed"
    with pytest.raises(pdray.EngineUnavailableError):
        other.generate(QUESTION)
    assert answer(smol).text == ANSWER


def test_a_handle_that_is_dropped_ends_its_thread_once_its_stream_has(smol):
    handle = pdray.connect(smol.name)
    thread, stream = handle._handle.connect().session._thread, handle.stream(QUESTION, GREEDY)
    del handle
    assert "".join(piece.text for piece in stream) == ANSWER
    wait_until(lambda: not thread.is_alive())


def test_ray_tasks_reach_the_engine_while_it_leaves_them_every_cpu(smol):
    # Its own environment gets it a new worker. One that Ray used for another test may have imported torch there.
    @ray.remote(num_cpus=ray.cluster_resources()["CPU"], runtime_env={"env_vars": {"UNUSED_WORKER": "1"}})
    def task(name, passed):
        texts = [engine.generate(QUESTION, GREEDY)[0].text for engine in (pdray.connect(name), passed)]
        return texts, "torch" in sys.modules

    assert ray.get(task.remote(smol.name, smol), timeout=120) == ([ANSWER] * 2, False)
