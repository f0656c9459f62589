"""Grammars that allow every token, but that start late, turn slow and check what they are asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from pdray.protocol.events import DropMatcher, MatcherReady, StartMatcher
from pdray.protocol.plan import StepPlan, StepResult
from pdray.sim.clock import Process


@dataclass
class _Matcher:
    num_tokens: int
    random: Random
    num_masks: int | None = 0  # as last announced
    has_been_quick: bool = False


class CountingMatchers:
    def __init__(self, process: Process, post: Callable[[MatcherReady], None]) -> None:
        self._process, self._post = process, post
        self._live: dict[int, _Matcher] = {}

    def __len__(self) -> int:
        return len(self._live)

    def perform(self, effect: StartMatcher | DropMatcher) -> None:
        if isinstance(effect, DropMatcher):
            del self._live[effect.number]
            return
        random = Random(effect.sampling.seed + effect.number)
        self._live[effect.number] = _Matcher(len(effect.output), random)
        self._process.after(random.choice([0.0001, 0.02, 0.3]), partial(self._announce, effect.number))

    def check(self, plan: StepPlan) -> None:
        """A step that is launched must not wait for a matcher that has said that it is not ready."""
        for number in plan.matchers.values():
            matcher = self._live[number]
            is_ready = matcher.has_been_quick or matcher.num_masks == matcher.num_tokens + 1
            assert is_ready, f"a step waits for a slow grammar: {matcher}"

    def accept(self, plan: StepPlan, result: StepResult, num_prompt_tokens: Callable[[int], int]) -> None:
        for entry, number in plan.matchers.items():
            if matcher := self._live.get(number):
                row = plan.sampled_rows[entry]
                position = plan.starts[row] + plan.counts[row] - num_prompt_tokens(plan.slots[row])
                assert position == matcher.num_tokens, f"token {result.token_ids[entry]} had another's mask"
                matcher.num_tokens += 1
                if matcher.num_masks is not None or matcher.random.random() < 0.1:
                    self._process.after(matcher.random.choice([0.0001, 0.02]), partial(self._announce, number))

    def _announce(self, number: int) -> None:
        if matcher := self._live.get(number):
            matcher.num_masks = None if matcher.random.random() < 0.4 else matcher.num_tokens + 1
            matcher.has_been_quick |= matcher.num_masks is None
            self._post(MatcherReady(number, matcher.num_masks))
