"""The names under which OpenAI's, vLLM's and SGLang's clients ask for structured output."""

from typing import Annotated, Any, NamedTuple

from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.grammar import GrammarField
from pdray.server.fields import B, Body, parse
from pdray.server.http import like

_Schema = Annotated[Any, like(dict[str, Any] | str)]
_Text = Annotated[Any, like(str)]
_Choices = Annotated[Any, like(list[str])]

_ANY_OBJECT = {"type": "object"}
_OFF: tuple[object, ...] = (None, "")  # as in Python; {} is the schema of any JSON

_TOP_LEVEL: dict[str, GrammarField] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "ebnf",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "ebnf",
}
_NESTED: dict[str, GrammarField] = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "ebnf"}


class _Asked(NamedTuple):
    theirs: str
    ours: GrammarField
    value: object


class StructuredOutputs(Body):
    json: _Schema = None
    regex: _Text = None
    choice: _Choices = None
    grammar: _Text = None
    json_object: bool = False

    hints = ("_backend", "_backend_was_auto")  # vLLM's own record has these, and clients send it whole
    unsupported = ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties")
    equivalents = dict.fromkeys(("structural_tag", "whitespace_pattern", "disable_any_whitespace"), "grammar, in Lark")


class NamedSchema(Body):
    schema: _Schema = None

    hints = ("name", "description", "strict")  # every schema is enforced


class ResponseFormat(Body):
    type: str
    json_schema: Annotated[dict[str, Any] | None, like(NamedSchema)] = None


class GrammarFields(Body, kw_only=True):
    response_format: Annotated[dict[str, Any], like(ResponseFormat)] = {}
    structured_outputs: Annotated[dict[str, Any], like(StructuredOutputs)] = {}
    json_schema: _Schema = None
    regex: _Text = None
    ebnf: _Text = None
    guided_json: _Schema = None
    guided_regex: _Text = None
    guided_choice: _Choices = None
    guided_grammar: _Text = None

    def grammar_params(self) -> dict[str, Any]:
        return {each.ours: each.value for each in self._asked()}

    def grammar_names(self) -> dict[str, str]:
        """What the caller called each of those."""
        return {each.ours: each.theirs for each in self._asked()}

    def _asked(self) -> list[_Asked]:
        asked = [_Asked(theirs, ours, getattr(self, theirs)) for theirs, ours in _TOP_LEVEL.items()]
        if self.structured_outputs:
            nested = _parse_within("structured_outputs", self.structured_outputs, StructuredOutputs)
            asked += [
                _Asked(f"structured_outputs.{name}", ours, getattr(nested, name)) for name, ours in _NESTED.items()
            ]
            if nested.json_object:
                asked.append(_Asked("structured_outputs.json_object", "json_schema", _ANY_OBJECT))
        if self.response_format:
            asked.append(_Asked("response_format", "json_schema", _schema_of(self.response_format)))
        given = [each for each in asked if each.value not in _OFF]
        if len(given) > 1:
            names = " and ".join(each.theirs for each in given)
            raise InvalidRequestError(f"{names} each constrain the whole output; give only one")
        return given


def _schema_of(fields: dict[str, Any]) -> object:
    if (kind := fields.get("type")) not in ("text", "json_object", "json_schema"):
        raise InvalidRequestError(f"response_format.type must be text, json_object or json_schema, not {quote(kind)}")
    named = _parse_within("response_format", fields, ResponseFormat).json_schema
    if kind != "json_schema":
        if named:
            raise InvalidRequestError("response_format.json_schema needs the type json_schema")
        return _ANY_OBJECT if kind == "json_object" else None
    if (schema := _parse_within("response_format.json_schema", named or {}, NamedSchema).schema) in _OFF:
        raise InvalidRequestError("response_format of the type json_schema needs json_schema.schema")
    return schema


def _parse_within(name: str, fields: dict[str, Any], shape: type[B]) -> B:
    try:
        return parse(fields, shape)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"in {name}: {error}") from None
