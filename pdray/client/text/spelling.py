"""Names tokens in replies, in agreement with their bytes."""

from collections.abc import Sequence

from pdray.client.text.detokenizer import Utf8Reader
from pdray.client.text.vocabulary import Vocabulary


class IdSpelling:
    """Stands in for the vocabulary of a model that has no tokenizer."""

    special_ids: frozenset[int] = frozenset()

    def bytes_of(self, token: int) -> bytes:
        return b"token_id:%d" % token

    def text_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        return [self.bytes_of(token) for token in token_ids]


class TextLayout:
    """Lays tokens out along their text: each has the characters that it completes, and their offset.

    So the first bytes of a split character are spelt "". A token that the text skips has its name, and takes no room.
    """

    def __init__(self, vocabulary: Vocabulary | IdSpelling, *, skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._reader = Utf8Reader()
        self._offset = 0

    def prompt(self, token_ids: Sequence[int]) -> list[tuple[str, int]]:
        spelt = self._vocabulary.text_bytes(token_ids)
        return [self._place(data, True, count == len(spelt)) for count, data in enumerate(spelt, start=1)]

    def output(self, token_ids: Sequence[int], *, final: bool) -> list[tuple[str, int]]:
        bytes_of, end = self._vocabulary.bytes_of, len(token_ids) if final else None
        return [
            self._place(bytes_of(token), token not in self._skipped, count == end)
            for count, token in enumerate(token_ids, start=1)
        ]

    def _place(self, data: bytes, is_shown: bool, is_last: bool) -> tuple[str, int]:
        text, offset = self._reader.read(data if is_shown else b"", is_last), self._offset
        self._offset += len(text)
        return text if is_shown else text + data.decode(errors="replace"), offset


def label(data: bytes) -> str:
    """A token on its own: its text, or if that is not whole characters, its bytes in OpenAI's notation."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
