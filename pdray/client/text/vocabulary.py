"""A tokenizer, with the bytes that each of its tokens stands for."""

import re
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

_BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _TokenBytes(dict[int, bytes]):
    """Filled as tokens are met, since spelling a whole vocabulary would slow every handle's start."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._name_of: Callable[[int], str | None] = tokenizer.id_to_token
        self._decode: Callable[[list[str]], str] = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        # Decoders treat a text's two ends apart, so a token is read between neighbours, which are then cut off.
        self._before = self._decode(["a"])
        self._after = self._decode(["a", "a"]).removeprefix(self._before)

    def __missing__(self, token: int) -> bytes:
        spelt = self[token] = self.spell(token, opens_text=False)
        return spelt

    def spell(self, token: int, *, opens_text: bool) -> bytes:
        if (name := self._name_of(token)) is None:
            return b""
        text = self._decode([name, "a"]) if opens_text else self._decode(["a", name, "a"]).removeprefix(self._before)
        if "\ufffd" not in text or "\ufffd" in name:
            return text.removesuffix(self._after).encode()
        # The decoder gives no bytes, and has replaced those that are not whole characters.
        if fallback := _BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTE_LEVEL.__getitem__, name))


class Vocabulary:
    """Text is its tokens' bytes read as UTF-8, with U+FFFD for what is invalid. An id without a token has none."""

    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(tokenizer_json)
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self._table = _TokenBytes(tokenizer)
        self.bytes_of = self._table.__getitem__

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form releases the interpreter's lock.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # Text from a chat template may begin with the BOS that the tokenizer adds.
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if doubled else ids

    def encode_ending(self, text: str) -> list[int]:
        """For text that follows other tokens. SentencePiece would put a space before it."""
        tokens = self.encode(text, add_special_tokens=False)
        if b"".join(map(self.bytes_of, tokens)) != b" " + text.encode():
            return tokens
        lone = self.encode("\0", add_special_tokens=False)  # which joins with nothing
        after_it = self.encode("\0" + text, add_special_tokens=False)
        return after_it[len(lone) :] if after_it[: len(lone)] == lone else tokens

    def markers(self) -> dict[str, int]:
        """The tokens that llguidance takes for no text, and that only a grammar which names them allows."""
        added = self._tokenizer.get_added_tokens_decoder().items()
        return {each.content: token for token, each in added if each.special or re.fullmatch("<.*>", each.content)}

    def names(self, token_ids: list[int]) -> list[str | None]:
        return [self._tokenizer.id_to_token(token) for token in token_ids]

    def text_bytes(self, token_ids: Sequence[int]) -> list[bytes]:
        """Each token's bytes in a text that they open, where SentencePiece drops the first space."""
        opening = [self._table.spell(token, opens_text=True) for token in token_ids[:1]]
        return [*opening, *map(self.bytes_of, token_ids[1:])]

    def decode(self, token_ids: Sequence[int]) -> str:
        return b"".join(self.text_bytes(token_ids)).decode(errors="replace")
