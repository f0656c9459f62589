"""Whatever a model picks under a reply's grammar is read back as calls that fit their schemas."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken

from pdray.client.grammars.checker import GrammarChecker
from pdray.client.text.vocabulary import Vocabulary
from pdray.client.tools.formats import FORMATS
from pdray.client.tools.grammar import reply_grammar
from pdray.client.tools.parser import ReplyParser, ReplyRules
from pdray.client.tools.request import read_tool_use
from pdray.protocol.errors import InvalidRequestError
from pdray.protocol.grammar import Grammar
from pdray.protocol.validation import Limits
from tests.tools import TOOLS, tool
from tests.trained_tokenizers import train_tokenizer

END = 2
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HARD = tool(
    "fs.edit",
    ["mode", "id", "at"],
    {"$defs": {"point": {"type": "array", "items": {"type": "integer", "maximum": 9}, "maxItems": 2}}},
    mode={"type": "string", "enum": ["1", "to do"]},
    id={"type": "string", "pattern": "^[0-9]{3}$"},
    note={"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    at={"$ref": "#/$defs/point"},
)
ANSWER = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
SCHEMAS = {
    each["function"]["name"]: each["function"].get("parameters", {"maxProperties": 0}) for each in [*TOOLS, HARD]
}
each_format = pytest.mark.parametrize("name", FORMATS)
each_tokenizer = pytest.mark.parametrize("has_tags", [True, False], ids=["tags are tokens", "tags are spelt"])


@cache
def tokenizers(has_tags):
    tokenizer = train_tokenizer("byte_level")
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS if has_tags])
    return Vocabulary(tokenizer.to_str()), LLTokenizer(tokenizer.to_str(), eos_token=END)


@cache
def checker(has_tags):
    return GrammarChecker(tokenizers(has_tags)[0], Limits(512, 4096, 4096, (END,)))


def matcher_for(rules, has_tags, answer=None):
    vocabulary, tokenizer = tokenizers(has_tags)
    grammar = Grammar("ebnf", reply_grammar(rules, answer, vocabulary.added_ids.get))
    matcher = LLMatcher(tokenizer, checker(has_tags).judge(grammar).lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def random_reply(rng, rules, has_tags, answer=None):
    """It leans towards whatever ends something, and writes tags where they do not belong."""
    vocabulary, matcher, tokens = tokenizers(has_tags)[0], matcher_for(rules, has_tags, answer), []
    phrases = [vocabulary.encode(text) for text in (*TAGS, "\n</parameter>", "</function>", *'"}],{\n')] + [[END]]
    for _ in range(3000):
        phrase = rng.choice(phrases)
        if rng.random() < 0.2 or matcher.validate_tokens(phrase) < len(phrase):
            phrase = [int(rng.choice(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))))]
        if phrase == [END]:
            return ReplyParser(rules).read(vocabulary.decode(tokens), "stop")
        assert matcher.consume_tokens(phrase), matcher.get_error()
        tokens += phrase
    pytest.fail(f"it did not end: {vocabulary.decode(tokens)}")


def assert_fit(calls):
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@each_format
@each_tokenizer
def test_required_and_named_calls_always_fit(name, has_tags):
    rng, counts, named = random.Random(0), set(), {"type": "function", "function": {"name": "fs.edit"}}
    for _ in range(30):
        use = read_tool_use([*TOOLS, HARD], rng.choice(["required", "required", named]), rng.random() < 0.8)
        parts = random_reply(rng, ReplyRules(use, FORMATS[name], is_reasoning=rng.random() < 0.3), has_tags)
        assert parts.content == ""
        assert 1 <= len(parts.calls) <= (99 if use.is_parallel else 1)
        assert {call.name for call in parts.calls} <= use.tools.keys()
        assert_fit(parts.calls)
        counts.add(len(parts.calls))
    assert (max(counts) > 1) == (name != "llama3")


@each_format
@each_tokenizer
def test_a_strict_tool_or_a_response_format_leaves_the_choice_to_the_model(name, has_tags):
    strict = {"type": "function", "function": HARD["function"] | {"strict": True}}
    rng, rules = random.Random(0), ReplyRules(read_tool_use([strict], "auto", True), FORMATS[name])
    for answer in None, ANSWER:
        replies = [random_reply(rng, rules, has_tags, answer) for _ in range(25)]
        assert {bool(parts.calls) for parts in replies} == {True, False}
        for parts in replies:
            assert_fit(parts.calls)
            if answer and not parts.calls:
                jsonschema.validate(json.loads(parts.content), answer)


@each_format
@each_tokenizer
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_admits_a_call_as_its_template_writes_it(name, has_tags, choice):
    matcher = matcher_for(ReplyRules(read_tool_use(TOOLS, choice, True), FORMATS[name]), has_tags)
    call = FORMATS[name].write("run", {"code": '  a < "b"\n', "env": {"x": [1, 2]}})
    assert matcher.consume_tokens([*tokenizers(has_tags)[0].encode(f"<think>\nHm.\n</think>\n\n{call}"), END])


@pytest.mark.parametrize(
    ("parameters", "error"),
    [
        ({"minProperties": 1}, "'minProperties'"),
        ({"properties": {"a": {"$ref": "#"}}}, "ref"),
        ({"required": ["a"]}, "not among"),
        ({"$defs": {"a": {"title": "a" * 99_999}}, "properties": {k: {"$ref": "#/$defs/a"} for k in "abc"}}, "limit"),
    ],
)
def test_a_schema_that_tags_cannot_be_held_to_is_refused(parameters, error):
    use = read_tool_use([{"type": "function", "function": {"name": "f", "parameters": parameters}}], "required", True)
    with pytest.raises(InvalidRequestError, match=error):
        reply_grammar(ReplyRules(use, FORMATS["qwen3_xml"]), None, {}.get)
