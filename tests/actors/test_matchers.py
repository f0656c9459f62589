"""A decode node's matchers, with real grammars and threads but no engine."""

import threading
import time
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from pdray.actors.node import matchers as module
from pdray.policies.mask_pace import STEP_SECONDS, MaskPace, share_step
from pdray.protocol.events import MatcherFailed, StartMatcher
from pdray.protocol.grammar import Grammar
from pdray.protocol.plan import Sampling
from tests.trained_tokenizers import train_tokenizer

TOKENIZER = train_tokenizer("byte_level")
A, B = TOKENIZER.token_to_id("a"), TOKENIZER.token_to_id("b")


class Node:
    """It plans steps as the scheduler would, from what the matchers announce."""

    def __init__(self, *larks):
        self.events, self.num_masks, self.failures = SimpleQueue(), {}, {}
        spec = SimpleNamespace(vocab_size=512, eos_token_ids=(2,))
        self.matchers = module.Matchers(SimpleNamespace(json=TOKENIZER.to_str()), spec, self.events.put)
        self.lengths = dict.fromkeys(range(len(larks)), 0)
        for number, lark in enumerate(larks):
            sampling = Sampling(stop_token_ids=frozenset([2]), grammar=Grammar("ebnf", lark))
            self.matchers.start(StartMatcher(number, sampling, ()))

    def settle(self):
        """Waits until each sample has failed or may be sampled."""
        while not self.events.empty() or not all(map(self._is_ready, self.lengths)):
            if isinstance(event := self.events.get(timeout=30), MatcherFailed):
                self.failures[event.number] = event.problem
                del self.lengths[event.number]
            else:
                self.num_masks[event.number] = event.num_masks

    def step(self, token_of):
        self.settle()
        plan = SimpleNamespace(matchers=dict(enumerate(self.lengths)))
        masks = self.matchers.masks(plan, 1)
        self.matchers.accept(plan, SimpleNamespace(token_ids=[token_of(number) for number in self.lengths]))
        self.lengths = {number: length + 1 for number, length in self.lengths.items()}
        return {plan.matchers[entry] for entry in masks}

    def _is_ready(self, number):
        num_masks = self.num_masks.get(number, 0)
        return num_masks is None or num_masks > self.lengths[number]


def spin(seconds):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass


@pytest.mark.parametrize("seconds_before", [0, 0.02], ids=["in a step", "beside the steps"])
@pytest.mark.parametrize("is_busy", [True, False], ids=["spinning", "blocked"])
def test_a_mask_that_never_returns_ends_only_its_grammars_samples(monkeypatch, seconds_before, is_busy):
    over, stuck, accept = threading.Event(), [], module.Matcher.accept

    def hang_after_b(matcher, tokens):
        spin(seconds_before * bool(tokens or not matcher.num_tokens))
        if B in tokens:
            stuck.append(threading.current_thread())
            while not over.wait(0 if is_busy else None):
                pass
        accept(matcher, tokens)

    monkeypatch.setattr(module.Matcher, "accept", hang_after_b)
    monkeypatch.setattr(module, "LONGEST_SECONDS", 0.08)
    node = Node(*["start: /[ab]+/"] * 6, "start: /a+/")
    try:
        node.step(lambda number: A)
        node.step(lambda number: A if number == 6 else B)
        assert [node.step(lambda number: A) for _ in range(3)] == [{6}] * 3
        assert set(node.failures) == set(range(6))
        assert all(problem.startswith("one token's mask took over") for problem in node.failures.values())
        assert len(stuck) == 1  # a second would wait for the first's mutex, with the GIL
    finally:
        over.set()
    for thread in stuck:
        thread.join(30)
    assert not any(compiled.is_stuck for compiled in node.matchers._compiled.values())
    assert node.step(lambda number: A) == {6}


def test_masks_that_are_quick_alone_but_not_together_leave_the_step(monkeypatch):
    in_step, allowed = [], module.Matcher.allowed

    def costly(matcher):
        in_step.append(threading.current_thread().name == "grammar-masks")
        spin(STEP_SECONDS / 4)
        return allowed(matcher)

    monkeypatch.setattr(module.Matcher, "allowed", costly)
    node = Node(*["start: /a+/"] * 20)
    for _ in range(4):
        assert node.step(lambda number: A) == set(range(20))
    node.settle()
    assert sum(num_masks is None for num_masks in node.num_masks.values()) <= 4
    assert sum(in_step) <= 3 * 4 < len(in_step) - 20


def test_a_steps_budget_goes_to_the_cheapest_masks_and_comes_back():
    paces = [MaskPace() for _ in range(4)]
    for pace, share in zip(paces, [0.55, 0.01, 0.5, 0.4], strict=True):
        pace.note(share * STEP_SECONDS)
    share_step(paces, threads=1)
    assert [pace.is_slow for pace in paces] == [True, False, False, False]
    share_step(paces, threads=2)
    assert not any(pace.is_slow for pace in paces)
