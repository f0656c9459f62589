"""One weight update, from its beginning to its commit or failure."""

from dataclasses import dataclass, field

from pdray.core.controller.coverage import Coverage
from pdray.protocol.adapter import AdapterShare
from pdray.protocol.cluster import NodeId
from pdray.protocol.errors import WeightUpdateError

ANYONE = ""
"""Owns the news that an update lost its writer during a pause, which whoever continues must hear."""


@dataclass(eq=False)
class Update:
    id: str
    owner: str
    coverage: Coverage
    is_single_call: bool  # that call commits it, so it is no business of a continue
    lap_began_at: float
    nodes: list[NodeId] = field(default_factory=list)  # those that have all of it so far
    waiting: list[NodeId] = field(default_factory=list)  # those that have none of it, until it is relayed to them
    is_untouched: bool = True  # nothing has begun to add to it
    weight_version: str | None = None
    folder: str | None = None  # the last that it was read from
    has_tied_head: bool = False
    tied_head: bytes | None = None  # the last that was written
    has_adapter: bool = False  # its tensors are then changes to the base, of which there may be none
    shares: list[AdapterShare] | None = None  # of an adapter that the nodes have yet to fetch
    same_base: set[str] | None = None  # the tensors that a PEFT model has shown to equal the engine's
    is_committing: bool = False
    failure: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by phase

    def add_share(self, share: AdapterShare) -> None:
        """A later call's adapter replaces an earlier one's."""
        self.has_adapter = True
        self.shares = [*(other for other in self.shares or () if other.call == share.call), share]

    def require_no_adapter(self) -> None:
        """Tensors that came after one would be taken for its base, though they may have it merged in already."""
        if self.has_adapter:
            raise WeightUpdateError(
                "the update was discarded, as plain weights were staged after an adapter; stage only one of the two, "
                "or the base first"
            )

    def end_phase(self, phase: str, now: float) -> None:
        self.seconds[phase], self.lap_began_at = self.seconds.get(phase, 0.0) + now - self.lap_began_at, now
