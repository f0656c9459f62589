"""The figures of one `pdray bench`, as a record that prints as a table."""

from msgspec import Struct

from pdray.bench.summary import Summary


class BenchReport(Struct, frozen=True, kw_only=True):
    url: str
    model: str
    warm_ups: int
    repeats: int
    workloads: dict[str, Summary]

    @property
    def title(self) -> str:
        return f"{self.model!r} at {self.url}"

    def table(self) -> str:
        lines = [f"{self.title} (warm-ups {self.warm_ups}, repeats {self.repeats})"]
        for name, summary in self.workloads.items():
            sizes = ", ".join(f"{size.replace('_', ' ')} {count:,}" for size, count in summary.sizes.items())
            rates, share = summary.tokens_per_second_by_repeat, summary.cached_share
            lines += [
                "",
                f"{name}: {sizes}",
                f"  {summary.tokens_per_second:,.1f} output tokens/s ({min(rates):,.1f} to {max(rates):,.1f}), "
                f"{summary.requests_per_second:,.2f} requests/s",
                "  prompt tokens cached: " + ("the server does not say" if share is None else f"{share:.1%}"),
                f"  {'ms':<12}{'p50':>11}{'p90':>11}{'p99':>11}{'count':>9}",
            ]
            lines += [
                f"  {wait.replace('_', ' '):<12}{ms.p50:>11,.1f}{ms.p90:>11,.1f}{ms.p99:>11,.1f}{ms.count:>9,}"
                for wait, ms in summary.latency_ms.items()
            ]
        return "\n".join(lines)
