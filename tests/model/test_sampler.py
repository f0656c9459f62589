"""The sampler against a reference in float64 that handles one row at a time."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from pdray.model.sampling.sampler import Sampler
from pdray.protocol.biases import pack_biases, unpack_biases
from pdray.protocol.masks import SamplingMask
from pdray.protocol.plan import LogprobSpec, Sampling, SlotSetup
from pdray.protocol.scores import TokenScores, row_bytes
from tests.model.driver import DEVICES

VOCAB = 300  # two whole blocks of the draw and a part of one
LOGITS = 2.5 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
RANKED = LOGITS.argsort(descending=True).tolist()
PROMPT, OUTPUT = [RANKED[0], RANKED[3], RANKED[-1]], [RANKED[1], RANKED[1], RANKED[2]]

SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 3.0},
    {"top_k": 1},
    {"top_k": 7},
    {"top_p": 0.7},
    {"top_k": 6, "top_p": 0.7, "temperature": 2.0},
    {"min_p": 0.1, "temperature": 1.5},
    {"min_p": 0.2, "top_p": 0.9},
    {"repetition_penalty": 1.6},
    {"frequency_penalty": 0.8},
    {"presence_penalty": -0.8},
    {"logit_bias": pack_biases([(RANKED[0], -1e9), (VOCAB - 1, 6.0)])},
    {"min_new_tokens": 4, "stop_token_ids": frozenset(RANKED[:2])},
    {"min_new_tokens": 3, "stop_token_ids": frozenset(RANKED[:2])},
    {
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "logit_bias": pack_biases([(RANKED[1], 2.0)]),
        "temperature": 0.7,
    },
]
EXTREMES = [
    {"repetition_penalty": 1e-30, "temperature": 1e-6},
    {"repetition_penalty": 1e300},
    {"temperature": 1e-6},
    {"temperature": 1e30, "top_k": 3},
    {"temperature": 1e300, "min_new_tokens": 9, "stop_token_ids": frozenset(range(VOCAB - 1))},
    {"top_p": 1e-30},
    {"top_p": 1e-300},
    {"min_p": 1.0},
    {"logit_bias": pack_biases([(5, 1e9)]), "temperature": 1e-6},
    {"logit_bias": pack_biases([(PROMPT[1], 1e9)]), "repetition_penalty": 1e-30},
]


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


def adjusted(sampling: Sampling, output: list[int]) -> np.ndarray:
    scores = LOGITS.double().numpy()
    for token, bias in unpack_biases(sampling.logit_bias).tolist():
        scores[token] += bias
    for token in {*PROMPT, *output}:
        scores[token] *= sampling.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in Counter(output).items():
        scores[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    if len(output) < sampling.min_new_tokens:
        scores[list(sampling.stop_token_ids)] = -math.inf
    return scores


def reference(sampling: Sampling, output: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each token's chance of being drawn, and the logprob to report if it is."""
    scores = adjusted(sampling, output)
    if sampling.temperature == 0:
        return np.eye(VOCAB)[scores.argmax()], LOGITS.double().log_softmax(0).numpy()
    logprobs = torch.from_numpy(scores / sampling.temperature).log_softmax(0).numpy()
    probs = np.exp(logprobs)
    top = np.argsort(-scores)[: sampling.top_k or VOCAB]
    chances = np.zeros(VOCAB)
    for token in top:
        if chances.sum() < sampling.top_p * probs[top].sum() and probs[token] >= sampling.min_p * probs.max():
            chances[token] = probs[token]
    return chances / chances.sum(), logprobs


def sample(device, samplings, logits=None, sample_indices=None, positions=None):
    """One token for each of `samplings`, after PROMPT and OUTPUT."""
    rows = len(samplings)
    sampler, slots = Sampler(rows, VOCAB, device), np.arange(rows)[::-1].copy()
    for slot, sampling, index in zip(slots.tolist(), samplings, sample_indices or [0] * rows, strict=True):
        sampler.set_up(SlotSetup(slot, sampling, index, len(PROMPT), PROMPT + OUTPUT))
    logits = LOGITS.expand(rows, -1) if logits is None else logits
    positions = np.array(positions or [len(PROMPT + OUTPUT)] * rows)
    (tokens, logprobs, _), _ = sampler.sample(logits.to(device), slots, positions)
    return tokens.cpu().numpy(), logprobs.cpu().numpy()


