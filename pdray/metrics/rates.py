"""The engine's recent throughput, for those who have no Prometheus to work it out."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from pdray.metrics import catalogue
from pdray.protocol.cluster import Readings

WINDOW_SECONDS = 10.0


class Totals(Struct, frozen=True, array_like=True):
    """What the whole cluster had done by a time. Nodes count tokens as they make them, and clients only later."""

    at: float
    output_tokens: float = 0
    prefill_tokens: float = 0
    samples: float = 0
    prompt_tokens: float = 0
    cached_tokens: float = 0

    @classmethod
    def of(cls, at: float, sources: Sequence[Readings]) -> "Totals":
        def series(metric: catalogue.Metric) -> Iterable[list[float]]:
            return (cells for readings in sources for key, cells in readings.items() if key[0] == metric.name)

        def value(metric: catalogue.Metric) -> float:
            return sum(cells[-1] for cells in series(metric))

        def observations(metric: catalogue.Metric) -> float:
            return sum(sum(cells[:-1]) for cells in series(metric))

        decoded = observations(catalogue.TOKEN_GAP)
        return cls(
            at,
            output_tokens=observations(catalogue.FIRST_TOKEN) + decoded,
            prefill_tokens=value(catalogue.BATCH_TOKENS) - decoded,
            samples=value(catalogue.REQUESTS),
            prompt_tokens=value(catalogue.PROMPT_TOKENS),
            cached_tokens=value(catalogue.CACHED_TOKENS),
        )


def rates(history: Sequence[Totals]) -> dict[str, float | None]:
    """From the first to the last. The hit rate is that of the samples that ended meanwhile, or None if none did."""
    first, last = (history[0], history[-1]) if history else (Totals(0), Totals(0))
    seconds, prompt_tokens = (last.at - first.at) or 1, last.prompt_tokens - first.prompt_tokens
    return {
        "output_tokens_per_second": (last.output_tokens - first.output_tokens) / seconds,
        # A step's tokens are counted as it starts, and so before those that it decodes.
        "prefill_tokens_per_second": max(0, last.prefill_tokens - first.prefill_tokens) / seconds,
        "samples_per_second": (last.samples - first.samples) / seconds,
        "cache_hit_rate": (last.cached_tokens - first.cached_tokens) / prompt_tokens if prompt_tokens else None,
    }
