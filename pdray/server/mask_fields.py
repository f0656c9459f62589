"""Sampling masks as slime, SGLang and vLLM ask for them and read them."""

import base64
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.grammar import GRAMMAR_FIELDS
from pdray.protocol.masks import SamplingMask
from pdray.protocol.validation import Limits, read_cuts
from pdray.protocol.values import flag
from pdray.server.json_parts import PART_BYTES, Lazy, LazyArray

_SLIMES_FLAG = "return_top_p_token_ids"


def is_cut(params: Mapping[str, Any], limits: Limits) -> bool:
    """Whether tokens would be drawn, and from only part of the vocabulary."""
    return _replay_of(params, limits).truncated


class TopPReplay(NamedTuple):
    """What slime's flag asks for. Its patch of SGLang gives a greedy token a mask, but keeps its raw logprob."""

    with_masks: bool = False
    truncated: bool = False


NO_REPLAY = TopPReplay()


def _replay_of(params: Mapping[str, Any], limits: Limits) -> TopPReplay:
    cuts = read_cuts(params, limits)
    is_partial = cuts.has_cuts or any(params.get(field) not in (None, "") for field in GRAMMAR_FIELDS)
    return TopPReplay(with_masks=is_partial or not cuts.temperature, truncated=is_partial and cuts.temperature > 0)


def take_top_p_replay(given: object, limits: Limits) -> TopPReplay:
    """Removes the flag from a body's `sampling_params`, as it is an option of the call here."""
    asked = set()
    for each in given if isinstance(given, list) else [given]:
        params = each if isinstance(each, dict) else {}
        custom = params.get("custom_params")
        if isinstance(custom, dict) and flag(_SLIMES_FLAG, custom.pop(_SLIMES_FLAG, False)):
            asked.add(_replay_of(params, limits))
        else:
            asked.add(NO_REPLAY)
    if len(asked) > 1:
        raise InvalidRequestError(f"{_SLIMES_FLAG} must apply alike to all of a batch's prompts; send them apart")
    return asked.pop() if asked else NO_REPLAY


def as_lists(mask: SamplingMask) -> LazyArray[list[int]]:
    return LazyArray(mask, lambda ids: ids, int(np.diff(mask.offsets()).max(initial=1)))


def slimes_fields(mask: SamplingMask) -> dict[str, object]:
    return {"top_p_token_ids": _Int32s(mask.arrays()), "top_p_token_offsets": _Int32s([mask.offsets()])}


def sglangs_fields(mask: SamplingMask) -> dict[str, object]:
    return {
        "output_token_sampling_mask": as_lists(mask),
        "output_token_sampling_logprobs": mask.logprobs(),
        "output_token_sampling_mask_length": len(mask),
    }


class _Int32s(Lazy):
    """Arrays, joined, as one string of base64."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self._arrays = arrays

    def parts(self) -> Iterator[bytes]:
        yield b'"'
        held = bytearray()
        for array in self._arrays:
            held += array.astype("<i4").tobytes()
            if len(held) >= PART_BYTES:
                whole = len(held) - len(held) % 3  # or padding would stand in the middle
                yield base64.b64encode(held[:whole])
                del held[:whole]
        yield base64.b64encode(held) + b'"'
