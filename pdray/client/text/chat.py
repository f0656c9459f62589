"""Turns a conversation into a prompt, by the model's own template."""

import re
from collections.abc import Callable, Mapping, Sequence, ValuesView
from itertools import chain
from typing import Any

from pdray.client.text.messages import Message, plain_messages
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.json_items import most_items
from pdray.protocol.values import short_text

_ROLES = ("system", "user", "assistant", "tool")
_NOT_VARIABLES = ("messages", "conversations", "chat_template", "return_assistant_tokens_mask")
_MAX_ITEMS = 1 << 19  # each takes tokens, so no context has room for more
_WORD = re.compile(r"\w+")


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
        _require_few_items(messages, variables)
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


def _require_few_items(*values: object) -> None:
    """A call's arguments are JSON within a string, which the limits on a body do not see."""
    count, unseen = 0, list(values)
    while unseen:
        value = unseen.pop()
        if isinstance(value, dict):
            arguments, value = value.get("arguments"), value.values()
            count += most_items(arguments) if isinstance(arguments, str) else 0
        if isinstance(value, list | ValuesView):
            if (count := count + len(value)) > _MAX_ITEMS:
                raise InvalidRequestError(
                    f"messages, their calls' arguments and chat_template_kwargs have over {_MAX_ITEMS:,} items, "
                    "which is the limit; shorten the conversation"
                )
            unseen += value


def _require_known(roles: set[str], source: str, text: str) -> None:
    """A template either names a role or prints it. Over any other it passes in silence."""
    absent = _words(short_text("the list of the messages' roles", " ".join(roles)))
    # A word at a time, as a list of a long text's words would be huge.
    for word in chain(_WORD.finditer(source), _WORD.finditer(text)):
        if not absent:
            return
        absent.discard(word[0].lower())
    for role in roles:
        if _words(role) & absent:
            raise InvalidRequestError(
                f"the chat template leaves out messages with the role {quote(role)}; use one of {', '.join(_ROLES)}"
            )


def _words(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}
