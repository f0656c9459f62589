"""Whether a generation's output is complete."""

from pdray.core.node.generation import Generation
from pdray.protocol.requests import FinishReason


def check_stop(generation: Generation) -> FinishReason | None:
    """Stop strings are the client's to find, as only it has a tokenizer."""
    request, num_tokens = generation.request, generation.num_output_tokens
    if num_tokens and (token := generation.output[-1]) in request.sampling.stop_token_ids:
        return FinishReason("stop", matched=token)
    if num_tokens >= request.max_new_tokens:
        return FinishReason("length", length=num_tokens)
    return None
