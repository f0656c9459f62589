"""The bodies of OpenAI's requests, with vLLM's common extras."""

from typing import Annotated, Any

from msgspec import Struct

from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.options import Options
from pdray.server.fields import Body
from pdray.server.grammar_fields import GrammarFields
from pdray.server.http import like
from pdray.server.shapes import Biases, Flag, Integer, Number, Prompts, Texts, TokenIds

_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "n", "stop", "stop_token_ids", "ignore_eos", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
OUR_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_obfuscation: bool | None = None  # a hint: padding that no reader uses
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class SamplingFields(GrammarFields, kw_only=True):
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
    no_stop_trim: Flag = None  # SGLang's name for it
    ignore_eos: Flag = None
    logit_bias: Biases = None
    frequency_penalty: Number = None
    presence_penalty: Number = None
    repetition_penalty: Number = None
    skip_special_tokens: Flag = None
    spaces_between_special_tokens: Flag = None
    prompt_logprobs: Integer = None


class GenerationBody(SamplingFields, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = None
    cache_salt: str | None = None
    lora_path: str | None = None
    wait_for_room: bool = False
    priority: Integer = None

    hints = (
        *("user", "metadata", "service_tier", "safety_identifier", "session_id", "stream_interval"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("separate_reasoning", "stream_reasoning"),  # sglang-router adds these to every request
    )
    unsupported = (
        *("tools", "functions", "function_call", "audio", "prediction", "web_search_options", "store", "suffix"),
        *("reasoning_effort", "verbosity", "thinking_token_budget", "chat_template", "documents", "echo"),
        *("bad_words", "stop_regex", "custom_params", "custom_logit_processor", "vllm_xargs"),
        *("use_beam_search", "logprob_token_ids", "truncate_prompt_tokens", "prompt_embeds"),
        *("add_special_tokens", "moderation"),
        *("return_hidden_states", "return_routed_experts", "return_meta_info"),
        *("continue_final_message", "session_params", "kv_transfer_params", "allowed_token_ids"),
    )
    harmless = {
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "best_of": (1,),
        "length_penalty": (1,),
        "modalities": (["text"], []),
        "include_reasoning": (True,),
    }
    equivalents = OUR_NAMES | {
        "do_sample": "temperature, where 0 is greedy",
        "sampling_params": "its fields at the top of the body",
        "extra_body": "its fields at the top of the body",
        "input_ids": "prompt in /v1/completions",
        "return_logprob": "logprobs",
        "logprob_token_ids": "token_ids_logprob in /generate",
        "return_routed_experts": "/generate",
        "return_meta_info": "/generate",
        "best_of": "n",
        "functions": "tools",
        "function_call": "tool_choice",
        "rid": "request_id",
        "extra_key": "cache_salt",
    }

    def __post_init__(self) -> None:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot be streamed; leave out stream")

    def sampling_params(self, default_max_tokens: int) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in _SAME_NAME} | self.grammar_params()
        params |= {ours: getattr(self, theirs) for ours, theirs in OUR_NAMES.items()}
        params["no_stop_trim"] = self.include_stop_str_in_output or self.no_stop_trim
        if self.seed == -1:  # vLLM's way to ask for no seed
            params["sampling_seed"] = None
        if self.max_tokens is None:
            params["max_new_tokens"] = default_max_tokens
        return params

    def options(self, rid: str) -> Options:
        options = Options(
            rid=rid,
            cache_salt=self.cache_salt,
            lora_path=self.lora_path,
            wait_for_room=self.wait_for_room,
            priority=self.priority,
        )
        if self.prompt_logprobs is not None:
            options["logprob_start_len"], options["prompt_top_logprobs_num"] = 0, self.prompt_logprobs
        return options


class Completion(GenerationBody):
    prompt: Prompts
    logprobs: Integer = None
    echo: bool = False
    add_special_tokens: bool = True

    def options(self, rid: str) -> Options:
        options = super().options(rid)
        options["top_logprobs_num"], options["add_special_tokens"] = self.logprobs, self.add_special_tokens
        if self.echo and self.logprobs is not None:
            options["logprob_start_len"] = 0
        return options


class Conversation(Body, kw_only=True):
    messages: list[dict[str, Any]] = []
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Any] = []


class ChatCompletion(GenerationBody):
    messages: list[dict[str, Any]]
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Any] = []
    tool_choice: Annotated[Any, like(str | dict[str, Any])] = None
    parallel_tool_calls: bool = True
    max_completion_tokens: Integer = None
    logprobs: bool = False
    top_logprobs: Integer = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def options(self, rid: str) -> Options:
        options = super().options(rid)
        options["top_logprobs_num"] = self.top_logprobs
        return options


class Tokenize(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None  # true for a prompt
    return_token_strs: bool = False

    unsupported = ("chat_template",)
    equivalents = {"text": "prompt"}

    def __post_init__(self) -> None:
        if self.prompt is not None and (
            self.messages or self.tools or self.chat_template_kwargs or self.continue_final_message
        ):
            raise InvalidRequestError("give either prompt, or messages with their chat_template_kwargs")
        if self.prompt is None and self.add_special_tokens:
            raise InvalidRequestError("add_special_tokens cannot be true with messages, as their template adds them")


class Detokenize(Body):
    tokens: TokenIds
    model: str | None = None

    harmless = {"skip_special_tokens": (False,)}
    equivalents = dict.fromkeys(("input_ids", "token_ids"), "tokens")
