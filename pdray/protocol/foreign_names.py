"""What to tell someone who types a name from vLLM, SGLang, OpenAI or transformers."""

from collections.abc import Mapping


def _ours(names: Mapping[str, str]) -> dict[str, str]:
    return {theirs: f"did you mean {ours!r}?" for ours, listed in names.items() for theirs in listed.split()}


def _lacking(feature: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), f"pdray has no {feature}")


_SAMPLING = {
    "max_new_tokens": "max_tokens max_completion_tokens max_length",
    "min_new_tokens": "min_tokens min_length",
    "sampling_seed": "seed random_seed generator",
    "n": "num_return_sequences best_of",
    "stop": "stop_strings stop_sequences",
    "stop_token_ids": "eos_token_id",
    "no_stop_trim": "include_stop_str_in_output",
    "logit_bias": "sequence_bias suppress_tokens bad_words bad_words_ids allowed_token_ids",
    "json_schema": "json guided_json response_format",
    "regex": "guided_regex",
    "choices": "choice guided_choice",
    "ebnf": "grammar guided_grammar structural_tag",
}
SAMPLING_EQUIVALENTS = {theirs: ours for ours, listed in _SAMPLING.items() for theirs in listed.split()}

_LOGPROBS = "each token's logprob is always returned; for the likeliest tokens, give the call 'top_logprobs_num'"

_ANYWHERE = {
    **dict.fromkeys(("logprobs", "top_logprobs", "return_logprob", "output_scores", "output_logits"), _LOGPROBS),
    "prompt_logprobs": "give the call 'logprob_start_len' of 0, and 'top_logprobs_num' for the likeliest tokens",
    "logprob_token_ids": "give the call 'token_ids_logprob'",
    "do_sample": "it samples unless 'temperature' is 0",
    "detokenize": "a result always has both 'text' and 'token_ids'",
    **dict.fromkeys(("pad_token_id", "attention_mask"), "prompts are never padded, so leave it out"),
    **_lacking("beam search", "num_beams use_beam_search length_penalty early_stopping"),
    **dict.fromkeys(
        ("guided_decoding", "structured_outputs"), "give the sampling parameter json_schema, regex, choices or ebnf"
    ),
    **_lacking("custom logits processors", "logits_processor logits_processors custom_logit_processor"),
    "lora_request": "give update_weights the PEFT model, and every request then gets its adapter",
    **_lacking("input but text", "image_data audio_data video_data multi_modal_data"),
}

SAMPLING_HINTS = _ours(_SAMPLING) | _ANYWHERE

OPTION_HINTS = {
    **_ours({"rid": "request_id", "cache_salt": "extra_key", "routed_dp_rank": "data_parallel_rank"}),
    **_ours({"params": "sampling_params generation_config", "timeout": "max_time"}),
    **_ours({"prompts": "prompt text inputs input_ids prompt_token_ids"}),
    **dict.fromkeys(("stream", "streamer"), "to stream, call 'stream' in place of 'generate'"),
    "use_tqdm": "a slow batch shows its progress on a terminal, so leave it out",
    **_ANYWHERE,
}

PAUSE_MODE_HINTS = _ours({"in_place": "keep", "drain": "wait"})

METHOD_HINTS = _ours(
    {
        "aio.generate": "async_generate generate_async",
        "aio.stream": "stream_async",
        "close": "shutdown",
        "abort": "abort_request",
        "continue_generation": "resume_generation",
        "flush_cache": "reset_prefix_cache",
        "update_weights": "update_weights_from_tensor load_weights",
        "rename_weights": "update_weight_version",
        "sleep": "release_memory_occupation release_kv_cache_memory",
        "wake_up": "resume_memory_occupation wake",
        "status": "get_server_info",
    }
)
