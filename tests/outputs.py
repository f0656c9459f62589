"""Plays a decode node to a client's samples, for tests of what is made of its outputs."""

from types import SimpleNamespace

import numpy as np

from pdray.client.prompts import PromptReader
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.requests import Output, RequestKey, Version
from pdray.protocol.scores import ENTRY


def reader_for(tokenizer):
    spec = SimpleNamespace(vocab_size=512, context_length=1 << 17, eos_token_ids=(2,), expert_layers=())
    info = SimpleNamespace(deployment=SimpleNamespace(spec=spec), pool_tokens=1 << 20)
    return PromptReader(info, TokenizerSpec(tokenizer.to_str(), None, {}) if tokenizer else None)


def score_row(*entries):
    """From (logprob, token id) pairs: the position's own, the likeliest, and then the chosen."""
    return np.array(list(entries), ENTRY).tobytes()


def output(tokens, finish=None, version=None, **more):
    return Output(RequestKey("client", 0), version or Version(), tokens, [-1.0] * len(tokens), finish=finish, **more)
