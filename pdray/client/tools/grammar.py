"""The grammar of a reply that must call a tool, or whose calls or answer must fit a schema."""

from collections.abc import Callable

from pdray.client.grammars.lark import json_rule
from pdray.client.tools.lark import bounded, literal, text_without
from pdray.client.tools.parser import END_THINK, THINK, ReplyRules
from pdray.client.tools.request import Schema
from pdray.client.tools.xml_calls import RAW_VALUE_RULES


def reply_grammar(rules: ReplyRules, answer: Schema | str | None, token_of: Callable[[str], int | None]) -> str:
    """`answer` is the schema of a reply that makes no call. `token_of` gives a tag's own token, if it has one."""
    definitions = dict(RAW_VALUE_RULES)

    def tag(text: str) -> str:
        return literal(text) if (token := token_of(text)) is None else f"<[{token}]>"

    def text_until(name: str, ending: str) -> str:
        """No text can hold a token of its own, but a tag that is spelt out must end the text too."""
        definitions[name.upper()] = text_without(ending)
        if token_of(ending) is not None:
            return f"{name.upper()}? {tag(ending)}"
        definitions[f"{name}[lazy]"] = f"/(?s:.*)/ {literal(ending)}"
        return name

    use, form = rules.use, rules.format
    choices = [] if answer is None or use.choice == "required" else [json_rule(answer)]
    if form:
        bodies = (form.body_rule(name, t.parameters if use.is_enforced(t) else None) for name, t in use.tools.items())
        definitions["body"] = " | ".join(bounded(bodies))
        is_free = answer is None and use.choice == "auto"
        if form.closer:
            definitions["call"] = f'"\\n" body "\\n" {tag(form.closer)}'
            first = text_until("preamble", form.opener) if is_free else tag(form.opener)
            choices.append(f"{first} call" + (f' ("\\n" {tag(form.opener)} call)*' if use.is_parallel else ""))
            choices += ["PREAMBLE?"] * is_free
        else:
            choices += ["body", r"/\s*[^\s{](?s:.*)/"] if is_free else ["body"]

    definitions["answer"] = " | ".join(choices)
    thought = f'{text_until("thought", END_THINK)} "\\n\\n"'
    opening = thought if rules.is_reasoning else f"({tag(THINK)} {thought})?" if rules.may_reason else ""
    return "\n".join([f"start: {opening} answer", *(f"{name}: {rule}" for name, rule in definitions.items())])
