"""Steps replayed from graphs, against eager steps."""

import pytest
import torch
from msgspec.structs import replace

from pdray.model.backend import Backend, backend_for, torch_kernels
from pdray.model.graphs import forward_sizes, head_sizes
from pdray.protocol.biases import pack_biases
from pdray.protocol.plan import LogprobSpec, PageGrant, Sampling, ScoreRun, SlotSetup, StepPlan
from pdray.protocol.scores import own_logprob
from tests.model.driver import (
    DEVICES,
    assert_matches_transformers,
    generate,
    load_runner,
    model_spec,
    plans,
    random_prompts,
    runner_config,
    spoil,
)
from tests.model.replay import replaying_backend
from tests.models import HYBRID, save_random_model

GREEDY, PLAIN, CUT = Sampling(temperature=0), Sampling(seed=1, temperature=0.8), Sampling(seed=2, top_k=9, top_p=0.8)
ADJUSTED = [
    Sampling(seed=3, frequency_penalty=1.0),
    Sampling(seed=4, logit_bias=pack_biases([(5, 4.0)])),
    Sampling(seed=5, min_new_tokens=3, stop_token_ids=frozenset(range(400))),
    Sampling(seed=6, logprob_spec=LogprobSpec(top=2)),
]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def replayed():
    return []


@pytest.fixture
def backend(device, replayed, monkeypatch):
    if device == "cpu":
        return replaying_backend(monkeypatch, replayed)
    real = backend_for(device)

    def capture(run):
        replay = real.capture(run)
        return lambda: (replayed.append(replay), replay())

    return Backend(real.kernels, capture)


def run_ahead(runner, steps):
    """Launches every step before it collects any, so that no result may lie where a later step writes."""
    for plan in steps:
        runner.launch(plan)
    return [runner.collect() for _ in steps]


