"""Which part of each Hugging Face tensor a rank holds, and where that lies in one flat buffer."""

import difflib
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.shard import WHOLE, Shard

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
ALIGNMENT = 128  # elements
# Tables that older versions of transformers saved, and the value head that PPO trainers put beside the policy.
_UNUSED = re.compile(r"(.+\.)?rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|v_head\..+")

Shape = tuple[int, ...]
Index = tuple[int | slice, ...]


class Window(NamedTuple):
    """A rectangle of a tensor. A vector counts as one column."""

    rows: range
    columns: range

    def overlap(self, other: "Window") -> "Window":
        return Window(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(self, other, strict=True)))

    def within(self, outer: "Window") -> tuple[slice, slice]:
        """Picks this window's values out of those of one that contains it."""
        rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(self, outer, strict=True))
        return rows, columns


class Extent(Struct, frozen=True):
    """A tensor in the flat buffer. `offset` and `numel` count elements."""

    name: str
    shape: Shape
    offset: int
    numel: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.numel)


class Entry(Extent, frozen=True):
    """What this rank holds of one Hugging Face tensor."""

    window: Window
    copies: int  # this many neighbouring ranks hold the same window


class Parameter(Extent, frozen=True):
    """One tensor that the decoder computes with, made of adjacent entries."""

    parts: tuple[Entry, ...]


class _Cut(NamedTuple):
    """A rank's part of an axis."""

    held: range
    total: int
    ways: int  # different parts among all ranks


