"""Logit biases as they travel. They may cover a whole vocabulary, and a tuple each would hold up a node's step."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BIAS = np.dtype([("token_id", "<i4"), ("amount", "<f4")])


def pack_biases(pairs: Iterable[tuple[int, float]]) -> bytes:
    return np.fromiter(pairs, _BIAS).tobytes()


def unpack_biases(packed: bytes) -> NDArray[Any]:
    """A view with the fields `token_id` and `amount`."""
    return np.frombuffer(packed, _BIAS)
