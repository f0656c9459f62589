"""What one call may cost in all, since the limits on its parts multiply."""

import math
import operator
from typing import NamedTuple

from pdray.protocol.biases import unpack_biases
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.plan import LogprobSpec
from pdray.protocol.requests import Request
from pdray.protocol.validation import CheckedParams

MAX_PROMPT_LOGPROBS = 1 << 22  # of one prompt, whatever the budget, as a node sends them in one message

_NAMES = (
    "prompts times n",
    "prompt tokens times n",
    "prompt logprobs, logit biases and stop tokens times n",
    "the most expert ids that return_routed_experts could give",
    "max_new_tokens times n times the logprobs for each token",
    "the length of all stop strings",
    "max_new_tokens times n times the tokens in each sampling mask (top_k, or else the vocabulary)",
    "the milliseconds that its distinct grammars take to compile",
)


class Budget(NamedTuple):
    samples: int = 0
    prompt_tokens: int = 0
    entries: int = 0
    expert_ids: int = 0
    output_logprobs: int = 0
    stop_chars: int = 0
    mask_ids: int = 0
    compile_ms: int = 0

    def spend(self, spent: "Budget", cost: "Budget") -> "Budget":
        """Adds a cost to what has been spent, unless that would pass this budget."""
        total = Budget(*map(operator.add, spent, cost))
        for name, limit, count in zip(_NAMES, self, total, strict=True):
            if count > limit:
                raise InvalidRequestError(f"{name} is over {limit:,}, the limit for one call; ask for less in each")
        return total


HTTP_BUDGET = Budget(
    1 << 14, 1 << 26, 1 << 22, 1 << 28, output_logprobs=1 << 25, stop_chars=1 << 21, mask_ids=1 << 27, compile_ms=20_000
)
PYTHON_BUDGET = Budget(1 << 20, *[1 << 50] * 7)  # the memory and the time are the caller's own


def cost_of_params(params: CheckedParams, num_prompts: int) -> Budget:
    """What is known before the prompts that share these parameters have been read."""
    samples, sampling = num_prompts * params.n, params.sampling
    entries = samples * (len(unpack_biases(sampling.logit_bias)) + len(sampling.stop_token_ids))
    return Budget(samples, entries=entries, stop_chars=sum(map(len, params.rules.stop)))


def cost_of_prompt(request: Request, n: int, route_shape: tuple[int, int] | None) -> Budget:
    """The rest, for `n` samples like this one."""
    scoring, output_spec = request.scoring, request.sampling.logprob_spec
    prompt_logprobs = len(scoring.targets) * _width(scoring.logprob_spec) if scoring else 0
    if prompt_logprobs > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"logprob_start_len asks for {prompt_logprobs:,} logprobs; the limit is {MAX_PROMPT_LOGPROBS:,}"
        )
    return Budget(
        prompt_tokens=n * len(request.prompt),
        entries=n * prompt_logprobs,
        expert_ids=n * request.num_routes(request.max_new_tokens) * math.prod(route_shape or (0,)),
        output_logprobs=n * request.max_new_tokens * _width(output_spec) if output_spec else 0,
    )


def cost_of_masks(request: Request, n: int, vocab_size: int) -> Budget:
    """Where their size is known. Elsewhere the worst case is far above the usual, so they are counted as they come."""
    sampling = request.sampling
    if not (sampling.logprob_spec and sampling.logprob_spec.with_mask and sampling.temperature):
        return Budget()
    is_known = sampling.top_p == 1 and not (sampling.min_p or sampling.grammar)
    return Budget(mask_ids=n * request.max_new_tokens * (sampling.top_k or vocab_size) * is_known)


def _width(spec: LogprobSpec) -> int:
    return 1 + spec.top + len(spec.token_ids)
