"""Draws a report: a row for each workload, and a panel for each kind of figure."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pdray.bench.report import BenchReport
from pdray.bench.summary import Summary

_LATENCIES = {"first_token": "First token", "token_gap": "Token gap", "request": "Whole request"}
_MARKS = {"p50": ("o", "#1f5fa8"), "p90": ("s", "#e69f00"), "p99": ("D", "#b2182b")}


def draw(report: BenchReport, path: Path) -> None:
    summaries = list(report.workloads.values())
    figure = Figure(figsize=(13, 1.8 + 0.45 * len(summaries)), layout="constrained")
    figure.suptitle(report.title, parse_math=False)
    throughput, *latencies = figure.subplots(1, 1 + len(_LATENCIES), sharey=True, squeeze=False)[0]
    bars = throughput.barh(list(report.workloads), [each.tokens_per_second for each in summaries], 0.6, color="#7a8b99")
    throughput.bar_label(bars, fmt="{:,.1f}", padding=3)
    throughput.set(title="Throughput", xlabel="output tokens a second")
    throughput.margins(x=0.25)
    throughput.invert_yaxis()
    for axes, name in zip(latencies, _LATENCIES, strict=True):
        _draw_latency(axes, name, summaries)
    figure.legend(*latencies[0].get_legend_handles_labels(), loc="outside lower right", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def _draw_latency(axes: Axes, name: str, summaries: list[Summary]) -> None:
    rows = {row: each.latency_ms[name] for row, each in enumerate(summaries) if name in each.latency_ms}
    for row, ms in rows.items():
        axes.hlines(row, ms.p50, ms.p99, color="#bbbbbb", zorder=1)
    # The median is drawn last and smallest, so that all three show where they coincide.
    for size, (mark, (marker, colour)) in zip((25, 50, 70), _MARKS.items(), strict=True):
        values = [getattr(ms, mark) for ms in rows.values()]
        axes.scatter(values, list(rows), size, colour, marker=marker, label=mark, zorder=100 - size)
    axes.set(title=_LATENCIES[name], xlabel="milliseconds")
    axes.set_xlim(0, 1.08 * max((ms.p99 for ms in rows.values()), default=0) or 1)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(axis="x", color="#eeeeee")
    axes.set_axisbelow(True)
