"""The weights as they are without the adapter that is merged into them."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from pdray.model.adapter import Adapter, Change, merged_rows
from pdray.model.checksum import entry_sums
from pdray.model.memory import taking
from pdray.model.staging import Staging
from pdray.model.weights import Weights
from pdray.protocol.adapter import BaseSums
from pdray.protocol.errors import EngineUnavailableError, WeightUpdateError
from pdray.protocol.weight_layout import Entry


class BaseWeights:
    """It keeps, in host memory, only the entries that the adapter has changed. The others are those being served.

    Subtracting an adapter would leave its rounding behind, and the errors of a run's adapters would add up.
    """

    def __init__(self, weights: Weights) -> None:
        self.kept: dict[str, Tensor] = {}  # each as a matrix
        self._weights = weights
        self._next: dict[str, Tensor] = {}  # what is kept once the staged update commits
        self._sums: BaseSums | None = None
        self._outlasts_update = False

    def sums(self) -> BaseSums:
        if self._sums is None:
            held = ((entry, self.kept.get(entry.name, values)) for entry, values in self._weights.export())
            self._sums = entry_sums(self._weights.layout, held, self._weights.device)
        return self._sums

    def export(self) -> Iterator[tuple[Entry, Tensor]]:
        return ((self._weights.layout.entries[name], values) for name, values in self.kept.items())

    def merge(self, adapter: Adapter, staging: Staging) -> None:
        """Stages what the adapter changes, and undoes the last one. Tensors that were staged before are a new base."""
        entries = self._weights.layout.entries
        renewed = staging.names & entries.keys()
        old = {name: values for name, values in self.kept.items() if name not in renewed}
        new = self._copies(adapter.keys() - old.keys(), staging, renewed)
        for name, base in (old | new).items():
            staging.fill(entries[name], merged_rows(adapter.get(name, Change()), base, staging.device))
        staging.accept([*old, *new])
        self._next = {name: values for name, values in (old | new).items() if name in adapter}
        self._outlasts_update = not renewed

    def take(self, names: Collection[str], staging: Staging) -> None:
        """A peer has written what it keeps of these tensors, and will write the merged ones over them."""
        held = self._weights.layout.entries.keys() & names
        self._next = self._copies(held, staging, held)

    def commit(self) -> None:
        self.kept, self._sums = self._next, self._sums if self._outlasts_update else None
        self.discard()

    def discard(self) -> None:
        self._next, self._outlasts_update = {}, False

    def drop(self) -> None:
        self.kept, self._sums = {}, None

    def _copies(self, names: set[str], staging: Staging, staged: set[str]) -> dict[str, Tensor]:
        if not names:
            return {}
        entries = self._weights.layout.entries
        num_bytes = sum(staging.view(entries[name]).nbytes for name in names)
        try:
            with taking("cpu", {"the base of the adapter": num_bytes}), staging.own_stream:
                served = self._weights.export() if (wanted := names - staged) else ()
                copies = {entry.name: _on_host(values) for entry, values in served if entry.name in wanted}
                return copies | {entry.name: _on_host(values) for entry, values in staging.export(names & staged)}
        except EngineUnavailableError as error:
            raise WeightUpdateError(f"a node has no room for the adapter: {error}; see enable_lora") from None


def _on_host(values: Tensor) -> Tensor:
    return values.to(torch.device("cpu"), copy=True)
