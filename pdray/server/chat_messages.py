"""Writes a chat's replies as OpenAI's messages."""

import secrets
from typing import Any

from pdray.client.tools.parser import ReplyParser, ReplyRules
from pdray.protocol.results import Result


class MessageWriter:
    """For one sample. Writers with the same `call_prefix` give its calls the same ids."""

    def __init__(self, rules: ReplyRules, call_prefix: str) -> None:
        self.parser, self._call_prefix = ReplyParser(rules), call_prefix

    def delta(self, piece: Result) -> dict[str, Any]:
        """Only the fields that have news."""
        first, finish = self.parser.num_calls, piece.finish_reason
        parts = self.parser.read(piece.text, finish.type if finish else None)
        calls = [
            {"index": index, "id": f"{self._call_prefix}{index}", "type": "function", "function": call._asdict()}
            for index, call in enumerate(parts.calls, first)
        ]
        fields = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
        return {name: value for name, value in fields.items() if value}

    def whole(self, result: Result) -> dict[str, Any]:
        message = self.delta(result)
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "role": "assistant",
            "content": None if self.parser.num_calls else "",
            "reasoning_content": None,
        } | message


class MessageWriters:
    def __init__(self, rules: ReplyRules) -> None:
        self._rules, self._nonce = rules, secrets.token_hex(8)

    def new(self, sample_index: int) -> MessageWriter:
        return MessageWriter(self._rules, f"call_{self._nonce}_{sample_index}_")
