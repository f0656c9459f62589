"""Turns a chat into a prompt's text, and into the rules by which its replies are made and read."""

from typing import Any, NamedTuple

from pdray.client.episodes.history import EpisodeHistory
from pdray.client.gateway_engine import GatewayEngine
from pdray.client.tools.grammar import reply_grammar
from pdray.client.tools.parser import END_THINK, THINK, ReplyRules
from pdray.client.tools.request import read_tool_use
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.grammar import GRAMMAR_FIELDS, read_grammar
from pdray.server.openai_requests import ChatCompletion, Tokenize


class Chat(NamedTuple):
    text: str
    params: dict[str, Any]
    rules: ReplyRules | None  # None if a reply's whole text is its content
    is_composed: bool = False  # its `ebnf` was made here, and is not the caller's


def chat_text(engine: GatewayEngine, body: ChatCompletion | Tokenize, history: EpisodeHistory | None = None) -> str:
    fields = {
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
    }
    variables = {name: value for name, value in fields.items() if value is not None} | body.chat_template_kwargs
    template, rewrite = engine.reader.chat_template, history.with_stand_in if history else None
    text = template.render(body.messages, variables, tools=body.tools, rewrite=rewrite)
    return history.as_written(text) if history else text


def read_chat(engine: GatewayEngine, body: ChatCompletion, history: EpisodeHistory | None = None) -> Chat:
    use = read_tool_use(body.tools, body.tool_choice, body.parallel_tool_calls)
    text, params = chat_text(engine, body, history), body.sampling_params(engine.limits.max_tokens)
    if not (body.tools or engine.deployment.settings.separate_reasoning):
        return Chat(text, params, None)

    template, vocabulary = engine.reader.chat_template, engine.reader.require_vocabulary()
    form = None if use.choice == "none" else template.tool_format
    if use.choice != "none" and form is None:
        raise InvalidRequestError(
            "pdray cannot tell from the chat template how this model writes tool calls; launch it with tool_format"
        )
    rules = ReplyRules(use, form, is_reasoning=_is_reasoning(text, body))
    tags = [THINK, END_THINK, *((form.opener, form.closer) if form and form.closer else ())]
    if any(vocabulary.added_ids.get(tag) in vocabulary.special_ids for tag in tags):
        params["skip_special_tokens"] = False

    asked = read_grammar(dict.fromkeys(GRAMMAR_FIELDS) | params)
    if asked and asked.field != "json_schema":
        if form:
            raise InvalidRequestError(f"{asked.field} cannot go with tools; use a JSON schema, or tool_choice none")
        return Chat(text, params, rules._replace(may_reason=False, is_reasoning=False))
    if use.needs_grammar or asked:
        may_reason = template.knows_reasoning and not text.rstrip().endswith(END_THINK)
        rules = rules._replace(may_reason=may_reason)
        grammar = reply_grammar(rules, asked.text if asked else None, vocabulary.added_ids.get)
        params |= {"json_schema": None, "ebnf": grammar}
        return Chat(text, params, rules, is_composed=True)
    return Chat(text, params, rules)


def _is_reasoning(text: str, body: ChatCompletion) -> bool:
    """A tag in an earlier message must not count."""
    begun = str(body.messages[-1].get("content")) if body.continue_final_message else ""
    return text.rstrip().endswith(THINK) or (begun.lstrip().startswith(THINK) and END_THINK not in begun)
