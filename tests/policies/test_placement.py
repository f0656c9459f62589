"""What nodes reserve, and where."""

import pytest

from pdray.policies.placement import Host, assign, describe_shortage, reserve
from pdray.protocol.errors import LaunchError
from pdray.protocol.settings import Demand

ONE, TWO, FOUR = Demand(1), Demand(2), Demand(4)
FAST = Demand(labels=(("pool", "fast"),))
SLOT = Demand(resources=(("slot", 1),))


def named(*demands):
    return dict(zip("abcdefgh", demands, strict=False))


def host(name, pool=None, **free):
    return Host(name, f"{name}.example", {"pool": pool} if pool else {}, {"memory": 1e9} | free)


def hosts_of(reservations, hosts, occupied=()):
    chosen = assign(reservations, hosts, dict(occupied))
    return [chosen.get(reservation) for reservation in reservations]


@pytest.mark.parametrize(
    ("demands", "gpus", "expected"),
    [
        ([ONE] * 2, 8, {"a": 1, "b": 1}),
        ([ONE] * 3, 1, {"abc": 0.3333}),
        ([ONE] * 5, 4, {"ae": 0.5, "b": 1, "c": 1, "d": 1}),
        ([TWO, TWO, ONE, ONE], 5, {"a": 1, "b": 1, "cd": 0.5}),
        ([FAST, ONE, ONE, ONE, ONE], 3, {"a": 1, "bd": 0.5, "ce": 0.5}),
    ],
)
def test_nodes_share_whole_gpus_evenly(demands, gpus, expected):
    assert {"".join(each.nodes): each.gpus_per_node for each in reserve(named(*demands), gpus)} == expected


def test_each_rank_has_a_bundle_and_none_holds_a_cpu():
    demands = named(Demand(2, resources=(("slot", 0.5),)))
    assert reserve(demands, 2)[0].bundles == [{"GPU": 1, "slot": 0.5}, {"GPU": 1}]
    assert [set(bundle) for bundle in reserve(demands, None)[0].bundles] == [{"memory", "slot"}, {"memory"}]


def test_the_ranks_of_a_node_never_share_a_gpu():
    with pytest.raises(LaunchError, match="gpus is 3, but these nodes need at least 4"):
        reserve(named(TWO, TWO), 3)


def test_small_nodes_leave_room_for_large_and_choosy_ones():
    hosts = [host("x", GPU=4), host("y", "fast", GPU=1), host("z", GPU=2)]
    assert hosts_of(reserve(named(ONE, FOUR, FAST), 6), hosts) == ["z", "x", "y"]


def test_cpu_nodes_are_spread_by_cores():
    hosts = [host("head"), host("x", CPU=8), host("y", CPU=5)]
    assert hosts_of(reserve(named(ONE, ONE, ONE), None), hosts) == ["x", "y", "x"]
    assert hosts_of(reserve(named(ONE), None), hosts, {"x": 1}) == ["y"]


def test_a_resource_is_used_up():
    assert hosts_of(reserve(named(SLOT, SLOT), None), [host("x", slot=1), host("y")]) == ["x", None]


@pytest.mark.parametrize(
    ("demand", "message"),
    [
        (FAST, "a needs a host labelled pool=fast; the hosts have pool=slow"),
        (FOUR, "a needs a host with GPU=4 free; the closest, y.example, has GPU=3"),
        (SLOT, "a needs a host with GPU=1,slot=1 free; the closest, x.example, has GPU=1,slot=0"),
    ],
)
def test_a_shortage_names_what_is_missing(demand, message):
    hosts = [host("x", "slow", GPU=1), host("y", GPU=3)]
    assert describe_shortage(reserve(named(demand), 4), hosts) == f"no room for a: {message}"
