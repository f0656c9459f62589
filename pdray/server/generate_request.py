"""The body of `POST /generate`, in SGLang's dialect."""

from dataclasses import fields
from typing import Any, cast

from pdray.client.prompts import is_batch
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.options import Options
from pdray.protocol.params import SamplingParams
from pdray.server.fields import Body
from pdray.server.mask_fields import NO_REPLAY, TopPReplay
from pdray.server.shapes import Integer, Number, Sampling, Texts, TokenBatch, TokenIds


class Generate(Body):
    text: Texts = None
    input_ids: TokenBatch = None
    sampling_params: Sampling = None
    add_special_tokens: bool = True
    return_logprob: bool = False
    logprob_start_len: Integer = None
    top_logprobs_num: Integer = None
    token_ids_logprob: TokenIds = None
    return_sampling_mask: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Integer = None
    routed_dp_rank: Integer = None
    data_parallel_rank: Integer = None  # sglang-router's name for it
    stream: bool = False
    rid: Texts = None
    cache_salt: Texts = None
    extra_key: Texts = None
    lora_path: Texts = None
    timeout: Number = None
    wait_for_room: bool = False
    priority: Integer = None

    hints = (
        *("model", "log_metrics", "disagg_prefill_dp_rank", "routing_key", "kv_router_hint"),
        *("session_id", "conversation_id", "custom_labels", "external_trace_header", "received_time"),
    )
    unsupported = (
        *("image_data", "video_data", "audio_data", "modalities", "use_audio_in_video", "input_embeds", "mm_hashes"),
        *("lora_id", "session_params", "custom_logit_processor", "background", "require_reasoning"),
        *("return_text_in_logprobs", "return_hidden_states", "return_indexer_topk", "no_logs"),
        *("return_flat_raw_top_logprobs", "return_flat_raw_top_logprobs_b64", "return_prompt_token_ids"),
        *("return_flat_raw_sampling_mask", "return_flat_raw_sampling_mask_b64"),
        *("return_bytes", "return_entropy", "token_ids_logprob_positions", "max_thinking_tokens"),
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
    )
    harmless = {"sampling_logprobs_mode": ("selected",)}
    equivalents = {field.name: f"sampling_params.{field.name}" for field in fields(SamplingParams)} | {
        "prompt": "text or input_ids",
        "inputs": "text",
        "messages": "/v1/chat/completions",
        "parameters": "sampling_params",
        "max_tokens": "sampling_params.max_new_tokens",
        "min_tokens": "sampling_params.min_new_tokens",
        "seed": "sampling_params.sampling_seed",
        "do_sample": "sampling_params.temperature, where 0 is greedy",
        "logprobs": "return_logprob and top_logprobs_num",
        "prompt_logprobs": "return_logprob and logprob_start_len",
        "request_id": "rid",
        "return_text_in_logprobs": "/detokenize",
        "return_prompt_token_ids": "/tokenize",
    }

    def __post_init__(self) -> None:
        for name, needed, idle in (
            ("logprob_start_len", "return_logprob", -1),
            ("top_logprobs_num", "return_logprob", 0),
            ("token_ids_logprob", "return_logprob", []),
            ("routed_experts_start_len", "return_routed_experts", 0),
        ):
            if getattr(self, name) not in (None, idle) and not getattr(self, needed):
                raise InvalidRequestError(f"{name} needs {needed} to be true")

    def prompts(self) -> Any:
        if (self.text is None) == (self.input_ids is None):
            raise InvalidRequestError("give exactly one of text and input_ids")
        if self.text is not None:
            if set(map(type, self.text if isinstance(self.text, list) else [self.text])) - {str}:
                raise InvalidRequestError(f"text must be a string or a list of strings, not {quote(self.text)}")
            return self.text
        # The validator checks each token id, but would take a string in a batch for text.
        ids = self.input_ids
        if not isinstance(ids, list) or (is_batch(ids) and str in map(type, ids)):
            raise InvalidRequestError(f"input_ids must be a list of token ids or of such lists, not {quote(ids)}")
        return ids

    def options(self, replay: TopPReplay = NO_REPLAY) -> Options:
        rank = self.data_parallel_rank if self.routed_dp_rank is None else self.routed_dp_rank
        named_alike = {name: getattr(self, name, None) for name in Options.__annotations__}
        masks = {"return_sampling_mask": self.return_sampling_mask or replay.with_masks}
        masks["truncated_logprobs"] = replay.truncated  # SGLang's own flag leaves logprobs as they are
        return cast(
            Options,
            named_alike | masks | {"cache_salt": self._salt(), "routed_dp_rank": rank, "lora_path": self._adapter()},
        )

    def _adapter(self) -> Any:
        """SGLang takes one for each prompt."""
        names = self.lora_path if isinstance(self.lora_path, list) else [self.lora_path]
        if any((name or None) != (names[0] or None) for name in names):
            raise InvalidRequestError("lora_path must be the same for every prompt, as only one adapter is served")
        return (names[0] or None) if names else None

    def _salt(self) -> Any:
        """Either field names a namespace in the prefix cache, and the two together name another."""
        if not (self.cache_salt and self.extra_key):
            return self.cache_salt or self.extra_key
        if not (isinstance(self.cache_salt, str) and isinstance(self.extra_key, str)):
            raise InvalidRequestError("given together, cache_salt and extra_key must each be a string")
        return repr((self.cache_salt, self.extra_key))
