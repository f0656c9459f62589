"""What one call may cost in all, since the limits on its parts multiply."""

import math
from typing import NamedTuple

from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.requests import Request

MAX_PROMPT_LOGPROBS = 1 << 22  # of one prompt, whatever the budget, as a node sends them in one message

_NAMES = (
    "prompts times n",
    "prompt tokens times n",
    "prompt logprobs, logit biases and stop tokens times n",
    "the most expert ids that return_routed_experts could give",
)


class Budget(NamedTuple):
    samples: int = 0
    prompt_tokens: int = 0
    entries: int = 0
    expert_ids: int = 0

    def plus(self, siblings: list[Request], route_shape: tuple[int, int] | None) -> "Budget":
        """Adds the samples of one prompt."""
        request = siblings[0]
        entries = len(request.sampling.logit_bias) + len(request.sampling.stop_token_ids) + _prompt_logprobs(request)
        expert_ids = request.num_routes(request.max_new_tokens) * math.prod(route_shape or ())
        each = Budget(1, len(request.prompt), entries, expert_ids)
        return Budget(*(spent + len(siblings) * cost for spent, cost in zip(self, each, strict=True)))

    def require(self, spent: "Budget") -> None:
        for name, limit, count in zip(_NAMES, self, spent, strict=True):
            if count > limit:
                raise InvalidRequestError(f"{name} is over {limit:,}, the limit for one call")


def _prompt_logprobs(request: Request) -> int:
    scoring = request.scoring
    count = (
        len(scoring.targets) * (1 + scoring.logprob_spec.top + len(scoring.logprob_spec.token_ids)) if scoring else 0
    )
    if count > MAX_PROMPT_LOGPROBS:
        raise InvalidRequestError(
            f"logprob_start_len asks for {count:,} logprobs; the limit is {MAX_PROMPT_LOGPROBS:,}"
        )
    return count
