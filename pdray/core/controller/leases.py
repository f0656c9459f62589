"""The writers that may now write into the nodes' staging buffers."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pdray.core.controller.context import ControllerContext
from pdray.core.controller.update import Update
from pdray.protocol.cluster import NodeId
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.updates import GrantId, Part
from pdray.protocol.weight_layout import Window

LEASE_SECONDS = 10.0
TENSOR_TIMEOUT = 300.0  # a trainer whose gather has hung is alive, and must not keep others out


@dataclass(eq=False)
class Lease:
    grant: GrantId
    update: Update
    node_of: dict[str, NodeId]  # by agent
    began_paused: bool
    renewed_at: float
    progressed_at: float
    num_sent: int = 0
    is_ending: bool = False  # the writer has finished, and the nodes are checking its tensors
    written_meanwhile: defaultdict[str, list[Window | None]] = field(default_factory=lambda: defaultdict(list))


class Leases:
    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self._leases: dict[GrantId, Lease] = {}

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._leases.values()))

    def __len__(self) -> int:
        return len(self._leases)

    @property
    def is_stalled(self) -> bool:
        return any(not lease.is_ending and self._context.now - lease.progressed_at > LEASE_SECONDS for lease in self)

    def add(self, grant: GrantId, update: Update, node_of: dict[str, NodeId]) -> None:
        context = self._context
        self._leases[grant] = Lease(grant, update, node_of, context.state.caller_paused, context.now, context.now)

    def get(self, grant: GrantId) -> Lease | None:
        return self._leases.get(grant)

    def renew(self, grant: GrantId, num_sent: int) -> None:
        if lease := self._leases.get(grant):
            lease.renewed_at = self._context.now
            if num_sent > lease.num_sent:
                lease.num_sent, lease.progressed_at = num_sent, self._context.now

    @contextlib.contextmanager
    def ending(self, lease: Lease) -> Iterator[None]:
        lease.is_ending = True
        try:
            yield
        finally:
            self._leases.pop(lease.grant, None)

    def require_no_overlap(self, lease: Lease, parts: list[Part]) -> None:
        """Two writes to the same values at once may land in a different order on each node."""
        for name, window in parts:
            for other in lease.written_meanwhile.get(name, ()):
                if window is None or other is None or all(window.overlap(other)):
                    raise WeightUpdateError(f"two writers sent tensor {name!r} at the same time; send it once")
        for writing in (other for other in self if not other.is_ending):
            for name, window in parts:
                writing.written_meanwhile[name].append(window)

    def take_lapsed(self) -> Iterator[tuple[Lease, str]]:
        now = self._context.now
        for lease in (lease for lease in self if not lease.is_ending):
            if now - lease.renewed_at > LEASE_SECONDS:
                yield self._leases.pop(lease.grant), f"its writer was silent for {LEASE_SECONDS:g} s"
            elif now - lease.progressed_at > TENSOR_TIMEOUT:
                yield self._leases.pop(lease.grant), f"its writer sent no tensor for {TENSOR_TIMEOUT:g} s"

    def clear(self) -> None:
        self._leases.clear()