def assert_distributed_as(tokens: np.ndarray, chances: np.ndarray) -> None:
    counts, expected = np.bincount(tokens, minlength=VOCAB), chances * len(tokens)
    assert not counts[chances == 0].any()
    common = expected >= 10
    counts, expected = (np.append(each[common], each[~common].sum()) for each in (counts, expected))
    chi_squared = ((counts - expected) ** 2 / np.maximum(expected, 1)).sum()
    assert chi_squared < len(counts) + 5 * math.sqrt(2 * len(counts))


@pytest.mark.parametrize("settings", SETTINGS + EXTREMES, ids=lambda settings: "+".join(settings))
def test_tokens_and_logprobs_follow_the_reference(device, settings):
    tokens, logprobs = sample(device, [Sampling(seed=seed, **settings) for seed in range(2000)])
    chances, expected = reference(Sampling(**settings), OUTPUT)
    assert_distributed_as(tokens, chances)
    np.testing.assert_allclose(logprobs, expected[tokens], atol=1e-4)


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "+".join(settings))
def test_greedy_rows_take_the_adjusted_maximum_and_report_raw_logprobs(device, settings):
    sampling = Sampling(**(settings | {"temperature": 0}))
    (token,), (logprob,) = sample(device, [sampling])
    chances, expected = reference(sampling, OUTPUT)
    assert (token, logprob) == (chances.argmax(), pytest.approx(expected[token], abs=1e-5))


def test_bias_penalty_ban_temperature_and_cuts_come_in_the_order_of_transformers(device):
    biases, stop = {PROMPT[1]: 10.0, PROMPT[2]: 14.0, OUTPUT[0]: -6.0}, RANKED[4]
    history = torch.tensor([PROMPT + OUTPUT])
    adjustments = [
        hf.SequenceBiasLogitsProcessor({(token,): bias for token, bias in biases.items()}),
        hf.RepetitionPenaltyLogitsProcessor(1.5),
        hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 9, stop),
        hf.TemperatureLogitsWarper(3.0),
    ]
    scores = hf.LogitsProcessorList(adjustments)(history, LOGITS[None])
    cuts = hf.LogitsProcessorList([hf.TopKLogitsWarper(20), hf.TopPLogitsWarper(0.8), hf.MinPLogitsWarper(0.15)])
    settings = {
        "logit_bias": pack_biases(biases.items()),
        "repetition_penalty": 1.5,
        "min_new_tokens": 9,
        "stop_token_ids": frozenset([stop]),
    }
    samplings = [Sampling(seed, 3.0, top_p=0.8, top_k=20, min_p=0.15, **settings) for seed in range(2000)]
    tokens, logprobs = sample(device, samplings)
    assert_distributed_as(tokens, cuts(history, scores).softmax(1)[0].numpy())
    np.testing.assert_allclose(logprobs, scores.log_softmax(1)[0].numpy()[tokens], atol=1e-4)


