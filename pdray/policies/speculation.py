"""How many drafts a step should verify, from how often drafts hold and what steps have cost."""

from dataclasses import dataclass

import numpy as np

FREE_ROWS = {"cpu": 8, "cuda": 128}  # a first guess at how many more rows double the time of a small step
LONGEST_MATCH = 16  # a longer one says no more
LONGEST_DRAFT = 15
_LEAST_CHANCE = 0.1
_LEAST_GAIN = 1.03  # in tokens a second, over a plain step
_FIRST_WEIGHT, _FULL_WEIGHT = 3, 64  # of a hit rate, in guesses
_STALE_AFTER = 200  # steps, as contexts grow and the machine's load changes
_LEAST_TIMINGS = 2  # of plain steps: if the only one was held up, drafts would seem to pay until it went stale
_LOOK_UP_SECONDS = 1e-5  # for one sample
_IDLE_LOOK_UP_SHARE = 0.01  # of the steps' time


class HitRates:
    """How often the token that followed a match of each length has followed it again."""

    def __init__(self) -> None:
        self._rates = [length / (length + 4) for length in range(LONGEST_MATCH + 1)]
        self._weights = [_FIRST_WEIGHT] * (LONGEST_MATCH + 1)

    def note(self, length: int, *, is_hit: bool) -> None:
        length = min(length, LONGEST_MATCH)
        weight = self._weights[length] = min(self._weights[length] + 1, _FULL_WEIGHT)
        self._rates[length] += (is_hit - self._rates[length]) / weight

    def chances(self, length: int, count: int) -> list[float]:
        """That each of the next tokens holds, and all before it, for as long as that is likely enough."""
        chances, chance = [], 1.0
        for matched in range(length, length + count):
            if (chance := chance * self._rates[min(matched, LONGEST_MATCH)]) < _LEAST_CHANCE:
                break
            chances.append(chance)
        return chances


@dataclass
class _Pace:
    seconds_per_unit: float
    weight: int = 0
    rows: int = 0  # of the latest step
    noted_at: int = 0


class StepCosts:
    """The time of a step of decodes, by its number of rows, with drafts and without.

    A step has a unit of work for each row, and `free_rows` more. The time of a unit is measured for each class of size,
    and interpolated between them. Old measurements are forgotten, so a size that did not pay is tried again.
    """

    def __init__(self, free_rows: int) -> None:
        self._free_rows = free_rows
        self._plain: dict[int, _Pace] = {}
        self._drafting: dict[int, _Pace] = {}
        self._num_steps = 0

    def note(self, *, rows: int, has_drafts: bool, seconds: float) -> None:
        self._num_steps += 1
        paces, seen = self._drafting if has_drafts else self._plain, max(seconds, 1e-6) / (self._free_rows + rows)
        if not ((pace := paces.get(_size_class(rows))) and self._is_recent(pace)):
            pace = paces[_size_class(rows)] = _Pace(seen)
        pace.weight, pace.rows, pace.noted_at = min(pace.weight + 1, 4), rows, self._num_steps
        # Whatever else holds a step up can only lengthen it.
        if pace.weight <= _LEAST_TIMINGS:
            pace.seconds_per_unit = seen = min(seen, pace.seconds_per_unit)
        pace.seconds_per_unit += (min(seen, 1.5 * pace.seconds_per_unit) - pace.seconds_per_unit) / pace.weight

    def knows(self, samples: int) -> bool:
        """Whether plain steps of this size have been timed lately. Drafts are judged against those."""
        pace = self._plain.get(_size_class(samples))
        return pace is not None and pace.weight >= _LEAST_TIMINGS and self._is_recent(pace)

    def best_count(self, samples: int, chances: list[float]) -> int:
        """How many of these drafts, which are in descending order, give the most tokens a second."""
        known = [pace for pace in self._drafting.values() if pace.rows > samples and self._is_recent(pace)]
        points = [(samples, self._plain_pace(samples)), *sorted((pace.rows, pace.seconds_per_unit) for pace in known)]
        rows = samples + np.arange(1 + len(chances))
        seconds = np.interp(rows, *np.transpose(points)) * (self._free_rows + rows)
        seconds[0] /= _LEAST_GAIN
        return int(np.argmax(np.cumsum([samples, *chances]) / seconds))

    def rest(self, samples: int) -> int:
        """The steps to let pass after a search for drafts that gave none."""
        seconds = self._plain_pace(samples) * (self._free_rows + samples)
        return int(samples * _LOOK_UP_SECONDS / (_IDLE_LOOK_UP_SHARE * seconds))

    def _plain_pace(self, samples: int) -> float:
        return self._plain[_size_class(samples)].seconds_per_unit

    def _is_recent(self, pace: _Pace) -> bool:
        return self._num_steps - pace.noted_at < _STALE_AFTER


def _size_class(rows: int) -> int:
    """Two for each doubling."""
    return (rows * rows - 1).bit_length()
