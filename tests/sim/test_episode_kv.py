"""An episode keeps its own KV across in-place updates. The oracle checks each token under the versions reported."""

import pytest
from msgspec.structs import replace

from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import request, submit_many, succeed

KINDS = {"attention": {}, "recurrent": {"num_states": 16}, "ranks": {"num_dp_ranks": 2, "num_host_pages": 64}}


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def cluster(request):
    cluster = Cluster(Setup(episode_kv_versions=2, **request.param))
    yield cluster
    cluster.check_ending()


def begin(cluster, episode="a", new_tokens=8):
    return cluster.client.submit([request(1, 40, new_tokens, episode=episode)])[0]


def go_on(cluster, earlier, **fields):
    cluster.finish(earlier)
    prompt = [*earlier.request.prompt, *earlier.tokens, *range(20)]
    [turn] = cluster.client.submit([replace(earlier.request, prompt=prompt, max_new_tokens=8, **fields)])
    cluster.finish(turn)
    return turn


def kv_epochs(turn):
    return next([span.version.epoch for span in output.kv_spans] for output in turn.outputs if output.kv_spans)


def test_it_is_kept_for_so_many_versions_and_then_made_anew(cluster):
    cluster.finish(turn := begin(cluster))
    seen = []
    for weights in 1, 2, 3, 4:
        succeed(cluster, cluster.update(weights, "in_place"))
        before, turn = len(turn.request.prompt) + 7, go_on(cluster, turn)
        seen.append((kv_epochs(turn), turn.outputs[-1].num_cached_tokens > before - 16))
    assert seen == [([0, 1], True), ([0, 1, 2], True), ([3], False), ([3, 4], True)]


def test_a_turn_that_runs_across_the_update_leaves_both_versions(cluster):
    turn = begin(cluster, new_tokens=100)
    cluster.run_until(lambda: turn.tokens)
    succeed(cluster, cluster.update(1, "in_place"))
    assert not turn.done
    following = go_on(cluster, turn)
    assert (kv_epochs(following), following.outputs[-1].num_cached_tokens >= 128) == ([0, 1], True)


@pytest.mark.parametrize("fields", [{"episode": "b"}, {"episode": ""}, {"cache_salt": "salt"}], ids=str)
def test_nothing_else_is_served_from_it_or_from_what_was_made_on_it(cluster, fields):
    cluster.finish(turn := begin(cluster))
    succeed(cluster, cluster.update(1, "in_place"))
    own = go_on(cluster, turn)
    assert kv_epochs(own) == [0, 1]
    other = go_on(cluster, own, **fields)
    assert (kv_epochs(other), other.outputs[-1].num_cached_tokens) == ([1], 0)


@pytest.mark.parametrize("loss", ["retract", "drain", "abort", "flush", "sleep", "eviction"])
def test_it_goes_where_a_running_requests_would_and_when_the_pool_needs_it(cluster, loss):
    cluster.finish(turn := begin(cluster))
    succeed(cluster, cluster.update(1, "in_place"))
    if loss == "flush":
        succeed(cluster, cluster.flush_cache())
    elif loss == "eviction":
        cluster.finish(*submit_many(cluster, range(2, 30), 100))
    else:
        succeed(cluster, cluster.sleep() if loss == "sleep" else cluster.pause(loss))
        succeed(cluster, cluster.wake() if loss == "sleep" else cluster.resume())
    assert kv_epochs(go_on(cluster, turn)) == [1]


def test_it_is_off_by_default():
    cluster = Cluster(Setup())
    cluster.finish(turn := begin(cluster))
    succeed(cluster, cluster.update(1, "in_place"))
    assert kv_epochs(go_on(cluster, turn)) == [1]


@pytest.mark.parametrize("node", ["d0", "d1"])
def test_a_turn_from_another_client_follows_its_hint_to_the_kv(node):
    cluster = Cluster(Setup(decode=2, episode_kv_versions=1))
    cluster.finish(turn := cluster.client.submit([request(1, episode="a", node_hint=node)])[0])
    assert [name for name in ("d0", "d1") if cluster.nodes[name].counters.steps] == [node]
    succeed(cluster, cluster.update(1, "in_place"))
    cluster.client = cluster.connect()
    assert kv_epochs(go_on(cluster, turn)) == [0, 1]
