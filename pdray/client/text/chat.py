"""Turns a conversation into a prompt, by the model's own template."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pdray.client.text.messages import Message, plain_messages
from pdray.protocol.errors import InvalidRequestError, quote

_ROLES = ("system", "user", "assistant", "tool")
_NOT_VARIABLES = ("messages", "conversations", "chat_template", "return_assistant_tokens_mask")


def import_renderer() -> Callable[..., Any]:
    """This takes a second, which a client that never chats is spared, and which a server spends before it serves."""
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], source_for_tools: str | None = None) -> None:
        self._source, self._source_for_tools = source, source_for_tools or source
        self._special_tokens = dict(special_tokens)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """`variables` are the keywords of transformers' `apply_chat_template`. By default a reply is prompted for."""
        if reserved := [name for name in _NOT_VARIABLES if name in variables]:
            raise InvalidRequestError(f"chat_template_kwargs cannot hold {reserved[0]}")
        continues = variables.get("continue_final_message")
        if continues and variables.get("add_generation_prompt"):
            raise InvalidRequestError("continue_final_message and add_generation_prompt cannot both be true")
        source = self._source if variables.get("tools") is None else self._source_for_tools
        plain = plain_messages(messages, knows_developer='"developer"' in source or "'developer'" in source)
        keywords = self._special_tokens | {"add_generation_prompt": not continues} | dict(variables)
        render = import_renderer()
        try:
            (text,), _ = render([plain], chat_template=source, **keywords)
        except Exception as error:  # a template is a program, and can raise anything at odd messages
            raise InvalidRequestError(f"the chat template refused these messages: {error!r:.500}") from None
        _require_known({message["role"] for message in plain} - set(_ROLES), source, text)
        return str(text)


def _require_known(roles: set[str], source: str, text: str) -> None:
    """A template either names a role or prints it. Over any other it passes in silence."""
    words = _words(source) | _words(text) if roles else set()
    for role in roles:
        if not _words(role) <= words:
            raise InvalidRequestError(
                f"the chat template leaves out messages with the role {quote(role)}; use one of {', '.join(_ROLES)}"
            )


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
