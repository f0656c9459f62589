"""Lays out a snapshot of the metrics as prometheus-client's metric families."""

import math
from collections.abc import Iterator
from itertools import accumulate, product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

from pdray.metrics.catalogue import COUNTED_BY_CLIENTS, METRICS, NO_NODE, STALENESS, Kind, Metric
from pdray.metrics.store import MetricsSnapshot
from pdray.metrics.tally import empty_cells

_FAMILIES: dict[Kind, type[CounterMetricFamily | GaugeMetricFamily | HistogramMetricFamily]] = {
    "counter": CounterMetricFamily,
    "gauge": GaugeMetricFamily,
    "histogram": HistogramMetricFamily,
}


def families(snapshot: MetricsSnapshot, now: float) -> Iterator[Family]:
    """The catalogue decides which series there are, so each is there from launch, and no reading can add one."""
    readings = snapshot.total() | {(STALENESS.name, "", ""): [max(0.0, now - snapshot.as_of)]}
    for metric in METRICS.values():
        names = ["node", "role"] * bool(metric.roles) + ([metric.label] if metric.label else [])
        family = _FAMILIES[metric.kind](metric.name, metric.help, labels=names)
        for node, role, label in _series(metric, snapshot):
            labels = [value for value in (node, role, label) if value]
            *counts, value = readings.get((metric.name, node, label)) or empty_cells(metric)
            if isinstance(family, HistogramMetricFamily):
                bounds = map(floatToGoString, (*metric.buckets, math.inf))
                family.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), value)
            else:
                family.add_metric(labels, value)
        yield family


def _series(metric: Metric, snapshot: MetricsSnapshot) -> Iterator[tuple[str, str, str]]:
    """Each one's node, role and own label. Those that the metric lacks are empty."""
    if not metric.roles:
        yield from (("", "", label) for label in metric.values)
    for role in metric.roles:
        nodes = [place for place in snapshot.places if place.startswith(f"{role}-")]
        if metric.kind == "gauge":
            nodes = [place for place in nodes if place not in snapshot.vacant]
        if metric.name in COUNTED_BY_CLIENTS:
            nodes.append(NO_NODE)
        yield from product(nodes, [role], metric.values_for(role))
