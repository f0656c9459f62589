"""What a caller may ask of sampling."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pdray.protocol.errors import InvalidRequestError, unknown_name
from pdray.protocol.foreign_names import SAMPLING_HINTS
from pdray.protocol.options import Options

T = TypeVar("T")

_MISPLACED = dict.fromkeys(Options.__annotations__, "it belongs to the call, beside the sampling parameters")


def require_known(names: Iterable[object]) -> None:
    known = SamplingParams.__annotations__
    for name in names:
        if name not in known:
            raise InvalidRequestError(unknown_name("sampling parameter", name, known, SAMPLING_HINTS | _MISPLACED))


def _hinting(cls: type[T]) -> type[T]:
    """Python's own error for an unknown keyword would not say what ours is called."""
    init = cls.__init__

    @functools.wraps(init)
    def checked_init(*arguments: Any, **fields: Any) -> None:
        require_known(fields)
        init(*arguments, **fields)

    cls.__init__ = checked_init  # type: ignore[method-assign]
    return cls


@_hinting
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue a prompt. The names and defaults are SGLang's; `docs/python-api.md` gives the ranges."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    sampling_seed: int | None = None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None
    json_schema: Mapping[str, object] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    ebnf: str | None = None
    custom_params: Mapping[str, object] | None = None
