"""The faults that a run has injected, which alone can excuse a call that fails."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from pdray.sim.control import ControlCall

Kind = Literal["node", "controller", "trainer", "rival", "checkpoint", "drain", "memory"]

# A barrier that times out is not here, as every fault ends or is evicted.
_CAUSES: dict[str, Kind] = {
    "the controller died": "controller",
    "the controller was replaced": "controller",
    "was lost: its process": "node",
    "was lost: silent": "node",
    "was lost: it was": "node",
    "was given other weights": "node",
    "last holder": "node",
    "only ones that hold": "node",
    "every node": "node",
    "its writer was silent": "trainer",
    "another caller's update replaced it": "rival",
    "read different weights": "checkpoint",
    "did not drain": "drain",
    "too little memory": "memory",
}


@dataclass
class Fault:
    kind: Kind
    began_at: float
    lasts_until: float  # at least
    healed_at: float = inf  # when the cluster was next whole


class Faults:
    def __init__(self) -> None:
        self._faults: list[Fault] = []

    def add(self, kind: Kind, now: float, seconds: float = 0.0) -> Fault:
        self._faults.append(Fault(kind, now, now + seconds))
        return self._faults[-1]

    def needs_healing(self, now: float) -> bool:
        return any(fault.lasts_until < now < fault.healed_at for fault in self._faults)

    def heal(self, now: float) -> None:
        for fault in self._faults:
            if fault.lasts_until < now < fault.healed_at:
                fault.healed_at = now

    def excuse(self, call: ControlCall) -> bool:
        """Whether a fault that can cause this error was in force at some time during the call."""
        kinds = {kind for wording, kind in _CAUSES.items() if wording in str(call.error)}
        ended_at = inf if call.ended_at is None else call.ended_at
        return any(
            fault.kind in kinds and fault.began_at <= ended_at and call.began_at <= fault.healed_at
            for fault in self._faults
        )
