"""How the OpenAPI page shows the fields that only the validator checks."""

from dataclasses import fields
from typing import Annotated, Any

import msgspec

from pdray.protocol.params import SamplingParams
from pdray.server.http import like

_JSON_TYPES: dict[str, Any] = {
    "logit_bias": dict[str, float] | None,
    "custom_params": dict[str, Any] | None,
    "json_schema": dict[str, Any] | str | None,
}
_Sampling = msgspec.defstruct(
    "SamplingParams",
    [(field.name, _JSON_TYPES.get(field.name, field.type), field.default) for field in fields(SamplingParams)],
    forbid_unknown_fields=True,
)

Integer = Annotated[Any, like(int)]
Number = Annotated[Any, like(float)]
Flag = Annotated[Any, like(bool)]
Texts = Annotated[Any, like(str | list[str])]
TokenIds = Annotated[Any, like(list[int])]
TokenBatch = Annotated[Any, like(list[int | list[int]])]
Prompts = Annotated[Any, like(str | list[str | int | list[int]])]
Biases = Annotated[Any, like(dict[str, float])]
Sampling = Annotated[Any, like(_Sampling)]
