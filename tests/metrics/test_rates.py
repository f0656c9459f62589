from pdray.metrics import catalogue
from pdray.metrics.rates import rates
from pdray.metrics.store import MetricsSnapshot, MetricsStore
from pdray.metrics.tally import Tally
from pdray.protocol.cluster import NodeId, Report, Status

IDLE = {"output_tokens_per_second": 0, "prefill_tokens_per_second": 0, "samples_per_second": 0, "cache_hit_rate": None}


def test_rates_are_those_of_the_last_ten_seconds_across_a_nodes_restart():
    store, node = MetricsStore(MetricsSnapshot()), Tally()
    store.set_nodes(["decode-0"])
    assert rates(store.snapshot.history) == IDLE

    for second in range(1, 31):  # each has a prompt of 40 tokens, 10 of them cached, and 8 rows that decode
        node, client = Tally() if second == 25 else node, Tally()
        node.observe(catalogue.BATCH_TOKENS, 30 + 8, node="decode-0")
        node.observe(catalogue.FIRST_TOKEN, 0.5, node="decode-0")
        node.observe(catalogue.TOKEN_GAP, 0.5, node="decode-0", times=8)
        for metric, count in (catalogue.REQUESTS, 1), (catalogue.PROMPT_TOKENS, 40), (catalogue.CACHED_TOKENS, 10):
            client.add(metric, count, node="decode-0")
        store.on_report(Report(NodeId("decode-0", second // 25), "decode", Status(), readings=node.readings))
        store.on_batch("client", second, client.readings)
        store.pass_time(second, gate_is_open=True)
    assert list(rates(store.snapshot.history).values()) == [9, 30, 1, 0.25]

    for second in range(31, 41):
        store.pass_time(second, gate_is_open=True)
    assert rates(store.snapshot.history) == IDLE
