"""Lays out the cluster's books as prometheus-client's metric families."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.metrics_core import Metric as Family
from prometheus_client.utils import floatToGoString

from pdray.metrics.catalogue import COUNTED_BY_CLIENTS, METRICS, NO_NODE, STALENESS, Metric
from pdray.metrics.store import MetricsSnapshot
from pdray.metrics.tally import empty_cells


def families(snapshot: MetricsSnapshot, now: float) -> Iterator[Family]:
    """The catalogue decides which series there are, so each is there from launch, and no reading can add one."""
    readings = snapshot.total() | {(STALENESS.name, "", ""): [max(0.0, now - snapshot.as_of)]}
    for metric in METRICS.values():
        family = Family(metric.name.removesuffix("_total"), metric.help, metric.kind)
        for labels in _label_sets(metric, snapshot):
            series = metric.name, labels.get("node", ""), labels.get(metric.label or "", "")
            *counts, value = readings.get(series) or empty_cells(metric)
            if metric.kind != "histogram":
                family.add_sample(metric.name, labels, value)
                continue
            for bound, count in zip((*metric.buckets, float("inf")), accumulate(counts), strict=True):
                family.add_sample(f"{metric.name}_bucket", labels | {"le": floatToGoString(bound)}, count)  # type: ignore[no-untyped-call]
            family.add_sample(f"{metric.name}_count", labels, sum(counts))
            family.add_sample(f"{metric.name}_sum", labels, value)
        yield family


def _label_sets(metric: Metric, snapshot: MetricsSnapshot) -> Iterator[dict[str, str]]:
    for role in metric.roles or (None,):
        nodes = [place for place in snapshot.places if place.startswith(f"{role}-")]
        if metric.kind == "gauge":
            nodes = [place for place in nodes if place not in snapshot.vacant]
        if metric.name in COUNTED_BY_CLIENTS:
            nodes.append(NO_NODE)
        for owner in [{"node": node, "role": role} for node in nodes] if role else [{}]:
            for value in metric.values_for(role):
                yield owner | {metric.label: value} if metric.label else owner
