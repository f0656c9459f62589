"""Reads from a config which of a model's matrices are in FP8."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from pdray.protocol.errors import LaunchError, quote
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.quantization import FP8_BLOCK, matrix_of
from pdray.protocol.shard import WHOLE

# The first of each is what a config means if it leaves the key out.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "fmt": ("e4m3", "float8_e4m3fn", None),
    "weight_block_size": ([FP8_BLOCK, FP8_BLOCK],),
    "activation_scheme": ("dynamic",),
    "scale_fmt": ("float", None),
    "expert_dtype": ("fp8", None),
    "modules_to_convert": (None, []),
}


class _Exceptions(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None  # vLLM's name for them


def unsupported_quantization(given: dict[str, Any]) -> str | None:
    if (method := given.get("quant_method")) != "fp8":
        return f"weights quantised by {quote(method)} and not 'fp8' (quantization_config)"
    for key, values in _SUPPORTED.items():
        if (value := given.get(key, values[0])) not in values:
            return f"FP8 whose {key} is {quote(value)} and not {values[0]!r} (quantization_config)"
    return None


def fp8_parameters(spec: ModelSpec, given: dict[str, Any]) -> tuple[str, ...]:
    """Those that can be quantised, unless the config lists their modules."""
    try:
        listed = msgspec.convert(given, _Exceptions)
        kept = _KeptModules(listed.modules_to_not_convert or listed.ignored_layers or [], spec.other_prefixes)
    except (msgspec.ValidationError, re.error, RecursionError, OverflowError) as error:
        raise LaunchError(f"cannot read modules_to_not_convert in quantization_config: {error}") from None
    names = []
    for parameter in (each for each in spec.parameters(WHOLE) if each.quantizable):
        modules = [matrix_of(tensor)[0].removesuffix(".weight") for tensor in parameter.tensors]
        by_fate = {module in kept: module for module in modules}
        if len(by_fate) == 2:
            raise LaunchError(
                f"modules_to_not_convert lists {by_fate[True]!r} but not {by_fate[False]!r}, "
                "and pdray computes them as one product; list both or neither"
            )
        if False in by_fate:
            names.append(parameter.name)
    return tuple(names)


class _KeptModules:
    """As in transformers, an entry is a module's ending, or a pattern for it or for any module around it."""

    def __init__(self, entries: Sequence[str], other_prefixes: Sequence[str]) -> None:
        self._endings, self._prefixes = tuple(entries), ("model.", *other_prefixes)
        self._pattern = re.compile(rf"(?:{'|'.join(entries) or '(?!)'})(?:(?<=\.)|\.|$)")

    def __contains__(self, module: str) -> bool:
        spellings = (prefix + module.removeprefix("model.") for prefix in self._prefixes)
        return any(name.endswith(self._endings) or self._pattern.match(name) for name in spellings)
