"""Adds a LoRA adapter to a rank's part of the weights."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pdray.model.checkpoint import is_finite
from pdray.protocol.adapter import AdapterKey, AdapterPart, Role
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, Entry, Index, WeightLayout

_VALUES_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 22}


class Change(NamedTuple):
    """A tensor becomes its replacement, or else its base, plus `scale * left @ right`."""

    replacement: Tensor | None = None
    factors: tuple[Tensor, Tensor] | None = None
    scale: float = 0.0


Adapter = dict[str, Change]
"""By entry, each cut to its window."""


def assemble(parts: list[AdapterPart], layout: WeightLayout) -> Adapter:
    """From what each of a trainer's ranks has sent."""
    tensors: dict[AdapterKey, Tensor] = {}
    for piece in (piece for part in parts for piece in part.pieces):
        dtype = getattr(torch, piece.dtype)
        if piece.key not in tensors:  # so that a piece which no rank sent is refused
            tensors[piece.key] = torch.full(piece.shape, math.nan, dtype=dtype)
        values = torch.from_numpy(piece.data.copy()).view(dtype).view(*map(len, piece.spans))
        tensors[piece.key][tuple(slice(span.start, span.stop) for span in piece.spans)] = values
    return place(tensors, {target: scale for part in parts for target, scale in part.scales.items()}, layout)


def place(tensors: Mapping[AdapterKey, Tensor], scales: Mapping[str, float], layout: WeightLayout) -> Adapter:
    """Checks a whole adapter against the model, and keeps what concerns this rank."""
    by_target = defaultdict[str, dict[Role, Tensor]](dict)
    for (target, role), tensor in tensors.items():
        if not (tensor.numel() and is_finite(tensor)):
            raise WeightUpdateError(f"the adapter's {role} for {target!r} is empty, or has values that are not finite")
        by_target[target][role] = tensor
    changes: dict[str, Change] = {}
    for target, roles in by_target.items():
        if layout.shape_of(target) is None:
            layout.expand(target)  # which refuses it, unless the engine has no use for it
            continue
        change = _checked(target, roles, scales.get(target, 0.0), layout)
        for part, index in (layout.expand(target) or {LM_HEAD: ()}).items():
            changes[part] = _part_of(change, index, layout.shape_of(target) or ())
    if layout.spec.tied_embeddings:
        _require_tied(changes.get(EMBEDDING, Change()), changes.pop(LM_HEAD, Change()))
    return {name: _held(change, layout.entries[name]) for name, change in changes.items() if name in layout.entries}


def merged_rows(change: Change, base: Tensor, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Runs of rows on `device`, in the base's type. Their bits depend on neither the device nor the sharding."""
    start = base if change.replacement is None else change.replacement
    step = max(1, _VALUES_AT_ONCE[device.type] // base.shape[1])
    if change.factors:
        left, right = _on_grid(change.factors[0], 1).to(device), _on_grid(change.factors[1], 0).to(device)
    for rows in (slice(first, first + step) for first in range(0, len(base), step)):
        values = start[rows].to(device)
        if change.factors:
            values = (left[rows] @ right).mul_(change.scale).add_(values).float()
        yield rows, values.to(base.dtype)


def _on_grid(factor: Tensor, axis: int) -> Tensor:
    """Rounds each vector along the rank so that a product of two sums exactly in float64, and so in any order."""
    bits = (53 - (factor.shape[axis] - 1).bit_length()) // 2
    wide = factor.double()
    peaks = wide.abs().amax(axis, keepdim=True).clamp_(min=1e-100)
    steps: Tensor = peaks / torch.frexp(peaks).mantissa / (1 << bits)  # powers of two
    return (wide / steps).round_().mul_(steps)


def _checked(target: str, roles: dict[Role, Tensor], scale: float, layout: WeightLayout) -> Change:
    if (replacement := roles.pop("replacement", None)) is not None:
        layout.locate(target, replacement.shape)
    if not roles:
        return Change(replacement)
    if roles.keys() not in ({"lora_A", "lora_B"}, {"lora_embedding_A", "lora_embedding_B"}):
        raise WeightUpdateError(f"the adapter has {' and '.join(roles)} for {target!r}, but needs one A and one B")
    shape, shapes = layout.shape_of(target) or (), {role: tuple(each.shape) for role, each in roles.items()}
    if len(shape) > 1 and all(each.ndim == 2 for each in roles.values()):
        is_linear = "lora_A" in roles
        left = roles["lora_B"] if is_linear else roles["lora_embedding_A"].T
        right = roles["lora_A"] if is_linear else roles["lora_embedding_B"].T
        fits = (len(left), right.shape[1]) == shape[-2:] and left.shape[1] == len(right)
        if fits and len(right) % math.prod(shape[:-2]) == 0:
            return Change(replacement, (left, right), scale)
    raise WeightUpdateError(f"the adapter has {shapes} for {target!r}, which do not make a matrix of its shape {shape}")


def _part_of(change: Change, index: Index, shape: tuple[int, ...]) -> Change:
    """An index picks rows, or an expert and its rows."""
    replacement = None if change.replacement is None else change.replacement[index]
    if change.factors is None:
        return Change(replacement)
    left, right = change.factors
    if len(shape) == 3:  # PEFT gives each expert adjacent rows of A, but interleaves their columns of B
        expert, rows = index
        assert isinstance(expert, int)
        rank = len(right) // shape[0]
        left, right = left[rows, expert :: shape[0]], right[expert * rank : (expert + 1) * rank]
    else:
        left = left[index]
    return Change(replacement, (left, right), change.scale)


def _held(change: Change, entry: Entry) -> Change:
    rows, columns = (slice(span.start, span.stop) for span in entry.window)
    replacement, factors, scale = change
    return Change(
        None if replacement is None else replacement.reshape(len(replacement), -1)[rows, columns],
        factors and (factors[0][rows], factors[1][:, columns]),
        scale,
    )


def _require_tied(embedding: Change, head: Change) -> None:
    def tensors_of(change: Change) -> list[Tensor]:
        return [each for each in (change.replacement, *(change.factors or ())) if each is not None]

    ours, theirs = tensors_of(embedding), tensors_of(head)
    if embedding.scale != head.scale or len(ours) != len(theirs) or not all(map(torch.equal, ours, theirs)):
        raise WeightUpdateError(
            f"the adapter does not change {EMBEDDING!r} and {LM_HEAD!r} alike, but this engine's model ties them "
            "(tie_word_embeddings); set ensure_weight_tying=True, or launch from a checkpoint in which they are untied"
        )
