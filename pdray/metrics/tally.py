"""Adds up readings in a form that can be sent between processes."""

from bisect import bisect_left

from pdray.metrics.catalogue import Metric
from pdray.protocol.cluster import Readings


class Tally:
    def __init__(self, readings: Readings | None = None) -> None:
        self.readings: Readings = {} if readings is None else readings

    def add(self, metric: Metric, amount: float = 1, *, node: str = "", label: str = "") -> None:
        self.readings.setdefault((metric.name, node, label), [0.0])[0] += amount

    def observe(self, metric: Metric, value: float, *, node: str = "", label: str = "", times: int = 1) -> None:
        if (cells := self.readings.get(series := (metric.name, node, label))) is None:
            cells = self.readings[series] = empty_cells(metric)
        cells[bisect_left(metric.buckets, value)] += times
        cells[-1] += value * times

    def merge(self, readings: Readings) -> None:
        for series, cells in readings.items():
            own = self.readings.get(series)
            self.readings[series] = [a + b for a, b in zip(own, cells, strict=True)] if own else list(cells)


def empty_cells(metric: Metric) -> list[float]:
    return [0.0] * (len(metric.buckets) + 2 if metric.kind == "histogram" else 1)
