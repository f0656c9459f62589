"""The layers that families are built from, as plain data. Their twins in `pdray/model/layers` compute them."""

from collections.abc import Iterator

from msgspec import Struct

from pdray.protocol.parameters import (
    Cut,
    ParameterSpec,
    Source,
    TensorSpec,
    owned,
    parameter,
    projection,
    row_slices,
    split,
    uncut,
)
from pdray.protocol.shard import Shard


class Layer(Struct, frozen=True, kw_only=True, tag=True):
    def parameters(self, block: str, hidden: Cut, shard: Shard) -> Iterator[ParameterSpec]:
        """`block` is the name of the block that it belongs to, and `hidden` is the model's width."""
        raise NotImplementedError

    def divides_among(self, tensor_ranks: int) -> bool:
        raise NotImplementedError

    def activations(self, hidden_size: int, shard: Shard) -> int:
        """An upper estimate of the values that a rank holds for each token while it runs the layer."""
        raise NotImplementedError


class Attention(Layer, frozen=True, kw_only=True):
    """Full causal attention. Its cache is pages of keys and values."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    rope: bool = True
    gated: bool = False  # each head of q_proj is followed by a gate for that head's output

    def parameters(self, block: str, hidden: Cut, shard: Shard) -> Iterator[ParameterSpec]:
        module, kv_heads = f"{block}.self_attn", shard.kv_heads(self.num_kv_heads)
        queries = split(self.num_heads, shard).times(self.head_dim)
        keys = Cut(kv_heads, self.num_kv_heads, self.num_kv_heads // len(kv_heads)).times(self.head_dim)
        if self.gated:
            yield from self._with_gates(module, "weight", keys, shard, hidden)
            if self.qkv_bias:
                yield from self._with_gates(module, "bias", keys, shard)
        else:
            outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            yield from projection(module, "qkv_proj", hidden, outputs, self.qkv_bias)
        if self.qk_norm:
            yield parameter(f"{module}.q_norm.weight", uncut(self.head_dim))
            yield parameter(f"{module}.k_norm.weight", uncut(self.head_dim))
        yield from projection(module, "o_proj", queries, {"o_proj": hidden}, self.output_bias)

    def divides_among(self, tensor_ranks: int) -> bool:
        shares_evenly = self.num_kv_heads % tensor_ranks == 0 or tensor_ranks % self.num_kv_heads == 0
        return shares_evenly and self.num_heads % tensor_ranks == 0

    def activations(self, hidden_size: int, shard: Shard) -> int:
        return 3 * ((1 + self.gated) * self.num_heads + 2 * self.num_kv_heads) * self.head_dim // shard.tensor_ranks

    def _with_gates(self, module: str, kind: str, keys: Cut, shard: Shard, *inputs: Cut) -> Iterator[ParameterSpec]:
        heads = range(self.num_heads)
        cuts = [owned(self.head_dim, head in shard.tensor_part(self.num_heads), shard.tensor_ranks) for head in heads]
        rows = {f"{part} {head}": cuts[head] for head in heads for part in ("query", "gate")}
        slices = list(row_slices(f"{module}.q_proj.{kind}", rows, *inputs).values())
        others = (TensorSpec(f"{module}.{part}.{kind}", (keys, *inputs)) for part in ("k_proj", "v_proj"))
        yield ParameterSpec(f"{module}.qkv_proj.{kind}", (*slices[::2], *others), quantizable=kind == "weight")
        yield ParameterSpec(f"{module}.gate_proj.{kind}", tuple(slices[1::2]), quantizable=kind == "weight")


class DeltaNet(Layer, frozen=True, kw_only=True):
    """The gated delta rule, after a short causal convolution. Its cache is one recurrent state for each sequence.

    Ranks divide the key heads, and consecutive value heads share one.
    """

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    interleaved: bool = False  # checkpoints have in_proj_qkvz and in_proj_ba, in order of key head

    @property
    def group_size(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def input_sizes(self) -> tuple[int, int]:
        """Of a token's Q, K, V and Z, and of its b and a, on all ranks together."""
        return 2 * (self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim), 2 * self.num_value_heads

    @property
    def state_cells(self) -> int:
        """For one key head: a matrix for each of its value heads, and then the convolution's latest inputs."""
        values = self.group_size * self.value_dim
        return self.key_dim * values + (self.conv_width - 1) * (2 * self.key_dim + values)

    def parameters(self, block: str, hidden: Cut, shard: Shard) -> Iterator[ParameterSpec]:
        module, heads = f"{block}.linear_attn", split(self.num_value_heads, shard)
        keys, values = split(self.num_key_heads, shard).times(self.key_dim), heads.times(self.value_dim)
        channels = {"q": keys, "k": keys, "v": values}
        if self.interleaved:
            qkvz = self._by_key_head(f"{module}.in_proj_qkvz.weight", channels | {"z": values}, hidden, shard)
            ba = self._by_key_head(f"{module}.in_proj_ba.weight", {"b": heads, "a": heads}, hidden, shard)
        else:
            z = TensorSpec(f"{module}.in_proj_z.weight", (values, hidden))
            qkvz = (*row_slices(f"{module}.in_proj_qkv.weight", channels, hidden).values(), z)
            ba = tuple(TensorSpec(f"{module}.in_proj_{part}.weight", (heads, hidden)) for part in "ba")
        yield ParameterSpec(f"{module}.in_proj_qkvz.weight", qkvz, quantizable=True)
        yield ParameterSpec(f"{module}.in_proj_ba.weight", ba)
        taps = row_slices(f"{module}.conv1d.weight", channels, uncut(1), uncut(self.conv_width))
        yield ParameterSpec(f"{module}.conv1d.weight", tuple(taps.values()))
        yield parameter(f"{module}.A_log", heads, dtype="float32")  # an error in these compounds with every token
        yield parameter(f"{module}.dt_bias", heads, dtype="float32")
        yield parameter(f"{module}.norm.weight", uncut(self.value_dim))
        yield from projection(module, "out_proj", values, {"out_proj": hidden}, bias=False)

    def divides_among(self, tensor_ranks: int) -> bool:
        return self.num_key_heads % tensor_ranks == 0

    def activations(self, hidden_size: int, shard: Shard) -> int:
        keys = 4 * self.num_key_heads + self.num_value_heads
        return (keys * self.key_dim + 8 * self.num_value_heads * self.value_dim) // shard.tensor_ranks

    def _by_key_head(self, name: str, parts: dict[str, Cut], hidden: Cut, shard: Shard) -> tuple[TensorSpec, ...]:
        """Sorts the rows by part, which is the order of the other layout."""
        heads, held = range(self.num_key_heads), shard.tensor_part(self.num_key_heads)
        rows = {
            f"{part} {head}": owned(cut.total // len(heads), head in held, shard.tensor_ranks)
            for head in heads
            for part, cut in parts.items()
        }
        slices = row_slices(name, rows, hidden)
        return tuple(slices[f"{part} {head}"] for part in parts for head in heads)


class Mlp(Layer, frozen=True, kw_only=True):
    """A SiLU-gated MLP."""

    size: int
    bias: bool = False
    name: str = "mlp"

    def parameters(self, block: str, hidden: Cut, shard: Shard) -> Iterator[ParameterSpec]:
        module, inner = f"{block}.{self.name}", split(self.size, shard)
        yield from projection(module, "gate_up_proj", hidden, {"gate_proj": inner, "up_proj": inner}, self.bias)
        yield from projection(module, "down_proj", inner, {"down_proj": hidden}, self.bias)

    def divides_among(self, tensor_ranks: int) -> bool:
        return True

    def activations(self, hidden_size: int, shard: Shard) -> int:
        return 4 * self.size // shard.tensor_ranks


class Experts(Layer, frozen=True, kw_only=True):
    """A mixture of MLPs, each held whole by one rank. Checkpoints may hold them one by one, or fused."""

    num_experts: int
    per_token: int
    size: int
    normalize: bool  # the chosen experts' weights sum to 1
    shared_size: int = 0  # of an expert that every token goes through, under a sigmoid gate

    @property
    def shared(self) -> Mlp | None:
        return Mlp(size=self.shared_size, name="mlp.shared_expert") if self.shared_size else None

    def parameters(self, block: str, hidden: Cut, shard: Shard) -> Iterator[ParameterSpec]:
        module = f"{block}.mlp.experts"
        yield parameter(f"{block}.mlp.gate.weight", uncut(self.num_experts), hidden)
        yield self._stack(module, "gate_up_proj", ["gate_proj", "up_proj"], self.size, hidden.total, shard)
        yield self._stack(module, "down_proj", ["down_proj"], hidden.total, self.size, shard)
        if self.shared:
            yield from self.shared.parameters(block, hidden, shard)
            yield parameter(f"{block}.mlp.shared_expert_gate.weight", uncut(1), hidden)

    def divides_among(self, tensor_ranks: int) -> bool:
        return self.num_experts % tensor_ranks == 0

    def activations(self, hidden_size: int, shard: Shard) -> int:
        # A data-parallel rank has room for the case that all ranks' tokens choose only its experts.
        routed = self.per_token * (3 * self.size + hidden_size) + 4 * hidden_size
        shared = self.shared.activations(hidden_size, shard) if self.shared else 0
        return routed * (shard.num_ranks if shard.data_parallel else 1) + shared

    def _stack(self, module: str, name: str, parts: list[str], rows: int, columns: int, shard: Shard) -> ParameterSpec:
        fused, shape = f"{module}.{name}", (self.num_experts, len(parts) * rows, columns)
        held, inputs = shard.experts(self.num_experts), uncut(columns)
        tensors = tuple(
            TensorSpec(
                f"{module}.{expert}.{part}.weight",
                (owned(rows, expert in held, shard.num_ranks), inputs),
                Source(fused, shape, (expert, slice(place * rows, (place + 1) * rows))),
            )
            for expert in range(self.num_experts)
            for place, part in enumerate(parts)
        )
        return ParameterSpec(fused, tensors, stack=len(held), quantizable=True)


class Block(Struct, frozen=True):
    """Two layers, each of which reads the normed residual stream and adds to it."""

    mixer: Attention | DeltaNet
    mlp: Mlp | Experts

    def parameters(self, name: str, hidden: Cut, shard: Shard) -> Iterator[ParameterSpec]:
        yield parameter(f"{name}.input_layernorm.weight", hidden)
        yield from self.mixer.parameters(name, hidden, shard)
        yield parameter(f"{name}.post_attention_layernorm.weight", hidden)
        yield from self.mlp.parameters(name, hidden, shard)
