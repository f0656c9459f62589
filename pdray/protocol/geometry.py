"""The shape of a KV pool."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

DType = Literal["float32", "bfloat16", "float16"]
Device = Literal["cpu", "cuda"]

DTYPE_BYTES: dict[DType, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
PAGE_TOKENS = 16


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)


class PoolGeometry(Struct, frozen=True):
    """One tensor of equal pages: those for requests, one for padding, then scratch for test writes."""

    num_pages: int
    page_bytes: int
    num_scratch_pages: int
    num_host_pages: int = 0  # in the host tier, which is a tensor of its own

    @property
    def padding_page(self) -> int:
        return self.num_pages

    @property
    def scratch_pages(self) -> Sequence[int]:
        return range(self.padding_page + 1, self.total_pages)

    @property
    def total_pages(self) -> int:
        return self.num_pages + 1 + self.num_scratch_pages
