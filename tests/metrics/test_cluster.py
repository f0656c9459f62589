"""The metrics of a real engine, as a real Prometheus and plain scrapes see them."""

import contextlib
import itertools
import math
import os
import re
import signal
import subprocess
import sys
import time
from string import Template
from urllib.parse import urlsplit

import httpx
import pytest

import pdray
from pdray.metrics.catalogue import METRICS
from pdray.metrics.store import SNAPSHOT_KEY, MetricsSnapshot
from pdray.runtime import directory
from tests.engines import fresh_prompt, params, queued, total, wait_until
from tests.faults import inside, kill_actor, one_failed_write, signal_node, slow_steps, wait_for_successor
from tests.http import get, post
from tests.metrics.prometheus import Scrape, dashboards, prometheus_scraping, queries_of

SETTINGS = {"decode": 2, "port": 0, "kv_tokens": 4096, "max_queued_requests": 16, "max_running_requests": 8}
NEVER_CLOSES = (
    "import pdray, sys; engine = pdray.connect(sys.argv[1]); "
    "engine.generate([5] * 7, {'max_new_tokens': 3, 'ignore_eos': True})"
)


def scrape(engine):
    return Scrape(get(engine, "/metrics").text)


def settled_scrape(engine):
    """Taken once every client's counts have arrived."""
    time.sleep(3)
    return scrape(engine)


@pytest.mark.programs("promtool")
def test_every_series_is_there_from_launch_and_promtool_accepts_them(cluster):
    text = get(cluster, "/metrics").text
    check = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert check.returncode == 0, check.stdout + check.stderr
    assert set(re.findall(r"# TYPE (\S+)", text)) == set(METRICS)
    assert {re.sub("_(bucket|count|sum)$", "", name) for name, _ in Scrape(text)} == set(METRICS)


@pytest.mark.programs("prometheus")
def test_prometheus_counts_what_clients_saw_through_an_update_and_a_killed_node(cluster, checkpoints, tmp_path, caplog):
    engine, before = cluster, scrape(cluster)
    with prometheus_scraping(engine.url, tmp_path) as prometheus:
        elsewhere = subprocess.Popen([sys.executable, "-c", NEVER_CLOSES, engine.name])
        wait_until(lambda: sum(prometheus.values("count_over_time(pdray_healthy[1m])")) > 1)
        began = time.time()

        with one_failed_write(engine, "prefill-0"):
            results = engine.generate(fresh_prompt(90), params(5, n=3))
        sampling = {"max_new_tokens": 6, "ignore_eos": True}
        over_http = post(engine, "/generate", input_ids=fresh_prompt(80), sampling_params=sampling).json()["meta_info"]
        assert elsewhere.wait() == 0
        with slow_steps(engine, "decode-0", 0.05), slow_steps(engine, "decode-1", 0.05):
            stream = engine.stream([fresh_prompt(70) for _ in range(8)], params(350), rid='"\n}' + "x" * 200)
            pieces = list(itertools.islice(stream, 40))
            engine.update_weights(checkpoints[1].tensors(), 'a "version"', mode="in_place")
            pieces += itertools.islice(stream, 40)
            pid = signal_node(engine, "decode-1", signal.SIGKILL)
            wait_until(lambda: all(node["pid"] != pid for node in engine.nodes()))
        pieces += [*stream, *results]
        wait_for_successor(engine, "decode-1", pid)

        ends = [piece for piece in pieces if piece.finish_reason]
        lost = [message for message in caplog.messages if "the node was lost" in message]
        assert lost and all(message.startswith("node=decode-1 rid='\"\\n}xx") for message in lost)
        assert max(map(len, lost)) < 300
        versions = sum(len(end.weight_versions) for end in ends) + 2
        assert versions > len(ends) + 2
        expected = {
            "pdray_requests_total": 13,
            'pdray_requests_total{outcome="length"}': 13,
            "pdray_request_seconds_count": 13,
            "pdray_generated_tokens_total": sum(len(piece.token_ids) for piece in pieces) + 6 + 3,
            "pdray_prompt_tokens_total": sum(end.prompt_tokens for end in ends) + 80 + 7,
            "pdray_cached_tokens_total": sum(end.cached_tokens for end in ends) + over_http["cached_tokens"],
            "pdray_request_weight_versions_sum": versions,
            'pdray_failovers_total{node="decode-1"}': len(lost),
            "pdray_node_restarts_total": 1,
            "pdray_handoff_retries_total": 1,
            'pdray_transfer_errors_total{cause="write"}': 1,
            'pdray_updates_total{outcome="committed"}': 1,
            "pdray_update_seconds_count": 5,
            "pdray_pauses_total": 1,
            "pdray_weight_epoch": 3,
            "pdray_node_healthy": 3,
            'ALERTS{alertname="PdrayNodeReplaced", alertstate="firing", node="decode-1"}': 1,
        }

        def counted():
            return {series: sum(prometheus.values(series)) for series in expected}

        with contextlib.suppress(AssertionError):
            wait_until(lambda: counted() == expected, timeout=15)
        assert counted() == expected
        for name, metric in METRICS.items():
            counter = {"counter": name, "histogram": f"{name}_bucket"}.get(metric.kind)
            assert not counter or prometheus.values(f"sum(resets({counter}[10m]))") == [0], name

        engine.sleep()
        engine.wake_up()
        wait_until(lambda: prometheus.values("sum(pdray_sleep_call_seconds_count)") == [2])
        variables = {"instance": urlsplit(engine.url).netloc, "node": ".*", "__rate_interval": "5s", "__interval": "1s"}
        for query in {query for dashboard in dashboards() for query in queries_of(dashboard)}:
            values = prometheus.history(Template(query).substitute(variables), began, time.time())
            assert any(map(math.isfinite, values)), query
    assert scrape(engine).keys() == before.keys()


