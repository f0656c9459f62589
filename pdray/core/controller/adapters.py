"""Decides whether an update may commit, given the adapter that it brings and the one that is merged."""

from pdray.core.controller.update import Update
from pdray.protocol.cluster import ClusterState
from pdray.protocol.errors import quote
from pdray.protocol.updates import Commit


def why_refused(state: ClusterState, update: Update, commit: Commit, *, has_weights: bool) -> str | None:
    """`has_weights` says whether the update's nodes hold the committed weights."""
    coverage, loaded = update.coverage, state.version.adapter
    if commit.adapter and not update.has_adapter:
        return "its folder holds a whole model, and no adapter; send it with update_weights_from_disk"
    if update.has_adapter and not has_weights and coverage.missing():
        return (
            "an adapter needs its base, which no node holds after a sleep at level 2, a launch with load_weights=False "
            "or the loss of every node; send a full update first, or pass the PEFT model to update_weights"
        )
    if commit.adapter and loaded not in (None, commit.adapter):
        return f"the adapter {quote(loaded)} is loaded, and pdray serves one at a time; unload it, or use its name"
    if state.has_adapter and has_weights and commit.partial and not update.has_adapter and coverage.missing():
        return "a partial update cannot follow an adapter; send every tensor, or the PEFT model with its changed base"
    if update.has_adapter:
        # A PEFT model has shown which tensors it shares with the engine. A folder has only the adapter.
        kept = None if commit.partial else update.same_base
        missing = [*coverage.missing(partial=True), *(() if kept is None else coverage.untouched(kept))]
    else:
        missing = coverage.missing(partial=commit.partial and not coverage.is_empty and has_weights)
    listed = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
    return f"it lacks {len(missing)} tensors: {listed}" if missing else None
