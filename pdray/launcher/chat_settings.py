"""Applies the settings that bear on chats to a model's tokenizer."""

from pathlib import Path

from msgspec.structs import replace

from pdray.client.text.chat import import_renderer
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.errors import SettingsError
from pdray.protocol.settings import Settings


def read_template(settings: Settings) -> str | None:
    if settings.chat_template is None:
        return None
    try:
        source = Path(settings.chat_template).expanduser().read_text(encoding="utf-8-sig")
        import_renderer()([], chat_template=source)  # with no conversation, this only compiles it
    except Exception as error:  # Jinja has errors of its own
        raise SettingsError(f"chat_template must name a file with a Jinja template: {error!s:.500}") from None
    if "messages" not in source:
        raise SettingsError(f"chat_template's file {settings.chat_template} makes no use of `messages`")
    return source


def with_chat_settings(
    tokenizer: TokenizerSpec | None, settings: Settings, template: str | None
) -> TokenizerSpec | None:
    if tokenizer is None:
        if template or settings.tool_format or settings.separate_reasoning:
            raise SettingsError(
                "chat_template, tool_format and separate_reasoning need a tokenizer; this model has none"
            )
        return None
    if template:
        tokenizer = replace(tokenizer, chat_template=template, tool_chat_template=None)
    return replace(tokenizer, tool_format=settings.tool_format)
