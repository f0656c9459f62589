"""What nodes reserve of a cluster, and on which hosts that fits."""

from collections import Counter
from collections.abc import Mapping, Sequence

from msgspec import Struct

from pdray.protocol.errors import LaunchError
from pdray.protocol.settings import Demand

_TOKEN_BYTES = 1 << 20  # Ray refuses an empty bundle, and a logical CPU would be taken from the user's tasks


class Host(Struct, frozen=True):
    id: str
    address: str
    labels: dict[str, str]
    free: dict[str, float]


class Site(Struct, frozen=True):
    """Where one rank may run, on hardware that is not the engine's own."""

    host: str
    gpu: str | None


class Reservation(Struct, frozen=True):
    """Hardware on one host, for one node or for several that share a GPU.

    GPUs are reserved whole, as nodes divide all of the memory: another engine must not be given the rest of one.
    """

    nodes: tuple[str, ...]
    demand: Demand  # of each node
    on_gpu: bool

    @property
    def bundles(self) -> list[dict[str, float]]:
        """One for each rank."""
        rank: dict[str, float] = {"GPU": 1} if self.on_gpu else {"memory": _TOKEN_BYTES}
        custom = {name: amount * len(self.nodes) for name, amount in self.demand.resources}
        return [rank | custom] + [rank] * (self.demand.num_ranks - 1)

    @property
    def resources(self) -> dict[str, float]:
        bundles = self.bundles
        return {name: sum(bundle.get(name, 0) for bundle in bundles) for name in bundles[0]}

    @property
    def gpus_per_node(self) -> float:
        return 10_000 // len(self.nodes) / 10_000 if self.on_gpu else 0  # Ray counts in ten-thousandths


def fewest_gpus(demands: Mapping[str, Demand]) -> int:
    """Nodes of one rank that ask for the same can share a GPU. Ranks that NCCL joins cannot."""
    sharing = {demand for demand in demands.values() if demand.num_ranks == 1}
    return len(sharing) + sum(demand.num_ranks for demand in demands.values() if demand.num_ranks > 1)


def reserve(demands: Mapping[str, Demand], gpus: int | None) -> list[Reservation]:
    """Spreads the nodes as evenly as it can over at most `gpus` GPUs. With None, they run on CPUs."""
    if gpus is None:
        return [Reservation((name,), demand, on_gpu=False) for name, demand in demands.items()]
    if gpus < (fewest := fewest_gpus(demands)):
        raise LaunchError(
            f"gpus is {gpus}, but these nodes need at least {fewest}: "
            "only nodes of one rank, with the same labels and resources, can share a GPU"
        )
    alike = {demand: [name for name in demands if demands[name] == demand] for demand in demands.values()}
    parts = {demand: 1 if demand.num_ranks == 1 else len(names) for demand, names in alike.items()}
    for _ in range(gpus - fewest):
        crowded = max(alike, key=lambda demand: len(alike[demand]) / parts[demand])
        parts[crowded] = min(parts[crowded] + 1, len(alike[crowded]))
    return [
        Reservation(tuple(names[part :: parts[demand]]), demand, on_gpu=True)
        for demand, names in alike.items()
        for part in range(parts[demand])
    ]


def assign(
    reservations: Sequence[Reservation], hosts: Sequence[Host], occupied: Mapping[str, int]
) -> dict[Reservation, str]:
    """A host for each reservation that fits. `occupied` counts the ranks that each host has already.

    GPUs are packed, which leaves whole hosts for large nodes. CPU nodes are spread by cores.
    """
    free, ranks, chosen = {host.id: Counter(host.free) for host in hosts}, Counter(occupied), {}

    def candidates(reservation: Reservation) -> list[str]:
        needs = reservation.resources.items()
        return [host.id for host in _labelled(reservation, hosts) if all(free[host.id][r] >= n for r, n in needs)]

    def crowding(host: str) -> float:
        return (ranks[host] + 1) / free[host]["CPU"] if free[host]["CPU"] else float("inf")

    for reservation in sorted(reservations, key=lambda each: (len(candidates(each)), -each.demand.num_ranks)):
        if fitting := candidates(reservation):
            host = min(fitting, key=(lambda host: free[host]["GPU"]) if reservation.on_gpu else crowding)
            free[host].subtract(reservation.resources)
            ranks[host] += reservation.demand.num_ranks
            chosen[reservation] = host
    return chosen


def spread(demands: Mapping[str, Demand], sites: Sequence[Site], taken: Sequence[Site]) -> dict[str, tuple[Site, ...]]:
    """A site for each rank, as evenly as it can. A node has one host, and its ranks share no GPU.

    `taken` are those of running ranks. Those have divided all of their GPUs' share, so no node is added there.
    """
    free = [site for site in dict.fromkeys(sites) if not (site.gpu and site in taken)]
    load, chosen = Counter(taken), {}
    for name in sorted(demands, key=lambda name: -demands[name].num_ranks):
        num_ranks, offers = demands[name].num_ranks, []
        for host in dict.fromkeys(site.host for site in free):
            own = sorted((site for site in free if site.host == host), key=load.__getitem__)
            if len(own := own if own[0].gpu else own * num_ranks) >= num_ranks:
                offers.append(tuple(own[:num_ranks]))
        if not offers:
            raise LaunchError(
                f"no room for {name}: it needs {num_ranks} of the given GPUs on one host, "
                f"and {len(free)} in all are not yet in the engine's use"
            )
        chosen[name] = min(offers, key=lambda offer: sum(load[site] for site in offer))
        load.update(chosen[name])
    return chosen


def describe_shortage(unplaced: Sequence[Reservation], hosts: Sequence[Host]) -> str:
    """What the first of these lacks on `hosts`, which no longer count as free what the others were given."""
    first = unplaced[0]
    labels = ",".join(f"{key}={value}" for key, value in first.demand.labels)
    needs = {name: amount for name, amount in first.resources.items() if name != "memory"}
    names = ", ".join(name for reservation in unplaced for name in reservation.nodes)
    where = f"a host labelled {labels}" if labels else "a host"
    if not (matching := _labelled(first, hosts)):
        keys = dict(first.demand.labels)
        seen = sorted({f"{key}={value}" for host in hosts for key, value in host.labels.items() if key in keys})
        return f"no room for {names}: {first.nodes[0]} needs {where}; the hosts have {', '.join(seen) or 'no such key'}"
    best = max(matching, key=lambda host: sum(min(1, host.free.get(name, 0) / needs[name]) for name in needs))
    return (
        f"no room for {names}: {first.nodes[0]} needs {where} with {_amounts(needs)} free; "
        f"the closest, {best.address}, has {_amounts({name: best.free.get(name, 0) for name in needs})}"
    )


def _labelled(reservation: Reservation, hosts: Sequence[Host]) -> list[Host]:
    return [host for host in hosts if set(reservation.demand.labels) <= host.labels.items()]


def _amounts(resources: Mapping[str, float]) -> str:
    return ",".join(f"{name}={amount:g}" for name, amount in resources.items()) or "memory"
