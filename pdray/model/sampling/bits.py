"""Sets of tokens, as a bit for each, in which form they cross between the host and a device."""

import torch
import torch.nn.functional as F
from torch import Tensor

_GATHER_BITS = 0x0102040810204080  # a product with this has the lowest bit of each byte in its highest byte


def to_bits(members: Tensor) -> Tensor:
    """From bool [row, token] to bytes, padded to whole 64-bit words, with the lowest token in the lowest bit."""
    eights = F.pad(members, (0, -members.shape[1] % 64)).view(torch.int64)
    return (eights * _GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)
