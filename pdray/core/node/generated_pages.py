"""Which cached pages a decode node generated itself, and no prefill node has computed since."""

from collections import OrderedDict

from pdray.core.node.generation import Generation
from pdray.protocol.geometry import PAGE_TOKENS, pages_for


class GeneratedPages:
    """Only a hint, so it forgets the oldest beyond `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._hashes: OrderedDict[bytes, None] = OrderedDict()

    def add_output_of(self, generation: Generation) -> None:
        first = pages_for(len(generation.request.prompt))
        self._hashes |= dict.fromkeys(generation.page_hashes(first, generation.num_indexed))
        while len(self._hashes) > self._limit:
            self._hashes.popitem(last=False)

    def forget_prefix_of(self, generation: Generation) -> None:
        for page_hash in generation.page_hashes(0, generation.num_indexed):
            self._hashes.pop(page_hash, None)

    def count_tokens(self, generation: Generation, end: int) -> int:
        return PAGE_TOKENS * len(self._hashes.keys() & generation.page_hashes(0, end // PAGE_TOKENS))
