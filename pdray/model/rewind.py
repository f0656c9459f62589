"""Takes the rejected drafts back out of recurrent states."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Batch, token_table
from pdray.model.decoder import Decoder
from pdray.model.kv_cache import KVCache
from pdray.model.sampling.drafts import Drafts
from pdray.model.upload import upload
from pdray.protocol.plan import RowKind, StepPlan


def prepare_rewind(plan: StepPlan, cache: KVCache, decoder: Decoder) -> Callable[[Tensor], None]:
    """Copies the states that drafts are about to advance. Give the result the step's sampled tokens.

    It puts the copies back, and runs the delta rule alone again, with the rejected tokens turned into padding.
    So a step leaves every state just after its last true token, and the host need not know which that is.
    """
    pool = cache.states
    assert pool is not None
    drafting = np.unique([state for state, kind in zip(plan.states, plan.kinds, strict=True) if kind is RowKind.DRAFT])
    states = upload(drafting, pool.device)
    saved = pool[states]

    def rewind(sampled: Tensor) -> None:
        own = np.flatnonzero(np.isin(plan.states, drafting))
        columns = upload(np.vstack([own, token_table(plan)[:, own]]), pool.device)
        rows, padding = columns[0], upload(cache.padding_token, pool.device)
        table = torch.where(Drafts.of(plan).kept(sampled)[rows], columns[1:], padding)
        pool[states] = saved
        decoder.advance_states(Batch.of_decodes(table), rows)

    return rewind