def test_masks_and_truncated_logprobs_follow_the_reference_in_a_mixed_batch(device):
    specs = [None, LogprobSpec(2), LogprobSpec(2, truncated=True), LogprobSpec(with_mask=True)]
    specs.append(LogprobSpec(3, (RANKED[-1],), truncated=True, with_mask=True))
    samplings = [Sampling(logprob_spec=spec, **each) for each in [*SETTINGS, {"temperature": 0}] for spec in specs]
    sampler, slots = Sampler(len(samplings), VOCAB, device), np.arange(len(samplings))
    for slot, sampling in enumerate(samplings):
        sampler.set_up(SlotSetup(slot, sampling, 0, len(PROMPT), PROMPT + OUTPUT))

    picked, scores = sampler.sample(LOGITS.expand(len(slots), -1).to(device), slots, slots * 0 + len(PROMPT + OUTPUT))

    tokens = picked.tokens.cpu().view(-1, len(specs))
    assert (tokens == tokens[:, :1]).all()  # asking changes no draw
    for (row, spec), packed in zip(sampler.logprob_specs(slots).items(), scores.read(), strict=True):
        chances, logprobs = reference(samplings[row], OUTPUT)
        over_mask = torch.from_numpy(chances).log().clamp(min=-1e30).numpy()
        (score,) = TokenScores([packed[: row_bytes(spec)]], spec)
        values, ids = map(list, zip((score.logprob, score.token_id), *score.top, *score.chosen, strict=True))
        assert values == pytest.approx((over_mask if spec.truncated else logprobs)[ids], rel=1e-6, abs=1e-4)
        if spec.with_mask and not samplings[row].logit_bias:  # whose -1e9 leaves a token kept, with no chance
            mask = SamplingMask([packed[row_bytes(spec) :]])
            assert mask == [np.flatnonzero(chances).tolist()]
            assert mask.logprobs() == pytest.approx([over_mask[score.token_id]], abs=1e-4)


def test_seeds_give_the_tokens_that_they_always_have(device):
    samplings = [Sampling(seed, temperature=2.0, top_p=0.9) for seed in (0, 1, 7, 2**63, 2**64 - 1)]
    assert sample(device, samplings, sample_indices=[0, 1, 2, 3, 4])[0].tolist() == [59, 59, 160, 89, 59]


@pytest.mark.parametrize("varied", ["sample_indices", "positions"])
def test_each_sample_index_and_position_has_noise_of_its_own(device, varied):
    sampling = Sampling(seed=2**64 - 1, temperature=2.0)
    tokens, _ = sample(device, [sampling] * 20_000, **{varied: list(range(20_000))})
    chances, _ = reference(sampling, OUTPUT)
    assert_distributed_as(tokens, chances)
    assert (tokens[1:] == tokens[:-1]).mean() == pytest.approx((chances**2).sum(), abs=0.004)


def test_row_samples_the_same_alone_as_among_others(device):
    samplings = [Sampling(seed=seed, **each) for seed, each in enumerate([*SETTINGS, {"temperature": 0}])]
    tokens, logprobs = sample(device, samplings)
    alone = np.array([sample(device, [sampling]) for sampling in samplings]).squeeze()
    np.testing.assert_allclose(np.stack([tokens, logprobs], 1), alone, atol=1e-5)


def test_slot_counts_its_own_tokens_and_forgets_its_last_owner(device):
    sampler = Sampler(2, VOCAB, device)
    stops = frozenset(RANKED[:3])
    for sampling in [
        Sampling(frequency_penalty=1.0, logit_bias=pack_biases([(7, 9.0)]), min_new_tokens=5, stop_token_ids=stops),
        Sampling(repetition_penalty=1.5, presence_penalty=0.5, logit_bias=pack_biases([(8, 1.0)])),
        Sampling(),
    ]:
        sampler.set_up(SlotSetup(1, sampling, 0, len(PROMPT), PROMPT))
        output = []
        for position in range(len(PROMPT), 25):
            (token, logprob, _), _ = sampler.sample(LOGITS[None].to(device), np.array([1]), np.array([position]))
            assert logprob.item() == pytest.approx(reference(sampling, output)[1][token.item()], abs=1e-4)
            output.append(token.item())


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("where", [VOCAB - 1, slice(None)], ids=["one", "all"])
def test_logits_that_are_not_finite_spoil_only_their_own_row(device, poison, where):
    samplings = [Sampling(**settings) for settings in [*SETTINGS, {"temperature": 0}] for _ in range(2)]
    logits = LOGITS.repeat(len(samplings), 1)
    logits[::2, where] = poison
    tokens, logprobs = sample(device, samplings, logits)
    assert ((tokens >= 0) & (tokens < VOCAB)).all()
    assert np.isnan(logprobs[::2]).all()
    np.testing.assert_allclose((tokens[1::2], logprobs[1::2]), sample(device, samplings[1::2]), atol=1e-5)
