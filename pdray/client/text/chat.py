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
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, dict(special_tokens)
        self._knows_developer = re.search("""["']developer["']""", source) is not None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """`variables` are the keywords of transformers' `apply_chat_template`. By default a reply is prompted for."""
        if reserved := [name for name in _NOT_VARIABLES if name in variables]:
            raise InvalidRequestError(f"chat_template_kwargs cannot hold {reserved[0]}")
        continues = variables.get("continue_final_message")
        if continues and variables.get("add_generation_prompt"):
            raise InvalidRequestError("continue_final_message and add_generation_prompt cannot both be true")
        plain = plain_messages(messages, knows_developer=self._knows_developer)
        keywords = self._special_tokens | {"add_generation_prompt": not continues} | dict(variables)
        render = import_renderer()
        try:
            (text,), _ = render([plain], chat_template=self._source, **keywords)
        except Exception as error:  # a template is a program, and can raise anything at odd messages
            raise InvalidRequestError(f"the chat template refused these messages: {error!r:.500}") from None
        self._require_known({message["role"] for message in plain} - set(_ROLES), text)
        return str(text)

    def _require_known(self, roles: set[str], text: str) -> None:
        """A template either names a role or prints it. Over any other it passes in silence."""
        words = _words(self._source) | _words(text) if roles else set()
        for role in roles:
            if not _words(role) <= words:
                raise InvalidRequestError(
                    f"the chat template leaves out messages with the role {quote(role)}; use one of {', '.join(_ROLES)}"
                )


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))
