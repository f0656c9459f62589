"""Translates one sample's request and result between verl's words and pdray's."""

from collections.abc import Mapping
from typing import Any

from verl.workers.rollout.replica import TokenOutput

from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.params import SamplingParams
from pdray.protocol.results import Result

_VLLM_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}


def require_text(media: Mapping[str, object]) -> None:
    for name, value in media.items():
        if value not in (None, [], {}):
            raise InvalidRequestError(f"pdray cannot be used with {name}: it takes only token ids and sampling_params")


def sampling_for(config: Any, num_prompt_tokens: int, asked: Mapping[str, Any], seed: int) -> SamplingParams:
    """An agent loop may use vLLM's names or SGLang's."""
    if asked.get("n", 1) != 1:
        raise InvalidRequestError(f"verl takes one sample from a request, so n cannot be {quote(asked['n'])}")
    room = config.prompt_length + config.response_length - num_prompt_tokens  # in verl's tensors, over several turns
    defaults = {
        "max_new_tokens": max(1, min(config.response_length, room)),
        "temperature": config.temperature,
        "top_k": config.top_k,
        "top_p": config.top_p,
        "ignore_eos": config.ignore_eos,
        "sampling_seed": seed,
    }
    given = {_VLLM_NAMES.get(name, name): value for name, value in asked.items() if name != "logprobs"}
    return SamplingParams(**defaults | {name: value for name, value in given.items() if value is not None})


def token_output(result: Result, *, with_logprobs: bool) -> TokenOutput:
    first = result.weight_versions[0].version if result.weight_versions else result.weight_version
    is_aborted = result.finish_reason and result.finish_reason.type == "abort"
    return TokenOutput(
        token_ids=result.token_ids,
        log_probs=result.logprobs if with_logprobs else None,
        routed_experts=result.routed_experts,
        stop_reason="aborted" if is_aborted else "completed",
        num_preempted=result.num_retractions,
        extra_fields={
            "global_steps": step_of(result.weight_version),
            "min_global_steps": step_of(first),
            "num_cached_tokens": result.cached_tokens,
        },
    )


def step_of(weight_version: str) -> int | None:
    """Each update is named by verl's step. The launch's weights have none."""
    return int(weight_version) if weight_version.isdecimal() else None
