"""What a scrape shows as nodes, clients and controllers come and go."""

import msgspec
from prometheus_client import generate_latest

from pdray.metrics import catalogue
from pdray.metrics.exposition import families
from pdray.metrics.store import MetricsSnapshot, MetricsStore
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import NodeId, Report, Status
from tests.metrics.prometheus import Scrape


def scrape(metrics_store):
    class Collector:
        def collect(self):
            return families(metrics_store.snapshot, now=0)

    return Scrape(generate_latest(Collector()).decode())


def report(name, incarnation, *, preemptions, running=0):
    tally = Tally()
    tally.add(catalogue.PREEMPTIONS, preemptions, node=name)
    tally.add(catalogue.QUEUE_DEPTH, running, node=name, label="running")
    return Report(NodeId(name, incarnation), "decode", Status(), readings=tally.readings)


def tokens(count, node):
    tally = Tally()
    tally.add(catalogue.GENERATED_TOKENS, count, node=node)
    return tally.readings


def store_of(*names):
    metrics_store = MetricsStore(MetricsSnapshot())
    metrics_store.set_nodes(names)
    return metrics_store


def successor(metrics_store):
    return MetricsStore(msgspec.msgpack.decode(msgspec.msgpack.encode(metrics_store.snapshot), type=MetricsSnapshot))


def test_a_lost_node_keeps_its_counts_but_not_its_load_and_its_successor_adds_to_them():
    metrics_store = store_of("decode-0")
    metrics_store.on_report(report("decode-0", 1, preemptions=5, running=3))
    assert scrape(metrics_store).total("queue_depth") == 3
    metrics_store.snapshot.lost = {"decode-0"}
    assert (scrape(metrics_store).total("preemptions_total"), scrape(metrics_store).total("queue_depth")) == (5, 0)

    metrics_store = successor(metrics_store)
    metrics_store.snapshot.lost = set()
    for preemptions in 1, 2:
        metrics_store.on_report(report("decode-0", 2, preemptions=preemptions, running=1))
    now = scrape(metrics_store)
    assert [now.total(name) for name in ("preemptions_total", "queue_depth", "node_restarts_total")] == [7, 1, 1]


def test_scaling_again_and_again_adds_no_series_and_lowers_no_counter():
    metrics_store = store_of("decode-0", "decode-1")
    first = previous = scrape(metrics_store)
    for number in range(2, 6):
        metrics_store.set_nodes(["decode-0"])
        assert not scrape(metrics_store).fallen_since(previous)
        assert not any(
            ("node", "decode-1") in labels for name, labels in scrape(metrics_store) if name == "pdray_kv_pages"
        )
        metrics_store.set_nodes(["decode-0", f"decode-{number}"])
        metrics_store.on_report(report(f"decode-{number}", number, preemptions=1))
        previous = scrape(metrics_store)
    assert previous.keys() == first.keys()
    assert (previous.total("preemptions_total", node="decode-1"), previous.total("node_restarts_total")) == (4, 0)

    metrics_store.on_batch("late", 1, tokens(3, "decode-2") | tokens(4, "decode-3") | tokens(5, "decode-5"))
    assert [scrape(metrics_store).total("generated_tokens_total", node=node) for node in ("none", "decode-1")] == [7, 5]


def test_nodes_at_launch_are_labelled_with_their_own_names():
    names = [f"decode-{number}" for number in range(12)]
    assert store_of(*sorted(names)).snapshot.places == dict(zip(names, names, strict=True))


def test_a_batch_that_comes_again_counts_once_even_with_the_next_controller():
    metrics_store = store_of("decode-0")
    metrics_store.on_batch("a", 1, tokens(1, "decode-0"))
    metrics_store = successor(metrics_store)
    for client, number, count in ("a", 1, 1), ("b", 1, 10), ("a", 2, 100), ("a", 1, 1), ("a", 2, 100):
        metrics_store.on_batch(client, number, tokens(count, "decode-0"))
    assert scrape(metrics_store).total("generated_tokens_total") == 111


def test_a_pause_is_timed_across_the_loss_of_a_controller():
    metrics_store = store_of("decode-0")
    for now, gate_is_open in (10, True), (11, False), (13, False):
        metrics_store.pass_time(now, gate_is_open=gate_is_open)
    metrics_store = successor(metrics_store)
    for now, gate_is_open in (20, False), (21, True), (30, True):
        metrics_store.pass_time(now, gate_is_open=gate_is_open)
    assert (scrape(metrics_store).total("paused_seconds_total"), scrape(metrics_store).total("pauses_total")) == (10, 1)


def test_a_value_on_a_bound_falls_in_that_bucket():
    metrics_store, tally = store_of("decode-0"), Tally()
    for versions in 1, 2, 2, 100:
        tally.observe(catalogue.VERSIONS, versions, node="decode-0")
    metrics_store.on_batch("a", 1, tally.readings)
    now = scrape(metrics_store)
    assert [now.total("request_weight_versions_bucket", le=le) for le in ("1.0", "2.0", "16.0", "+Inf")] == [1, 3, 3, 4]
    assert (now.total("request_weight_versions_count"), now.total("request_weight_versions_sum")) == (4, 105)
