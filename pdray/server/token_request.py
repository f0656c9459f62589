"""The body of vLLM's `POST /inference/v1/generate`."""

from typing import Annotated, Any

from msgspec import structs

from pdray.client.prompts import is_batch
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.options import Options
from pdray.server.fields import Body, parse
from pdray.server.http import like
from pdray.server.openai_requests import OUR_NAMES, Completion, SamplingFields, StreamOptions
from pdray.server.shapes import Integer, TokenIds


class TokenSampling(SamplingFields):
    logprobs: Integer = None

    hints = (
        *("output_kind", "detokenize", "flat_logprobs", "skip_clone", "stream_interval"),
        *("return_token_ids", "routed_experts_prompt_start"),  # prime-rl sends these; vLLM needs a flag for the second
    )
    unsupported = (
        *("bad_words", "allowed_token_ids", "extra_args", "thinking_token_budget"),
        *("logprob_token_ids", "prompt_logprob_token_ids", "prompt_logprob_start", "skip_reading_prefix_cache"),
        *("repetition_detection", "trace_decode_token_ids", "watermarking"),
    )
    equivalents = OUR_NAMES | {
        "logprob_token_ids": "token_ids_logprob in /generate",
        "prompt_logprob_token_ids": "token_ids_logprob in /generate",
        "prompt_logprob_start": "logprob_start_len in /generate",
        "skip_reading_prefix_cache": "a new cache_salt",
    }


class TokenCompletion(Completion):
    return_sampling_mask: bool | None = None

    def options(self, rid: str) -> Options:
        options = super().options(rid)
        options["return_sampling_mask"] = bool(self.return_sampling_mask)
        return options


class TokenRequest(Body):
    token_ids: TokenIds
    sampling_params: Annotated[dict[str, Any], like(TokenSampling)] = {}
    model: str | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_sampling_mask: bool | None = None  # by default, the engine's setting
    wait_for_room: bool = False
    priority: Integer = None

    # These are only for text. A grammar here applies from the first token.
    hints = ("token_offsets", "parse_context", "reasoning_ended", "reasoning_parser_kwargs")
    unsupported = ("features", "content_parts", "kv_transfer_params", "ec_transfer_params")
    harmless = {"output_mode": ("tokens",)}
    equivalents = {name: f"sampling_params.{name}" for name in TokenSampling.__struct_fields__} | {
        "prompt": "token_ids",
        "input_ids": "token_ids",
        "output_mode": "/v1/completions or /v1/chat/completions for text",
    }

    def as_completion(self) -> TokenCompletion:
        """It asks for what a completion of one prompt would."""
        fields = structs.asdict(self)
        prompt, sampling = fields.pop("token_ids"), parse(fields.pop("sampling_params"), TokenSampling)
        if not isinstance(prompt, list) or is_batch(prompt):
            raise InvalidRequestError(f"token_ids must be one list of token ids, not {quote(prompt)}")
        return TokenCompletion(prompt=prompt, **structs.asdict(sampling), **fields)
