"""A prompt's tokens and page hashes, which a node keeps once however many sequences begin with them."""

from array import array
from hashlib import sha256
from weakref import WeakValueDictionary

from pdray.protocol.geometry import PAGE_TOKENS


def pack(tokens: list[int]) -> bytes:
    return array("I", tokens).tobytes()


def chain(previous: bytes, packed: bytes) -> bytes:
    return sha256(previous + packed).digest()


PAGE_BYTES = len(pack([0] * PAGE_TOKENS))


class Prompt:
    def __init__(self, tokens: list[int], cache_salt: str = "") -> None:
        self.tokens, self.cache_salt, self.packed = tokens, cache_salt, pack(tokens)
        self._epoch = -1
        self._hashes: list[bytes] = []

    def hashes(self, epoch: int) -> list[bytes]:
        """A root made of the weight epoch and the salt, then a hash of all that precedes the end of each full page."""
        if epoch != self._epoch:
            self._epoch, self._hashes = epoch, [sha256(f"{epoch}:{self.cache_salt}".encode()).digest()]
            for end in range(PAGE_BYTES, len(self.packed) + 1, PAGE_BYTES):
                self._hashes.append(chain(self._hashes[-1], self.packed[end - PAGE_BYTES : end]))
        return self._hashes


class PromptTable:
    """Finds equal prompts. Siblings that travel together share one list, and those that travel apart do not."""

    def __init__(self) -> None:
        self._by_content: WeakValueDictionary[tuple[str, bytes], Prompt] = WeakValueDictionary()
        self._last_list: list[int] = []
        self._last = Prompt(self._last_list)

    def intern(self, tokens: list[int], cache_salt: str) -> Prompt:
        if tokens is not self._last_list or cache_salt != self._last.cache_salt:
            prompt = Prompt(tokens, cache_salt)
            self._last_list, self._last = tokens, self._by_content.setdefault((cache_salt, prompt.packed), prompt)
        return self._last
