import pytest

from pdray.bench.summary import Percentiles, summarise
from pdray.bench.timings import Run, TimedReply


def reply(sent, *arrivals, cached=None):
    counts = {"prompt_tokens": 100, "output_tokens": len(arrivals), "cached_tokens": cached}
    return TimedReply(sent=sent, arrivals=list(arrivals), ended=arrivals[-1], **counts)


def test_throughput_is_the_median_of_the_repeats_with_prefill_included():
    runs = [Run(10, [reply(10, 10.5, 11), reply(10, 10.5, 10 + seconds)]) for seconds in (8, 1, 2)]
    summary = summarise(runs, {})
    assert summary.tokens_per_second_by_repeat == [0.5, 4, 2]
    assert (summary.tokens_per_second, summary.requests_per_second) == (2, 1)


def test_latencies_are_pooled_over_repeats_and_no_gap_spans_two_requests():
    runs = [Run(100 * n, [reply(100 * n, 100 * n + n, 100 * n + n + 2)], {"update": [3 * n]}) for n in range(101)]
    assert summarise(runs, {}).latency_ms == {
        "first_token": Percentiles(50_000, 90_000, 99_000, count=101),
        "token_gap": Percentiles(2000, 2000, 2000, count=101),
        "request": Percentiles(52_000, 92_000, 101_000, count=101),
        "update": Percentiles(150_000, 270_000, 297_000, count=101),
    }


def test_replies_of_one_token_have_no_gap():
    assert list(summarise([Run(0, [reply(0, 1)])], {}).latency_ms) == ["first_token", "request"]


@pytest.mark.parametrize(("counts", "share"), [((0, 80), 0.4), ((None, 80), 0.4), ((0, 0), 0), ((None, None), None)])
def test_the_cached_share_is_unknown_only_if_the_server_never_says(counts, share):
    assert summarise([Run(0, [reply(0, 1, cached=count) for count in counts])], {}).cached_share == share
