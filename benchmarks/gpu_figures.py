"""One measurement of a GPU, beside its floor and its target."""

from typing import NamedTuple


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    floor: float | None = None  # the best that memory bandwidth and the matrix rate allow, in the same unit
    share: float | None = None  # of the floor's speed
    target: str = ""
    verdict: str = ""


class Target(NamedTuple):
    """Shares of the floor's speed."""

    goal: float
    least: float = 0.0


def timed(what: str, seconds: float, floor_seconds: float, target: Target | None = None) -> Figure:
    return _judged(Figure(what, 1000 * seconds, "ms", 1000 * floor_seconds, floor_seconds / seconds), target)


def rated(what: str, num_tokens: int, seconds: float, floor_seconds: float, target: Target | None = None) -> Figure:
    figure = Figure(what, num_tokens / seconds, "tokens/s", num_tokens / floor_seconds, floor_seconds / seconds)
    return _judged(figure, target)


def with_goal(figure: Figure, goal: str, is_met: bool) -> Figure:
    return figure._replace(target=f"goal: {goal}", verdict="goal met" if is_met else "short of the goal")


def _judged(figure: Figure, target: Target | None) -> Figure:
    if target is None or figure.share is None:
        return figure
    figure = with_goal(figure, f"{target.goal:.0%}", figure.share >= target.goal)
    if target.least:
        figure = figure._replace(target=f"at least {target.least:.0%}; {figure.target}")
    return figure._replace(verdict="below the least") if figure.share < target.least else figure
