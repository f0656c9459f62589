"""Which numbers of ranks a model can be divided among."""

from pdray.protocol.errors import LaunchError
from pdray.protocol.layers import Layer
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.settings import Settings


def require_fit(spec: ModelSpec, settings: Settings) -> None:
    sizes = {"decode_tp" if settings.decode_tp else "tp": settings.decode_tp or settings.tp}
    sizes["prefill_tp" if settings.prefill_tp else "tp"] = settings.prefill_tp or settings.tp
    for name, size in sizes.items():
        if size > 1 and settings.dp_attention > 1:
            raise LaunchError(f"{name} and dp_attention cannot both be above 1; choose one way to divide a node")
        if size not in (fitting := _tensor_sizes(spec)):
            states = f", {spec.num_state_heads} linear key heads" if spec.num_state_heads else ""
            experts = f" and {spec.num_experts} experts" if spec.num_experts else ""
            raise LaunchError(
                f"{name} cannot be {size} for a model with {spec.num_heads} heads ({spec.num_kv_heads} of KV)"
                f"{states}{experts}; choose from {_listed(fitting)}"
            )
    if settings.dp_attention > 1 and not spec.num_experts:
        raise LaunchError(
            f"dp_attention needs a model with experts, and {spec.architecture} has none; add nodes instead"
        )
    for name in ("recurrent_states", "host_cache_states"):
        if getattr(settings, name) and not spec.num_state_heads:
            raise LaunchError(f"{name} needs a model with recurrent layers, and {spec.architecture} has none")
    if spec.num_experts % settings.dp_attention:
        raise LaunchError(
            f"dp_attention cannot be {settings.dp_attention} for a model with {spec.num_experts} experts; "
            f"choose from {_listed(_divisors(spec.num_experts))}"
        )


def _tensor_sizes(spec: ModelSpec) -> list[int]:
    layers = set(spec.layers(Layer))
    return [size for size in _divisors(spec.num_heads) if all(layer.divides_among(size) for layer in layers)]


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes))
