"""The shape of a KV pool."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

DType = Literal["float32", "bfloat16", "float16"]
Device = Literal["cpu", "cuda"]

DTYPE_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
PAGE_TOKENS = 16


def default_logits_dtype(device: Device, dtype: DType) -> DType:
    """Float32 is closer to every kind of trainer, but a CPU's fastest product, on its matrix units, always rounds."""
    return "float32" if device == "cuda" else dtype


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


class PoolGeometry(Struct, frozen=True):
    """One block of memory. It begins with equal pages: those for requests, one for padding, scratch for test writes.

    A model with recurrent layers has equal states after them: those for requests, and one for padding.
    """

    num_pages: int
    page_bytes: int
    num_scratch_pages: int
    num_host_pages: int = 0  # in the host tier, which is a tensor of its own
    num_states: int = 0
    state_bytes: int = 0
    num_host_states: int = 0

    @property
    def padding_page(self) -> int:
        return self.num_pages

    @property
    def scratch_pages(self) -> Sequence[int]:
        return range(self.padding_page + 1, self.total_pages)

    @property
    def total_pages(self) -> int:
        return self.num_pages + 1 + self.num_scratch_pages

    @property
    def padding_state(self) -> int:
        return self.num_states

    @property
    def state_offset(self) -> int:
        return self.total_pages * self.page_bytes

    @property
    def total_bytes(self) -> int:
        return self.state_offset + (self.num_states + 1) * self.state_bytes

    def bytes_of(self, num_pages: int, num_states: int) -> int:
        return num_pages * self.page_bytes + num_states * self.state_bytes
