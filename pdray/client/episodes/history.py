"""Finds the earlier reply that a prompt's text goes on from."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from pdray.protocol.episodes import PastReply, ReplyText

_VISIBLE = re.compile(r"\S")


class Continuation(NamedTuple):
    past: PastReply
    rest: str  # the text after the reply. It begins with the template's end token if the reply ended with one


class History:
    """For one call. The model is shown the text that the agent and the template make, with two allowances.

    A reply that the agent sent back unchanged keeps the whitespace that the model wrote, and the spelling of its calls.
    """

    def __init__(self, replies: Sequence[PastReply], end_tokens: Collection[str]) -> None:
        self._replies, self._end_tokens = replies, tuple(filter(None, end_tokens))
        self._by_message = {past.reply.message_digest: past.reply for past in replies}
        self._sent_back: set[bytes] = set()

    def as_written(self, message: dict[str, Any]) -> dict[str, Any]:
        """A template would write a reply's calls anew from their values, and not as the model did."""
        if message["role"] != "assistant" or not (reply := self._by_message.get(message_digest(message))):
            return message
        self._sent_back.add(reply.message_digest)
        if not reply.written_calls:
            return message
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": reply.written_calls}

    def continuation(self, text: str) -> Continuation | None:
        """Of several, the one that leaves least to tokenise. Of equals, one that was sent back, and then the latest."""
        candidates = sorted(
            self._with_prompt_in(text),
            key=lambda past: (
                past.reply.prompt_chars,
                past.reply.message_digest in self._sent_back,
                len(past.reply.text),
            ),
        )
        for past in reversed(candidates):
            if (rest := self._text_after(past.reply, text)) is not None:
                return Continuation(past, rest)
        return None

    def _with_prompt_in(self, text: str) -> Iterator[PastReply]:
        digest, hashed = hashlib.sha256(), 0
        for past in sorted(self._replies, key=lambda past: past.reply.prompt_chars):
            digest.update(text[hashed : past.reply.prompt_chars].encode())
            hashed = past.reply.prompt_chars
            if digest.digest() == past.reply.prompt_digest:
                yield past

    def _text_after(self, reply: ReplyText, text: str) -> str | None:
        was_sent_back = reply.message_digest in self._sent_back
        if text.startswith(reply.text, reply.prompt_chars):
            rest = text[reply.prompt_chars + len(reply.text) :]
        elif was_sent_back and (end := _end_but_for_whitespace(reply.text, text, reply.prompt_chars)) is not None:
            rest = text[end:].removeprefix(reply.text[len(reply.text.rstrip()) :])
        else:
            return None
        if not reply.has_end_token:
            return rest
        rest = rest.lstrip() if was_sent_back else rest
        return rest if rest.startswith(self._end_tokens) else None


def text_digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def message_digest(message: dict[str, Any]) -> bytes:
    """Of a plain message, by what an agent keeps when it sends a reply back."""
    calls = [(call.get("id"), call.get("function", call)) for call in message.get("tool_calls", ())]
    kept = [
        message["content"].strip(),
        str(message.get("reasoning_content", "")).strip(),
        [(call_id, function["name"], function["arguments"]) for call_id, function in calls],
    ]
    return text_digest(json.dumps(kept, sort_keys=True))


def _end_but_for_whitespace(reply: str, text: str, start: int) -> int | None:
    for character in "".join(reply.split()):
        if not (match := _VISIBLE.search(text, start)) or match[0] != character:
            return None
        start = match.end()
    return start
