"""Where each of a model's Hugging Face tensors lies in one flat buffer."""

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from pdray.protocol.errors import WeightUpdateError, quote
from pdray.protocol.model_spec import ModelSpec

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
ALIGNMENT = 128  # elements

_Shapes = dict[str, tuple[int, ...]]


class Entry(Struct, frozen=True):
    """One Hugging Face tensor. `offset` and `numel` count elements."""

    name: str
    shape: tuple[int, ...]
    offset: int
    numel: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + self.numel)


class Parameter(Entry, frozen=True):
    """One tensor that the decoder computes with: adjacent entries, joined along their first axis."""

    parts: tuple[Entry, ...]


class WeightLayout:
    """The same for every process that has the same spec, whatever the dtype or device."""

    def __init__(self, spec: ModelSpec) -> None:
        self.entries: dict[str, Entry] = {}
        self.parameters: dict[str, Parameter] = {}
        self.numel = 0
        for name, shapes in _parameters(spec):
            self._append(name, shapes)

    def find(self, name: str) -> Entry | None:
        """The entry of that name, or None for a tensor that checkpoints hold but the decoder ignores."""
        if name in self.entries:
            return self.entries[name]
        if name == LM_HEAD or name.endswith(".rotary_emb.inv_freq"):
            return None
        (nearest,) = difflib.get_close_matches(name[:200], self.entries, n=1, cutoff=0)
        raise WeightUpdateError(f"the model has no tensor {quote(name)}; the nearest name is {nearest!r}")

    def locate(self, name: str, shape: Sequence[int]) -> Entry | None:
        """Like `find`, for a tensor whose shape must match too."""
        entry = self.find(name)
        expected = self.entries[EMBEDDING] if name == LM_HEAD else entry
        if expected is not None and tuple(shape) != expected.shape:
            raise WeightUpdateError(
                f"tensor {name!r} has shape {quote(tuple(shape))} but the model's is {expected.shape}"
            )
        return entry

    def missing(self, names: Iterable[str]) -> list[str]:
        present = set(names)
        return [name for name in self.entries if name not in present]

    def _append(self, name: str, shapes: _Shapes) -> None:
        start = end = -(-self.numel // ALIGNMENT) * ALIGNMENT
        for part, shape in shapes.items():
            self.entries[part] = Entry(part, shape, end, math.prod(shape))
            end += math.prod(shape)
        parts = tuple(self.entries[part] for part in shapes)
        joined = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        self.parameters[name] = Parameter(name, joined, start, end - start, parts)
        self.numel = end


def _parameters(spec: ModelSpec) -> Iterator[tuple[str, _Shapes]]:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    gate_up = {"gate_proj": inner, "up_proj": inner}

    yield _unfused(EMBEDDING, spec.vocab_size, hidden)
    for index in range(spec.num_layers):
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        yield _unfused(f"{layer}.input_layernorm.weight", hidden)
        yield from _projection(attention, "qkv_proj", hidden, qkv, spec.qkv_bias)
        if spec.qk_norm:
            yield _unfused(f"{attention}.q_norm.weight", spec.head_dim)
            yield _unfused(f"{attention}.k_norm.weight", spec.head_dim)
        yield from _projection(attention, "o_proj", queries, {"o_proj": hidden}, spec.output_bias)
        yield _unfused(f"{layer}.post_attention_layernorm.weight", hidden)
        yield from _projection(mlp, "gate_up_proj", hidden, gate_up, spec.mlp_bias)
        yield from _projection(mlp, "down_proj", inner, {"down_proj": hidden}, spec.mlp_bias)
    yield _unfused("model.norm.weight", hidden)
    if not spec.tied_embeddings:
        yield _unfused(LM_HEAD, spec.vocab_size, hidden)


def _unfused(name: str, *shape: int) -> tuple[str, _Shapes]:
    return name, {name: shape}


def _projection(
    module: str, name: str, inputs: int, outputs: dict[str, int], bias: bool
) -> Iterator[tuple[str, _Shapes]]:
    yield f"{module}.{name}.weight", {f"{module}.{part}.weight": (n, inputs) for part, n in outputs.items()}
    if bias:
        yield f"{module}.{name}.bias", {f"{module}.{part}.bias": (n,) for part, n in outputs.items()}
