"""What a caller may ask of a call, besides sampling."""

from collections.abc import Sequence
from typing import TypedDict


class Options(TypedDict, total=False):
    """Like the sampling parameters, `rid` and `cache_salt` may be one for all prompts or a list of one for each."""

    rid: str | Sequence[str | None] | None  # a handle for `abort`
    cache_salt: str | Sequence[str | None] | None  # a namespace in the prefix cache
    add_special_tokens: bool  # to text, as the tokenizer does by default
    timeout: float | None  # seconds, not counting pauses, after which a sample is aborted
    wait_for_room: bool  # rather than raise QueueFullError; by default, only a batch waits
    priority: int | None  # the lower starts first
    logprob_start_len: int | None  # score the prompt from this position
    top_logprobs_num: int | None  # with each score, this many of the likeliest tokens
    token_ids_logprob: Sequence[int] | None  # and these
    prompt_top_logprobs_num: int | None  # in place of `top_logprobs_num` for the prompt, whose tokens it also ranks
    return_sampling_mask: bool  # fill `Result.sampling_mask`
    truncated_logprobs: bool  # take output logprobs over that mask; by default, if it is returned
    return_routed_experts: bool  # fill `Result.routed_experts`
    routed_experts_start_len: int | None  # from this position of the prompt
    lora_path: str | None  # the name of the adapter that a load route has loaded
    routed_dp_rank: int | None  # the data-parallel rank to prefer
