"""The bodies of OpenAI's requests, with vLLM's common extras."""

from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import Struct

from pdray.client.prompts import Options
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.server.http import refuse_unknown, typed
from pdray.server.shapes import Biases, Flag, Integer, Number, Prompts, Texts, TokenIds

_HINTS = (
    *("user", "metadata", "priority", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls"),
    *("separate_reasoning", "stream_reasoning"),  # sglang-router adds these to every request
)
_LACKING = (
    *("tools", "tool_choice", "functions", "function_call", "response_format", "structured_outputs", "guided_json"),
    *("guided_regex", "guided_choice", "guided_grammar", "suffix", "best_of", "use_beam_search", "audio", "modalities"),
    *("prediction", "reasoning_effort", "web_search_options", "store", "prompt_logprobs", "chat_template"),
)
_HARMLESS = {
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "best_of": (1,),
    "modalities": (["text"],),
}
_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "n", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
OUR_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class GenerationBody(Struct, kw_only=True):
    model: str | None = None
    max_tokens: Integer = None
    min_tokens: Integer = None
    temperature: Number = None
    top_p: Number = None
    top_k: Integer = None
    min_p: Number = None
    n: Integer = None
    seed: Integer = None
    stop: Texts = None
    stop_token_ids: TokenIds = None
    include_stop_str_in_output: Flag = None
    ignore_eos: Flag = None
    logit_bias: Biases = None
    frequency_penalty: Number = None
    presence_penalty: Number = None
    repetition_penalty: Number = None
    skip_special_tokens: Flag = None
    spaces_between_special_tokens: Flag = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    request_id: str | None = None
    cache_salt: str | None = None

    def sampling_params(self, default_max_tokens: int) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in _SAME_NAME}
        params |= {ours: getattr(self, theirs) for ours, theirs in OUR_NAMES.items()}
        params["no_stop_trim"] = self.include_stop_str_in_output
        if self.max_tokens is None:
            params["max_new_tokens"] = default_max_tokens
        return params

    def options(self, rid: str) -> Options:
        return Options(rid=rid, cache_salt=self.cache_salt, wait_for_room=False)


class Completion(GenerationBody):
    prompt: Prompts
    logprobs: Integer = None
    echo: bool = False
    add_special_tokens: bool = True


class Conversation(Struct, kw_only=True):
    messages: list[dict[str, Any]] = []
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}


class ChatCompletion(GenerationBody):
    messages: list[dict[str, Any]]
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    max_completion_tokens: Integer = None
    logprobs: bool = False
    top_logprobs: Integer = None

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens


class Tokenize(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Detokenize(Struct):
    tokens: TokenIds
    model: str | None = None


B = TypeVar("B", bound=Struct)


def parse(fields: Mapping[str, Any], shape: type[B]) -> B:
    asked = {name: value for name, value in fields.items() if value not in _HARMLESS.get(name, ())}
    if fields.get("prompt_logprobs") == 0:  # to vLLM, this asks for the prompt's own
        raise InvalidRequestError("prompt_logprobs is not supported; use echo with logprobs")
    refuse_unknown(asked, (*shape.__struct_fields__, *_HINTS), _LACKING)
    return typed(fields, shape)


def plain_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Templates expect each message's content as one string."""
    if not messages:
        raise InvalidRequestError("messages is empty; it needs at least 1 message")
    plain = []
    for index, message in enumerate(messages):
        if not isinstance(message.get("role"), str):
            raise InvalidRequestError(f"messages[{index}].role must be a string")
        plain.append(message | {"content": _text_of(message.get("content") or "", f"messages[{index}].content")})
    return plain


def _text_of(content: object, field: str) -> str:
    match content:
        case str():
            return content
        case list():
            return "\n".join(_text_of_part(part, field) for part in content)
    raise InvalidRequestError(f"{field} must be a string or a list of parts, not {quote(content)}")


def _text_of_part(part: object, field: str) -> str:
    match part:
        case {"type": "text", "text": str() as text}:
            return text
    kind = part.get("type") if isinstance(part, dict) else part
    raise InvalidRequestError(f"{field} may hold only parts of type 'text' with their text, not {quote(kind)}")