class WeightLayout:
    """The same for every process that has the same spec and shard, whatever the dtype or device.

    Experts have a name each. A name for a whole layer's experts, fused, stands for all of those.
    """

    def __init__(self, spec: ModelSpec, shard: Shard = WHOLE) -> None:
        self.spec, self.shard = spec, shard
        self.shapes: dict[str, Shape] = {}  # of the whole model, whereas entries are only those that are held
        self.entries: dict[str, Entry] = {}
        self.parameters: dict[str, Parameter] = {}
        self.numel = 0
        self._fused: dict[str, tuple[Shape, dict[str, Index]]] = {}

        hidden, vocabulary = _uncut(spec.hidden_size), self._cut(spec.vocab_size)
        self._add(EMBEDDING, {EMBEDDING: (vocabulary, hidden)})
        for index in range(spec.num_layers):
            layer = f"model.layers.{index}"
            self._add_norm(f"{layer}.input_layernorm", spec.hidden_size)
            self._add_attention(f"{layer}.self_attn")
            self._add_norm(f"{layer}.post_attention_layernorm", spec.hidden_size)
            (self._add_experts if index in spec.expert_layers else self._add_mlp)(f"{layer}.mlp")
        self._add_norm("model.norm", spec.hidden_size)
        if not spec.tied_embeddings:
            self._add(LM_HEAD, {LM_HEAD: (vocabulary, hidden)})

    def expand(self, name: str) -> dict[str, Index]:
        """The tensors that a name stands for, each with its index: none if checkpoints hold it for no use here."""
        if name in self.shapes:
            return {name: ()}
        if name in self._fused:
            return self._fused[name][1]
        if name == LM_HEAD or _UNUSED.fullmatch(name):
            return {}
        (nearest,) = difflib.get_close_matches(name[:200], [*self.shapes, *self._fused], n=1, cutoff=0)
        raise WeightUpdateError(f"the model has no tensor {quote(name)}; the nearest name is {nearest!r}")

    def locate(self, name: str, shape: Sequence[int]) -> dict[str, Index]:
        """Like `expand`, for a tensor whose shape must match too."""
        parts = self.expand(name)
        expected = self.shapes.get(EMBEDDING if name == LM_HEAD else name)
        if name in self._fused:
            expected = self._fused[name][0]
        if expected is not None and tuple(shape) != expected:
            raise WeightUpdateError(f"tensor {name!r} has shape {quote(tuple(shape))} but the model's is {expected}")
        return parts

    def missing(self, names: Iterable[str]) -> list[str]:
        present = {part for name in names for part in self.expand(name)}
        return [name for name in self.shapes if name not in present]

    def whole(self, name: str) -> Window:
        shape = self.shapes[name]
        return Window(range(shape[0]), range(math.prod(shape[1:])))

    def _add_attention(self, module: str) -> None:
        spec = self.spec
        hidden, queries = _uncut(spec.hidden_size), self._cut(spec.num_heads * spec.head_dim)
        heads = self.shard.kv_heads(spec.num_kv_heads)
        key_rows = range(heads.start * spec.head_dim, heads.stop * spec.head_dim)
        keys = _Cut(key_rows, spec.num_kv_heads * spec.head_dim, spec.num_kv_heads // len(heads))
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._add_projection(module, "qkv_proj", hidden, qkv, spec.qkv_bias)
        if spec.qk_norm:
            self._add_norm(f"{module}.q_norm", spec.head_dim)
            self._add_norm(f"{module}.k_norm", spec.head_dim)
        self._add_projection(module, "o_proj", queries, {"o_proj": hidden}, spec.output_bias)

    def _add_mlp(self, module: str) -> None:
        hidden, inner = _uncut(self.spec.hidden_size), self._cut(self.spec.intermediate_size)
        self._add_projection(module, "gate_up_proj", hidden, {"gate_proj": inner, "up_proj": inner}, self.spec.mlp_bias)
        self._add_projection(module, "down_proj", inner, {"down_proj": hidden}, self.spec.mlp_bias)

    def _add_experts(self, module: str) -> None:
        hidden, inner = self.spec.hidden_size, self.spec.expert_size
        self._add_projection(module, "gate", _uncut(hidden), {"gate": _uncut(self.spec.num_experts)}, bias=False)
        self._add_stack(f"{module}.experts", "gate_up_proj", ["gate_proj", "up_proj"], inner, hidden)
        self._add_stack(f"{module}.experts", "down_proj", ["down_proj"], hidden, inner)

    def _add_stack(self, module: str, name: str, projections: list[str], rows: int, columns: int) -> None:
        total, held = self.spec.num_experts, self.shard.experts(self.spec.num_experts)
        indices: dict[str, Index] = {}
        parts: list[tuple[str, Shape, Window, int]] = []
        for expert in range(total):
            for place, projection in enumerate(projections):
                part = f"{module}.{expert}.{projection}.weight"
                self.shapes[part], indices[part] = (rows, columns), (expert, slice(place * rows, (place + 1) * rows))
                if expert in held:
                    parts.append((part, (rows, columns), self.whole(part), 1))
        self._fused[f"{module}.{name}"] = (total, len(projections) * rows, columns), indices
        self._append(f"{module}.{name}", (len(held), len(projections) * rows, columns), parts)

    def _add_norm(self, module: str, size: int) -> None:
        self._add(f"{module}.weight", {f"{module}.weight": (_uncut(size),)})

    def _add_projection(self, module: str, name: str, inputs: _Cut, outputs: dict[str, _Cut], bias: bool) -> None:
        self._add(
            f"{module}.{name}.weight", {f"{module}.{part}.weight": (cut, inputs) for part, cut in outputs.items()}
        )
        if bias:
            self._add(f"{module}.{name}.bias", {f"{module}.{part}.bias": (cut,) for part, cut in outputs.items()})

    def _add(self, name: str, tensors: dict[str, tuple[_Cut, ...]]) -> None:
        """Adds a parameter that joins these tensors along their first axis."""
        parts = []
        for part, cuts in tensors.items():
            self.shapes[part], shape = tuple(cut.total for cut in cuts), tuple(len(cut.held) for cut in cuts)
            window = Window(cuts[0].held, cuts[1].held if len(cuts) > 1 else range(1))
            parts.append((part, shape, window, self.shard.num_ranks // math.prod(cut.ways for cut in cuts)))
        self._append(name, (sum(part[1][0] for part in parts), *shape[1:]), parts)

    def _append(self, name: str, joined: Shape, parts: list[tuple[str, Shape, Window, int]]) -> None:
        start = end = -(-self.numel // ALIGNMENT) * ALIGNMENT
        for part, shape, window, copies in parts:
            self.entries[part] = Entry(part, shape, end, math.prod(shape), window, copies)
            end += math.prod(shape)
        entries = tuple(self.entries[part[0]] for part in parts)
        self.parameters[name] = Parameter(name, joined, start, end - start, entries)
        self.numel = end

    def _cut(self, total: int) -> _Cut:
        return _Cut(self.shard.tensor_part(total), total, self.shard.tensor_ranks)


def _uncut(total: int) -> _Cut:
    return _Cut(range(total), total, 1)