@pytest.mark.parametrize("paused", [False, True])
def test_load_gauges_reach_zero_within_a_second_of_cancelling_everything(cluster, paused):
    def load():
        now = scrape(cluster)
        return now.total("queue_depth"), now.total("queue_oldest_seconds"), now.total("kv_pages", state="in_use")

    with slow_steps(cluster, "decode-0", 0.02), slow_steps(cluster, "decode-1", 0.02):
        stream = cluster.stream([fresh_prompt(70) for _ in range(20)], params(400))
        next(stream)
        if paused:
            cluster.pause_generation("in_place")
        wait_until(lambda: all(load()))
        stream.close()
        wait_until(lambda: not any(load()), timeout=1)
    if paused:
        assert (now := scrape(cluster)).total("gate", state="in_place") == 1
        assert now.total("pause_seconds") > 0
        cluster.continue_generation()
    assert scrape(cluster).total("kv_pages") == total(cluster, "pages_total")


def test_figures_are_stored_about_once_a_second_while_there_is_no_news(cluster):
    settled_scrape(cluster)
    stamps, began = set(), time.monotonic()

    def stored_often():
        stamps.add(directory.load(cluster.name, SNAPSHOT_KEY, MetricsSnapshot).as_of)
        return len(stamps) >= 5

    wait_until(stored_often, timeout=15)
    assert time.monotonic() - began > 2.9  # the first was there already, and three whole gaps lie between the rest


def test_each_way_to_end_is_counted_under_its_outcome(cluster):
    before = settled_scrape(cluster)
    (first,) = cluster.generate([5, 6], params(1, temperature=0))
    cluster.generate([5, 6], params(9, temperature=0, stop_token_ids=first.token_ids))
    cluster.pause_generation("in_place")
    with pytest.raises(pdray.QueueFullError):
        cluster.generate([5, 6], params(1, n=40))
    wait_until(lambda: not queued(cluster, "held"))
    cancelled, aborted = (cluster.stream([5, 6], params(9, n=n), rid="r") for n in (2, 3))
    cluster.continue_generation()
    with slow_steps(cluster, "decode-0", 0.3), slow_steps(cluster, "decode-1", 0.3):
        next(cancelled)
        cancelled.close()
        next(aborted)
        cluster.abort("r")
        list(aborted)
    with pytest.raises(pdray.WeightUpdateError, match="lacks"):
        cluster.update_weights({})

    after = settled_scrape(cluster)

    def rise(name, **labels):
        return after.total(name, **labels) - before.total(name, **labels)

    expected = {"length": 1, "stop": 1, "refused": 40, "cancelled": 2, "abort": 3, "error": 0}
    assert {outcome: rise("requests_total", outcome=outcome) for outcome in expected} == expected
    assert rise("refusals_total") > rise("retries_total") > 0
    assert (rise("updates_total", outcome="discarded"), rise("updates_total", outcome="committed")) == (1, 0)


def test_a_python_handle_serves_metrics_until_it_closes(cluster):
    with pdray.connect(cluster.name) as handle:
        url = handle.serve_metrics(0)
        assert Scrape(httpx.get(url).text).keys() == Scrape(handle.metrics()).keys() == scrape(cluster).keys()
        for port, complaint in (urlsplit(url).port, "cannot listen"), (70000, "port must be"), ("80", "port must be"):
            with pytest.raises(pdray.InvalidRequestError, match=complaint):
                handle.serve_metrics(port)
    with pytest.raises(httpx.ConnectError):
        httpx.get(url)


def test_a_scrape_waits_for_nobody_and_counts_outlast_the_controller_and_the_gateway(cluster):
    cluster.generate([5, 6], params(2))
    before = settled_scrape(cluster)
    controller = inside(cluster, "controller", lambda _: os.getpid())
    os.kill(controller, signal.SIGSTOP)
    try:
        cluster.generate([5, 6], params(7))
        assert settled_scrape(cluster).total("staleness_seconds") > 2.5
    finally:
        os.kill(controller, signal.SIGKILL)
    kill_actor(cluster, "gateway")

    wait_until(lambda: Scrape(cluster.metrics()).total("restarts_total") == 2)
    after = settled_scrape(cluster)
    assert after.total("restarts_total", actor="gateway") == 1
    assert not after.fallen_since(before)
    assert after.total("generated_tokens_total") == before.total("generated_tokens_total") + 7
    assert after.total("batch_tokens_sum") == before.total("batch_tokens_sum") + 8
    assert after.total("node_restarts_total") == before.total("node_restarts_total")
