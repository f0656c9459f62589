"""Chooses the guesses at its samples' next tokens that a step verifies."""

from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from pdray.core.scheduling.sequence import Sequence
from pdray.core.scheduling.suffix_index import Occurrence, SuffixIndex
from pdray.policies.speculation import LONGEST_DRAFT, HitRates, StepCosts
from pdray.protocol.plan import DraftLimits, RowKind, StepPlan


class _Guess(NamedTuple):
    source: Occurrence
    after: int  # this many output tokens
    tokens: list[int]


class Drafter:
    """It learns from every guess, whether or not a step verifies it, as the sample's next tokens show who was right."""

    def __init__(self, limits: DraftLimits, *, free_rows: int, num_ranks: int, pool_tokens: int) -> None:
        self.index = SuffixIndex(num_ranks * pool_tokens)
        self._limits, self._costs = limits, StepCosts(num_ranks * free_rows)
        self._hit_rates = {is_greedy: HitRates() for is_greedy in (False, True)}
        self._guesses: dict[Sequence, _Guess] = {}
        self._steps_to_rest = 0

    def add(self, sequence: Sequence) -> None:
        self.index.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._check_last_guess(sequence)
        self.index.remove(sequence)

    def note_step(self, plans: list[StepPlan], seconds: float) -> None:
        kinds = [kind for plan in plans for kind in plan.kinds]
        if kinds and RowKind.PREFILL not in kinds:
            self._costs.note(rows=len(kinds), has_drafts=RowKind.DRAFT in kinds, seconds=seconds)

    def draft(self, decodes: list[Sequence]) -> dict[Sequence, list[int]]:
        """For a step of these decodes, on all ranks, and no prefill."""
        if self._steps_to_rest or not self._costs.knows(len(decodes)):
            self._steps_to_rest = max(0, self._steps_to_rest - 1)
            return {}
        rows = Counter(sequence.dp_rank for sequence in decodes)
        # A grammar's mask for a position is made only once the token before it is known.
        able = [each for each in decodes if each.matcher is None and rows[each.dp_rank] < self._limits.rows]
        self.index.catch_up(able)
        offers = [(chance, token, sequence) for sequence in able for chance, token in self._offer(sequence)]
        offers.sort(key=lambda offer: -offer[0])  # which keeps each sample's in order
        offers = self._within_limits(offers, rows)
        drafts: dict[Sequence, list[int]] = {}
        for _, token, sequence in offers[: self._costs.best_count(len(decodes), [offer[0] for offer in offers])]:
            drafts.setdefault(sequence, []).append(token)
        if not drafts:
            self._steps_to_rest = self._costs.rest(len(decodes))
        return drafts

    def _offer(self, sequence: Sequence) -> list[tuple[float, int]]:
        """Its next tokens, each with the chance that it will be kept."""
        if (source := self.index.find(sequence, self._check_last_guess(sequence))) is None:
            return []
        request, made, pending = sequence.request, len(sequence.output), sequence.num_pending
        assert request is not None
        # A sample's last token is never run, so no draft is a stop token or reaches its limit.
        count = min(pending + LONGEST_DRAFT, request.max_new_tokens - made - 1)
        guessed = self.index.continuation(sequence, source, max(1, count))
        self._guesses[sequence] = _Guess(source, made, guessed)
        tokens = list(takewhile(lambda token: token not in request.sampling.stop_token_ids, guessed[:count]))
        chances = self._rates_of(sequence).chances(source.length, len(tokens))
        return list(zip(chances, tokens, strict=False))[pending:]

    def _check_last_guess(self, sequence: Sequence) -> Occurrence | None:
        """Returns where its source has got to, if it has held so far."""
        if (guess := self._guesses.pop(sequence, None)) is None:
            return None
        (text, offset, length), made = guess.source, sequence.output[guess.after :]
        for matched, (guessed, token) in enumerate(zip(guess.tokens, made, strict=False), length):
            self._rates_of(sequence).note(matched, is_hit=guessed == token)
            if guessed != token:
                break
        has_held = text.tokens[offset : offset + len(made)].tolist() == made
        return Occurrence(text, offset + len(made), length + len(made)) if has_held else None

    def _within_limits(
        self, offers: list[tuple[float, int, Sequence]], rows: Counter[int]
    ) -> list[tuple[float, int, Sequence]]:
        taken = []
        drafting: dict[int, set[Sequence]] = {rank: set() for rank in rows}
        for offer in offers:
            sequence = offer[2]
            others = drafting[sequence.dp_rank]
            if rows[sequence.dp_rank] < self._limits.rows and (
                sequence in others or len(others) < self._limits.samples
            ):
                rows[sequence.dp_rank] += 1
                others.add(sequence)
                taken.append(offer)
        return taken

    def _rates_of(self, sequence: Sequence) -> HitRates:
        assert sequence.request is not None
        return self._hit_rates[sequence.request.sampling.temperature == 0]
