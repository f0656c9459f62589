"""A step with drafts samples what plain steps would, on every set of kernels. `test_determinism` compares bits."""

import numpy as np
import pytest
import torch

from pdray.model.backend import Backend, backend_for, torch_kernels
from pdray.model.sampling.drafts import NO_DRAFT, Drafts
from pdray.protocol.biases import pack_biases
from pdray.protocol.plan import LogprobSpec, Sampling
from tests.model.node import Node
from tests.model.replay import replaying_backend
from tests.model.schedules import Request, alone, requests, shuffled
from tests.models import HYBRID, save_random_model

FEW_TOKENS = pack_biases([(7, 12.0), (8, 12.0), (9, 11.0)])
REQUESTS = [
    *requests(4, stem=70, new_tokens=10),
    # Penalties that bear on each token, as the same few recur.
    Request([7, 3, 4], Sampling(frequency_penalty=0.4, presence_penalty=0.5, logit_bias=FEW_TOKENS), 24),
    Request([5], Sampling(temperature=0, repetition_penalty=1.5, frequency_penalty=1, logit_bias=FEW_TOKENS), 24),
    Request([6], Sampling(frequency_penalty=0.3, logit_bias=FEW_TOKENS, logprob_spec=LogprobSpec(top=2)), 24),
    Request([4, 4], Sampling(min_new_tokens=5, stop_token_ids=frozenset({7, 8}), logit_bias=FEW_TOKENS), 12),
]


@pytest.mark.parametrize("family", ["llama", HYBRID])
@pytest.mark.parametrize("kernels", ["native", "torch", "replayed", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_drafts_change_no_token_and_no_logprob(tmp_path, monkeypatch, family, kernels):
    backend = {
        "native": lambda: backend_for("cpu"),
        "torch": lambda: Backend(torch_kernels(), None),
        "replayed": lambda: replaying_backend(monkeypatch, []),
        "cuda": lambda: backend_for("cuda"),
    }[kernels]()
    settings = {"device": "cuda" if kernels == "cuda" else "cpu", "max_sequences": 5, "max_step_tokens": 128}
    node = Node(save_random_model(tmp_path, family), backend=backend, speculation=True, **settings)
    expected = alone(node, REQUESTS)
    for answer, plain in zip(shuffled(node, REQUESTS, 0, expected), expected, strict=True):
        assert (answer.token_ids, answer.routes) == (plain.token_ids, plain.routes)
        assert _floats(answer.logprobs) == pytest.approx(_floats(plain.logprobs), abs=2e-4)
        assert _floats(answer.scores, "f4") == pytest.approx(_floats(plain.scores, "f4"), abs=2e-4)


def _floats(packed, dtype="f8"):
    return np.frombuffer(b"".join(each or b"" for each in packed), dtype)


def test_a_row_is_kept_only_if_every_earlier_draft_of_its_sample_was_drawn():
    drafts = Drafts(np.array([NO_DRAFT, 5, 6, 7, NO_DRAFT, NO_DRAFT, 1]))
    assert drafts.kept(torch.tensor([5, 9, 7, 0, 3, 1, 2])).tolist() == [True, True, False, False, True, True, True]
    assert drafts.assumed().T.tolist() == [[1, 5], [2, 5], [2, 6], [3, 5], [3, 6], [3, 7], [6, 1]]
