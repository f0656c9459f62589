"""Logprobs beyond that of the sampled token: the prompt's, the likeliest tokens' and those of chosen tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdray.model.arithmetic import Arithmetic
from pdray.model.sampling.bits import to_bits
from pdray.model.upload import download, upload
from pdray.protocol.masks import pack_masks
from pdray.protocol.plan import LogprobSpec, ScoreRun
from pdray.protocol.scores import ENTRY

_ROWS_AT_ONCE = 64  # a whole chunk's logits would take gigabytes
_IMPOSSIBLE = -1e30  # JSON has no infinity


@dataclass(frozen=True)
class Masks:
    """Host tensors that are being filled, with a row for each mask that is wanted."""

    bits: Tensor
    sizes: Tensor
    logprobs: Tensor

    def read(self) -> list[bytes]:
        return pack_masks(self.bits.numpy(), self.sizes.numpy(), self.logprobs.tolist())


@dataclass(frozen=True)
class Scores:
    """Host tensors that are being filled. Each row holds its own token, the likeliest, those chosen, and any rank."""

    logprob_specs: Sequence[LogprobSpec]
    num_top: int
    token_ids: Tensor
    logprobs: Tensor
    masks: Masks | None

    def read(self) -> list[bytes]:
        """Each row, packed, without the columns that only other rows asked for."""
        table = np.empty(self.token_ids.shape, ENTRY)
        table["logprob"], table["token_id"] = self.logprobs.numpy(), self.token_ids.numpy()
        masks = iter(self.masks.read() if self.masks else ())
        return [
            row[: 1 + spec.top].tobytes()
            + row[1 + self.num_top :][: len(spec.token_ids)].tobytes()
            + (row[-1:].tobytes() if spec.with_rank else b"")
            + (next(masks) if spec.with_mask else b"")
            for spec, row in zip(self.logprob_specs, table, strict=True)
        ]


def score(
    logits: Tensor,
    tokens: Tensor,
    logprob_specs: Sequence[LogprobSpec],
    arithmetic: Arithmetic,
    kept: Tensor | None = None,
) -> Scores:
    """`kept` marks the tokens that each row was drawn from, if any spec has a use for them."""
    if kept is None:
        logprobs, masks = arithmetic.log_softmax(logits), None
    else:
        logprobs, masks = _over_kept(logits, tokens, logprob_specs, arithmetic, kept)
    num_top, num_chosen = max(r.top for r in logprob_specs), max(len(r.token_ids) for r in logprob_specs)
    chosen = np.array([r.token_ids + (0,) * (num_chosen - len(r.token_ids)) for r in logprob_specs], np.int64)
    _, likeliest = arithmetic.top(logprobs, num_top)
    token_ids = torch.cat([tokens[:, None], likeliest, upload(chosen, logits.device)], 1)
    picked = logprobs.gather(1, token_ids)
    if any(spec.with_rank for spec in logprob_specs):
        own = picked[:, :1]
        token_ids = torch.cat([token_ids, (logprobs >= own).sum(1, keepdim=True)], 1)
        picked = torch.cat([picked, own], 1)
    picked.clamp_(min=_IMPOSSIBLE)
    return Scores(logprob_specs, num_top, download(token_ids), download(picked), masks)


def _over_kept(
    logits: Tensor, tokens: Tensor, logprob_specs: Sequence[LogprobSpec], arithmetic: Arithmetic, kept: Tensor
) -> tuple[Tensor, Masks | None]:
    """Logprobs, which only in the truncated rows are over what was kept, and the masks that are wanted."""
    logprobs, masks = arithmetic.log_softmax(torch.where(kept, logits, -torch.inf)), None
    if masked := [row for row, spec in enumerate(logprob_specs) if spec.with_mask]:
        rows = upload(np.array(masked), logits.device)
        wanted = kept[rows]
        masks = Masks(download(to_bits(wanted)), download(wanted.sum(1)), download(logprobs[rows, tokens[rows]]))
    if whole := [row for row, spec in enumerate(logprob_specs) if not spec.truncated]:
        rows = upload(np.array(whole), logits.device)
        logprobs[rows] = arithmetic.log_softmax(logits[rows])
    return logprobs, masks


def score_prompt(
    run: ScoreRun, hidden: Tensor, logits_of: Callable[[Tensor], Tensor], arithmetic: Arithmetic
) -> list[Scores]:
    targets = upload(np.array(run.targets, np.int64), hidden.device)
    states = hidden[run.offset : run.offset + len(targets)]
    return [
        score(logits_of(rows), tokens, [run.logprob_spec] * len(tokens), arithmetic)
        for rows, tokens in zip(torch.split(states, _ROWS_AT_ONCE), torch.split(targets, _ROWS_AT_ONCE), strict=True)
    ]
