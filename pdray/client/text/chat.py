"""Turns a conversation into a prompt, by the model's own template."""

import re
from collections.abc import Callable, Mapping, Sequence, ValuesView
from itertools import chain
from typing import Any

from pdray.client.text.messages import Message, plain_messages
from pdray.client.tools.formats import FORMATS, format_of
from pdray.client.tools.parser import END_THINK, THINK
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.json_items import most_items
from pdray.protocol.settings import ToolFormatName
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
    def __init__(
        self,
        source: str,
        special_tokens: Mapping[str, str],
        source_for_tools: str | None = None,
        tool_format: ToolFormatName | None = None,
    ) -> None:
        self._source, self._source_for_tools = source, source_for_tools or source
        self._special_tokens = dict(special_tokens)
        name = tool_format or format_of(self._source_for_tools)
        self.tool_format = FORMATS[name] if name else None
        self.knows_reasoning = THINK in source

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        *,
        tools: Sequence[object] = (),
        rewrite: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    ) -> str:
        """`variables` are the keywords of transformers' `apply_chat_template`. By default a reply is prompted for.

        `rewrite` is given each message, in its plain form.
        """
        if reserved := [name for name in (*_NOT_VARIABLES, *["tools"] * bool(tools)) if name in variables]:
            raise InvalidRequestError(f"chat_template_kwargs cannot hold {reserved[0]}")
        continues = variables.get("continue_final_message")
        if continues and variables.get("add_generation_prompt"):
            raise InvalidRequestError("continue_final_message and add_generation_prompt cannot both be true")
        _require_few_items(messages, variables, tools)
        source = self._source_for_tools if tools or variables.get("tools") is not None else self._source
        plain = plain_messages(messages, knows_developer='"developer"' in source or "'developer'" in source)
        plain = [self._with_nothing_unread(rewrite(each) if rewrite else each, source) for each in plain]
        keywords = self._special_tokens | {"add_generation_prompt": not continues} | dict(variables)
        text = _render(plain, source, keywords | {"tools": tools} if tools else keywords)
        _require_known({message["role"] for message in plain} - set(_ROLES), source, text)
        if tools and _is_rendered_alike(text, plain, source, keywords):
            raise InvalidRequestError(
                "the chat template leaves tools out of this prompt, so the model would not know of them; "
                "launch the engine with a chat_template that shows them"
            )
        return text

    def _with_nothing_unread(self, message: dict[str, Any], source: str) -> dict[str, Any]:
        """Some templates, such as SmolLM3's, read only `content`. Past calls and reasoning go back into it for them."""
        message = dict(message)
        if self.tool_format and "tool_calls" not in source:
            functions = [call.get("function", call) for call in message.pop("tool_calls", ())]
            calls = [self.tool_format.write(function["name"], function["arguments"]) for function in functions]
            message["content"] = "\n".join(filter(None, [message["content"], *calls]))
        if "reasoning_content" not in source and (thought := message.pop("reasoning_content", "")):
            message["content"] = f"{THINK}\n{thought}\n{END_THINK}\n\n{message['content']}"
        return message


def _render(messages: list[dict[str, Any]], source: str, keywords: Mapping[str, Any]) -> str:
    render = import_renderer()
    try:
        (text,), _ = render([messages], chat_template=source, **keywords)
    except Exception as error:  # a template is a program, and can raise anything at odd messages
        raise InvalidRequestError(f"the chat template refused these messages: {error!r:.500}") from None
    return str(text)


def _is_rendered_alike(text: str, messages: list[dict[str, Any]], source: str, keywords: Mapping[str, Any]) -> bool:
    try:
        return _render(messages, source, keywords) == text
    except InvalidRequestError:  # it cannot do without tools
        return False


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
