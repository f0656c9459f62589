"""Turns a sample's tokens into text as they come."""

from tokenizers import Tokenizer

from pdray.protocol.validation import TextRules

_MAX_HELD_TOKENS = 32  # bytes that form no character by then never will


class Vocabulary:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch form releases the interpreter's lock.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def names(self, token_ids: list[int]) -> list[str | None]:
        return [self._tokenizer.id_to_token(token) for token in token_ids]

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))


class TextStream:
    """Works token by token, so the text is the same however the tokens were batched on their way here."""

    def __init__(self, vocabulary: Vocabulary, rules: TextRules, after: int | None = None) -> None:
        """`after` is the token that comes before the first."""
        self._vocabulary, self._rules = vocabulary, rules
        # How a token is spelt can depend on the one before it, so each is decoded after some context.
        spelt = "" if after is None else vocabulary.decode([after])
        self._context = [] if after is None or "\ufffd" in spelt else [after]
        self._context_length = len(spelt) if self._context else 0
        self._held: list[int] = []  # tokens that end in part of a character
        self._held_length = 0  # of their text that has already been counted
        self._text = ""  # not yet taken
        self._stopped = False

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if it does."""
        if self._rules.skip_special_tokens and token in self._vocabulary.special_ids:
            return None
        self._held.append(token)
        before = len(self._text)
        self._decode(force=len(self._held) >= _MAX_HELD_TOKENS)
        return self._cut_at_stop(before) if may_stop else None

    def take(self, *, final: bool) -> str:
        """The new text, less any ending that could yet become a stop string."""
        if final and self._held and not self._stopped:
            self._decode(force=True)
        cut = len(self._text) if final else min(map(self._start_of_partial, self._rules.stop), default=len(self._text))
        taken, self._text = self._text[:cut], self._text[cut:]
        return taken

    def _decode(self, *, force: bool) -> None:
        text = self._vocabulary.decode(self._context + self._held)[self._context_length :]
        whole = text if force else text.rstrip("\ufffd")
        self._text += whole[self._held_length :]
        self._held_length = max(self._held_length, len(whole))
        if whole == text:
            self._context, self._held, self._held_length = self._held, [], 0
            self._context_length = len(self._vocabulary.decode(self._context))

    def _cut_at_stop(self, old_length: int) -> str | None:
        starts = {stop: self._text.find(stop, max(0, old_length - len(stop) + 1)) for stop in self._rules.stop}
        found = [stop for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        stop = min(found, key=starts.__getitem__)
        self._text = self._text[: starts[stop] + (len(stop) if self._rules.keep_stop else 0)]
        self._stopped = True
        return stop

    def _start_of_partial(self, stop: str) -> int:
        start = max(0, len(self._text) - len(stop) + 1)
        while (start := self._text.find(stop[0], start)) >= 0:
            if stop.startswith(self._text[start:]):
                return start
            start += 1
        return len(self._text)