def assert_same(results, expected):
    for result, eager in zip(results, expected, strict=True):
        assert (result.token_ids, result.output_scores.keys()) == (eager.token_ids, eager.output_scores.keys())
        assert result.logprobs == pytest.approx(eager.logprobs, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_replayed_steps_equal_eager_ones_under_any_mix_of_settings(tmp_path, device, backend, replayed, family):
    folder, sizes = save_random_model(tmp_path, family), {"max_sequences": 7, "max_step_tokens": 64}
    runner = load_runner(folder, backend, device=device, **sizes)
    eager = load_runner(folder, Backend(backend.kernels, None), device=device, **sizes)
    prompts = random_prompts(1, 5, 12, 15, 18, 30)
    for samplings in [GREEDY], [PLAIN], [CUT, PLAIN], [GREEDY, PLAIN], [CUT, GREEDY], [*ADJUSTED, PLAIN, GREEDY]:
        steps = list(plans(prompts, 5, 6, runner.geometry, ADJUSTED[0]))
        for plan in steps:
            plan.setups = [replace(setup, sampling=samplings[setup.slot % len(samplings)]) for setup in plan.setups]
        replayed.clear()
        assert_same(run_ahead(runner, steps), run_ahead(eager, steps))
        if ADJUSTED[0] not in samplings:
            assert len(replayed) == 2 * len(steps)


@pytest.mark.parametrize("family", ["llama", HYBRID])
def test_graphs_that_are_captured_between_steps_after_a_wake_disturb_none(tmp_path, device, backend, replayed, family):
    folder = save_random_model(tmp_path, family)
    runner = load_runner(folder, backend, device=device, max_sequences=7, max_step_tokens=24)
    runner.release_pool()
    runner.allocate_pool()
    spoil(runner)
    replayed.clear()
    assert_matches_transformers(generate(runner, random_prompts(1, 5, 12, 18, 30), new_tokens=8, chunk=6), folder)
    assert len(set(replayed)) > 4


def test_steps_within_and_beyond_the_graphs_match_transformers(tmp_path, device, backend, replayed):
    folder = save_random_model(tmp_path)
    runner = load_runner(folder, backend, device=device, max_sequences=7, max_step_tokens=24)
    replayed.clear()
    outputs = generate(runner, random_prompts(1, 5, 12, 18, 23, 30, 33), new_tokens=12, chunk=6)
    assert_matches_transformers(outputs, folder)
    assert len(set(replayed)) == len([1, 2, 4, 7, 24]) + len(head_sizes(7))


def test_replayed_step_takes_more_pages_than_it_has_tokens_and_scores_a_prompt(tmp_path, device, backend):
    folder, (prompt,) = save_random_model(tmp_path), random_prompts(40)
    scored = [ScoreRun(0, prompt[1:], LogprobSpec())]
    steps = [
        StepPlan(grants=[PageGrant(0, 0, [9, 4, 2])], slots=[0], starts=[0], counts=[39], token_ids=prompt[:39]),
        StepPlan(grants=[PageGrant(3, 0, [9, 4, 2])], slots=[3], starts=[39], counts=[1], token_ids=prompt[39:]),
    ]
    steps[0].score_runs, steps[1].setups, steps[1].sampled_rows = scored, [SlotSetup(3, PLAIN, 0, 40, [])], [0]
    results, expected = (
        run_ahead(load_runner(folder, each, device=device, max_step_tokens=64), steps)
        for each in (backend, Backend(backend.kernels, None))
    )
    assert_same(results, expected)
    logprobs = [[own_logprob(score) for score in each[0].prompt_scores[0]] for each in (results, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)


def test_tape_repeats_what_python_chose_at_the_capture(monkeypatch):
    factors, inputs, outputs = [2], torch.ones(1), torch.zeros(1)
    replay = replaying_backend(monkeypatch, []).capture(lambda: outputs.copy_(inputs * factors[0]))
    factors[0], inputs[0] = 100, 3
    replay()
    assert outputs.item() == 6


def test_prefill_node_captures_nothing(tmp_path):
    captured = []
    load_runner(save_random_model(tmp_path), Backend(torch_kernels(), captured.append), decodes=False)
    assert captured == []


@pytest.mark.parametrize(
    ("max_rows", "max_tokens", "last"),
    [(1, 1, [1]), (3, 100, [3, 64, 100]), (256, 256, [224, 240, 256]), (256, 8448, [640, 704, 768])],
)
def test_graphs_reach_the_largest_batch_with_a_short_prefill(max_rows, max_tokens, last):
    assert forward_sizes(runner_config(model_spec(), max_sequences=max_rows, max_step_tokens=max_tokens))[-3:] == last
    assert head_sizes(max_rows)[-1] == max_rows


def test_grammars_masks_come_after_the_next_steps_layers_and_spare_other_rows(tmp_path, device, backend, replayed):
    folder, sizes = save_random_model(tmp_path), {"max_sequences": 7, "max_step_tokens": 64}
    runner = load_runner(folder, backend, device=device, **sizes)
    eager = load_runner(folder, Backend(backend.kernels, None), device=device, **sizes)

    def run(runner, steps):
        """As the node does it: the odd slots may draw only tokens whose ids end in the same three bits as theirs."""
        results = []
        for index, plan in enumerate(steps):
            runner.launch(plan)
            results += [runner.collect()] if index else []
            if plan.matchers:
                runner.sample({entry: bytes([1 << slot]) * 64 for entry, slot in plan.matchers.items()})
        return [*results, runner.collect()]

    for samplings in [GREEDY], [CUT, PLAIN], [PLAIN, CUT, GREEDY]:
        steps = list(plans(random_prompts(1, 5, 12, 15), 4, 6, runner.geometry, PLAIN))
        for plan in steps:
            plan.setups = [replace(setup, sampling=samplings[setup.slot % len(samplings)]) for setup in plan.setups]
        free = run(eager, steps)
        for plan in steps:
            slots = [plan.slots[row] for row in plan.sampled_rows]
            plan.matchers = {entry: slot for entry, slot in enumerate(slots) if slot % 2}
        replayed.clear()
        results = run(runner, steps)

        assert len(replayed) == 2 * len(steps)
        assert_same(results, run(eager, steps))
        for plan, result, unmasked in zip(steps, results, free, strict=True):
            for entry, token in enumerate(result.token_ids):
                assert (
                    token % 8 == plan.matchers[entry] if entry in plan.matchers else token == unmasked.token_ids[entry]
                )
