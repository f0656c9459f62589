"""Tells a user of vLLM or SGLang what pdray calls the setting that they typed."""

import difflib
from collections.abc import Collection

from pdray.protocol.errors import quote

# By our name: theirs, and how the meaning differs, if it does.
_EQUIVALENTS = {
    "model": ("model_path model_name", ""),
    "context_length": ("max_model_len max_seq_len max_context_length", ""),
    "tp": ("tensor_parallel_size tp_size tensor_model_parallel_size", ""),
    "decode": ("data_parallel_size dp_size dp", "the number of decode nodes, each a replica"),
    "dp_attention": ("enable_dp_attention enable_expert_parallel expert_parallel_size ep_size ep", "a number of ranks"),
    "prefill": ("disaggregation_mode kv_transfer_config", "the number of prefill nodes; one launch starts both kinds"),
    "kv_tokens": (
        "max_total_tokens kv_cache_memory_bytes num_gpu_blocks_override",
        "the size of each node's KV pool, in tokens",
    ),
    "memory_fraction": ("gpu_memory_utilization mem_fraction_static", "of each GPU, for all that its nodes hold"),
    "park_weights": ("enable_weights_cpu_backup", ""),
    "gpu_ids": ("base_gpu_id gpu_id_step", "a list of the GPUs to use"),
    "host_cache_tokens": (
        "swap_space kv_offloading_size enable_hierarchical_cache hicache_ratio hicache_size",
        "the size of each pool's cache in host memory, in tokens",
    ),
    "recurrent_states": ("max_mamba_cache_size mamba_full_memory_ratio", "a number of states"),
    "chunk_tokens": ("max_num_batched_tokens chunked_prefill_size max_prefill_tokens", ""),
    "max_running_requests": ("max_num_seqs", ""),
    "dtype": ("torch_dtype", ""),
    "logits_dtype": ("enable_fp32_lm_head", "a type, such as float32"),
    "deterministic": ("enable_deterministic_inference batch_invariant", ""),
    "speculation": (
        "speculative_config speculative_algorithm speculative_draft_model_path speculative_num_draft_tokens",
        "true or false, and needs no draft model",
    ),
    "overlap": ("async_scheduling disable_overlap_schedule", "true or false"),
    "node_timeout": ("watchdog_timeout", ""),
    "gateways": ("api_server_count tokenizer_worker_num", ""),
    "tool_format": ("tool_call_parser", "one of hermes, qwen3_xml and llama3, which by default follows the template"),
    "separate_reasoning": ("reasoning_parser", "true or false"),
    "admin_key": ("admin_api_key", ""),
    "revision": ("tokenizer_revision", "which holds for the tokenizer too"),
    "address": ("nnodes node_rank dist_init_addr distributed_executor_backend", "the Ray cluster to run on"),
}
_WITHOUT_EQUIVALENT = {
    "prefixes are always cached; a request's cache_salt keeps it apart": "enable_prefix_caching disable_radix_cache",
    "prefill is always chunked, by chunk_tokens": "enable_chunked_prefill enable_mixed_chunk",
    "it runs no code from a checkpoint": "trust_remote_code",
    "it reads safetensors; with load_weights off, it reads no weights": "load_format",
    "it uses the model's own tokenizer, and takes token ids too": "tokenizer tokenizer_path tokenizer_mode "
    "skip_tokenizer_init",
    "it reads the model's config.json as it is": "hf_overrides json_model_override_args rope_scaling",
    "set HF_HOME to choose where models are downloaded": "download_dir",
    "give each request a seed": "seed random_seed",
    "it chooses its kernels and CUDA graphs itself": "enforce_eager disable_cuda_graph cuda_graph_max_bs "
    "compilation_config enable_torch_compile attention_backend sampling_backend disable_custom_all_reduce",
    "pages have a fixed size": "block_size page_size",
    "metrics are always on": "enable_metrics disable_log_stats enable_prompt_tokens_details enable_cache_report",
    "it logs through Python's logging, and not each request": "log_level log_requests disable_log_requests",
    "KV is kept in dtype": "kv_cache_dtype",
    "weights are kept on the device": "cpu_offload_gb",
    "it has no pipeline parallelism; see tp": "pipeline_parallel_size pp_size pp",
    "an update can always bring one adapter": "lora_paths lora_modules max_lora_rank max_loras",
    "it can always sleep": "enable_sleep_mode enable_memory_saver",
    "it parses the calls of any chat that has tools": "enable_auto_tool_choice",
}
_HINTS = {name: (ours, note) for ours, (theirs, note) in _EQUIVALENTS.items() for name in theirs.split()} | {
    name: ("", reason) for reason, theirs in _WITHOUT_EQUIVALENT.items() for name in theirs.split()
}


def unknown_setting(typed: str, known: Collection[str], *, as_flag: bool = False) -> str:
    """A message for a name that is not among `known`. Both ours and theirs may have been misspelt."""
    name = typed[:100].lower().lstrip("-").replace("-", "_")
    nearest = next(iter(difflib.get_close_matches(name.removeprefix("no_"), [*known, *_HINTS], n=1, cutoff=0.75)), "")
    ours, note = _HINTS.get(nearest, (nearest, ""))
    spelt = repr(f"--{ours.replace('_', '-')}" if as_flag else ours)
    if not nearest:
        hint = "`pdray serve --help` lists them"
    elif not ours:
        hint = f"pdray has no equivalent of {nearest}: {note}"
    elif as_flag and ours == "model":
        hint = "the model needs no flag: pdray serve MODEL"
    elif nearest in known:
        hint = f"did you mean {spelt}?"
    else:
        hint = f"pdray's equivalent is {spelt}" + (f", {note}" if note else "")
    return f"unknown {'flag' if as_flag else 'setting'} {quote(typed)}; {hint}"
