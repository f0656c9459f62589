"""Turns a conversation into a prompt, by the model's own template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdray.protocol.errors import InvalidRequestError


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing that is rendered."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """Renders as transformers does, in a sandbox, without the seconds that importing transformers takes."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        self._template = environment.from_string(source)
        self._defaults = {"tools": None, "documents": None, **special_tokens}

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(self._defaults | dict(variables) | {"messages": messages})
        except Exception as error:  # a template is a program, and can raise anything at odd messages
            raise InvalidRequestError(f"the chat template refused these messages: {error!r}") from None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
