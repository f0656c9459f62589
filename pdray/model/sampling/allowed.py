"""The tokens that a step's grammars allow, on the device."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdray.model.batch import Integers
from pdray.model.upload import upload, upload_into


class AllowedTokens:
    """A table of masks, with a bit for each token. A row of scores names its mask by place, and place 0 allows all."""

    def __init__(self, most_masks: int, vocab_size: int, device: torch.device) -> None:
        self._shape, self._device = (1 + most_masks, -(-vocab_size // 8)), device

    @cached_property
    def _table(self) -> Tensor:
        with torch.inference_mode(False):  # a capture reads it outside that mode
            return torch.full(self._shape, 255, dtype=torch.uint8, device=self._device)

    @cached_property
    def _bit_values(self) -> Tensor:
        with torch.inference_mode(False):
            return upload(1 << np.arange(8, dtype=np.uint8), self._device)

    def load(self, masks: Sequence[bytes]) -> None:
        """They take the places from 1 on."""
        _ = self._table, self._bit_values  # neither may be made during a capture
        if masks:
            rows = np.frombuffer(bytearray().join(mask[: self._shape[1]] for mask in masks), np.uint8)
            upload_into(self._table[1 : 1 + len(masks)], rows.reshape(len(masks), -1))

    def apply(self, scores: Tensor, places: Tensor) -> Tensor:
        """Bans, in place, what each row's mask leaves out."""
        banned = (self._table[places][:, :, None] & self._bit_values).flatten(1) == 0
        return scores.masked_fill_(banned[:, : scores.shape[1]], -torch.inf)

    def apply_where_needed(self, scores: Tensor, places: Integers) -> None:
        if len(needed := np.flatnonzero(places)):
            rows, own = upload(np.stack([needed, places[needed]]), self._device)
            scores[rows] = self.apply(scores[rows], own)
