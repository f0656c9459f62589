"""Finds the earlier reply that a prompt's text goes on from."""

import hashlib
import json
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from pdray.protocol.episodes import PastReply, ReplyText

_STAND_IN = f"reply{secrets.token_hex(16)}n"
_VISIBLE = re.compile(r"\S")


class Continuation(NamedTuple):
    past: PastReply
    rest: str  # the text after the reply. It begins with the template's end token if the reply ended with one


class EpisodeHistory:
    """For one call. The model is shown the text that the agent and the template make, with two allowances.

    A reply that the agent sent back unchanged keeps the whitespace that the model wrote, and the spelling of its calls.
    """

    def __init__(self, replies: Sequence[PastReply], end_tokens: Collection[str]) -> None:
        self._replies, self._end_tokens = replies, tuple(filter(None, end_tokens))
        self._by_message = {past.reply.message_digest: past.reply for past in replies}
        self._sent_back: set[bytes] = set()
        self._contents: set[str] = set()
        self._answers: list[str] = []

    def with_stand_in(self, message: dict[str, Any]) -> dict[str, Any]:
        """A template would write a reply's calls anew, or read tags in their text, so it gets a word in their place."""
        if message["role"] != "assistant" or not (reply := self._by_message.get(message_digest(message))):
            return message
        is_copy = reply.message_digest in self._sent_back  # a short message may stand for a long text, but only once
        self._sent_back.add(reply.message_digest)
        self._contents.add(message["content"])
        if reply.has_reasoning and not message.get("reasoning_content"):
            message = message | {"reasoning_content": "\n"}  # its empty tags had nowhere to go
        if reply.calls_start is None or is_copy:
            return message
        self._answers.append(reply.text[reply.calls_start :])
        stand_in = f"{_STAND_IN}{len(self._answers) - 1}."
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": stand_in}

    def as_written(self, text: str) -> str:
        """Puts each reply in its stand-in's place."""
        return re.sub(rf"{_STAND_IN}(\d+)\.", lambda match: self._answers[int(match[1])], text)

    def continuation(self, text: str) -> Continuation | None:
        """Of several, the one that leaves least to tokenise, then the closest match, and then the latest."""

        def closeness(past: PastReply) -> tuple[int, ...]:
            reply = past.reply
            was_sent_back, is_exact = reply.message_digest in self._sent_back, reply.text in self._contents
            return (
                reply.prompt_chars,
                was_sent_back,
                is_exact,
                text.startswith(reply.text, reply.prompt_chars),
                len(reply.text),
            )

        for past in sorted(self._with_prompt_in(text), key=closeness)[::-1]:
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
