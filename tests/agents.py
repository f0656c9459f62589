"""An agent that knows only the `openai` package, and a check of its trajectory against transformers."""

import json

import numpy as np
import torch
from transformers import DynamicCache

from tests.engines import TOLERANCE


def tool_loop(client, messages, tools, functions, *, stream=False, **more):
    """Runs until a reply makes no call."""
    messages, model = list(messages), client.models.list().data[0].id
    for _ in range(4):
        asks = {"model": model, "messages": messages, "tools": tools, **more}
        if stream:
            with client.chat.completions.stream(**asks) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(**asks)
        messages.append((message := reply.choices[0].message).model_dump())
        if not message.tool_calls:
            return messages
        for call in message.tool_calls:
            answer = functions[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": answer})
    raise AssertionError(f"the model went on calling: {messages}")


@torch.inference_mode()
def logprobs_of_turn(segment, turn, models):
    """Each position goes through the weights that the turn names for it."""
    (kv,), (sampled,) = turn.kv_versions, turn.weight_versions
    cache, tokens = DynamicCache(), torch.tensor([segment.token_ids])
    *earlier, last = kv.spans
    assert (last.version, last.end) == (sampled.version, turn.start)
    for version, start, end in earlier:
        models[version](tokens[:, start:end], None, None, cache, logits_to_keep=1)
    rest = tokens[:, last.start : turn.end - 1]
    logits = models[last.version](rest, None, None, cache, logits_to_keep=turn.end - turn.start).logits[0]
    logprobs = (logits.float() / (turn.temperature or 1)).log_softmax(-1)
    return logprobs.gather(1, tokens[0, turn.start : turn.end, None]).flatten().numpy()


def check_trajectory(trajectory, models):
    for segment in trajectory.segments:
        for turn in segment.turns:
            error = np.abs(logprobs_of_turn(segment, turn, models) - segment.logprobs[turn.start : turn.end]).max()
            assert error < TOLERANCE, f"off by {error} in {turn}"
    return trajectory
