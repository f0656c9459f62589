"""Whether a generation ends at its newest token."""

import math

from pdray.core.node.generation import Generation
from pdray.protocol.requests import FinishReason
from pdray.protocol.scores import own_logprob


def check_stop(generation: Generation) -> FinishReason | None:
    """Stop strings are the client's to find, as only it has a tokenizer."""
    request, num_tokens = generation.request, generation.num_output_tokens
    if num_tokens and (token := generation.output[-1]) in request.sampling.stop_token_ids:
        return FinishReason("stop", matched=token)
    if num_tokens >= request.max_new_tokens:
        return FinishReason("length", length=num_tokens)
    return None


def find_overflow(generation: Generation, logprob: float) -> str | None:
    """Where a logprob that is about to be reported is not finite. A prefill node's scores pass here too."""
    if generation.scoring:
        for position, score in enumerate(generation.scores, start=generation.scoring.offset + 1):
            if not math.isfinite(own_logprob(score)):
                return f"for prompt token {position}"
    return None if math.isfinite(logprob) else f"for output token {generation.num_output_tokens - 1}"
