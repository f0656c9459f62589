"""What a workload observes. Every time is in seconds on `time.perf_counter`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TimedReply:
    sent: float
    arrivals: list[float]  # of each token; those that came in one event share a time
    ended: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None  # None if the server does not say
    token_ids: list[int] = field(default_factory=list)  # empty if the server does not say


@dataclass(frozen=True)
class Run:
    """One repeat of a workload. It lasts from its start until the last of its `replies` ends."""

    began: float
    replies: list[TimedReply]
    waits: dict[str, list[float]] = field(default_factory=dict)  # other durations, by name
