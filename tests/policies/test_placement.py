"""What nodes reserve, and where."""

import pytest

from pdray.policies.placement import Host, Site, assign, describe_shortage, reserve, spread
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


def sites(*hosts):
    return [Site(f"host{index}", str(gpu)) for index, count in enumerate(hosts) for gpu in range(count)]


def test_ranks_beside_a_trainer_are_spread_evenly_and_a_nodes_own_share_a_host_but_no_gpu():
    chosen = spread({"a": Demand(1), "b": Demand(2), "c": Demand(1), "d": Demand(2)}, sites(1, 2), [])
    assert chosen["b"] == chosen["d"] == tuple(sites(0, 2))
    assert chosen["a"] == chosen["c"] == tuple(sites(1))


@pytest.mark.parametrize(("num_ranks", "taken"), [(3, []), (1, sites(2, 2))])
def test_node_that_the_given_gpus_cannot_take_is_refused(num_ranks, taken):
    with pytest.raises(LaunchError, match=f"no room for a: it needs {num_ranks} of the given GPUs"):
        spread({"a": Demand(num_ranks)}, sites(2, 2), taken)
