"""Replies are split into reasoning, text and calls, and alike however they are streamed."""

import json
import random
from itertools import pairwise

import pytest

from pdray.client.tools.formats import FORMATS, format_of
from pdray.client.tools.parser import Parts, ReplyParser, ReplyRules
from pdray.client.tools.request import read_tool_use
from pdray.protocol.errors import InvalidRequestError
from tests.tools import RUN, TOOLS

each_format = pytest.mark.parametrize("name", FORMATS)
CODE = '    if x:\n\t\tprint("</tool_call> \\" <think>")  \n\n'
SCRAPS = [
    *'\n \n"\\{}<>',
    "<tool_call>",
    "</tool_call>",
    "<tool",
    "<think>",
    "</think>",
    "</thi",
    "<|python_tag|>",
    "世 a",
]


def rules_for(name, choice="auto", is_parallel=True, **more):
    use = read_tool_use(TOOLS, choice, is_parallel)
    return ReplyRules(use, None if choice == "none" else FORMATS[name], **more)


def parse(name, text, finish="stop", **rules):
    parts = ReplyParser(rules_for(name, **rules)).read(text, finish)
    return parts.reasoning, parts.content, [(call.name, json.loads(call.arguments)) for call in parts.calls]


def random_arguments(rng):
    code = "".join(rng.choices([*SCRAPS, CODE, "7", "null"], k=rng.randrange(5)))
    optional = {"count": rng.randrange(10**25), "dry": rng.random() < 0.5, "env": {"a": [code, None, 0.5]}}
    return {"code": code} | {key: value for key, value in optional.items() if rng.random() < 0.5}


def random_reply(rng, form):
    pieces = ["<think>\nSo.\n</think>\n\n"] * (rng.random() < 0.5)
    for _ in range(rng.randint(1, 4)):
        is_call = rng.random() < 0.6
        pieces.append(form.write("run", random_arguments(rng)) if is_call else "".join(rng.choices(SCRAPS, k=3)))
    text = "".join(pieces)
    cut = rng.randrange(len(text))
    return rng.choice([text, text, text[:cut], text[:cut] + rng.choice(SCRAPS) + text[cut:]])


@each_format
def test_streamed_parts_join_into_the_whole_ones_at_any_split(name):
    rng, num_calls = random.Random(0), 0
    for _ in range(600):
        text, finish = random_reply(rng, FORMATS[name]), rng.choice(["stop", "stop", "length"])
        rules = rules_for(name, is_parallel=rng.random() < 0.7, is_reasoning=rng.random() < 0.2)
        whole = (at_once := ReplyParser(rules)).read(text, finish)
        num_calls += len(whole.calls)
        for share in 1, 0.3, 0.02:
            cuts = [0, *(at for at in range(len(text) + 1) if rng.random() < share), len(text)]
            parser, joined = ReplyParser(rules), Parts()
            for number, (start, end) in enumerate(pairwise(cuts), start=2):
                parts = parser.read(text[start:end], finish if number == len(cuts) else None)
                joined = Parts(
                    *(so_far + new for so_far, new in zip(vars(joined).values(), vars(parts).values(), strict=True))
                )
            assert (joined, parser.answer_start) == (whole, at_once.answer_start), text
    assert num_calls > 25


@each_format
def test_a_written_call_is_read_back_with_its_types_and_its_whitespace(name):
    rng = random.Random(1)
    for _ in range(200):
        arguments = random_arguments(rng)
        text = f"<think>\nSo.\n</think>\n\n{FORMATS[name].write('run', arguments)}\n"
        assert parse(name, text) == ("So.", "", [("run", arguments)])


@each_format
def test_a_call_that_is_cut_off_anywhere_comes_back_as_text(name):
    text = FORMATS[name].write("run", {"code": CODE, "count": 2})
    for end in range(len(text)):
        assert parse(name, text[:end], "length") == ("", text[:end], [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name": "run", "arguments": {"count": NaN}}</tool_call>'),
        ("hermes", 'Well:\n<tool_call>{"name": "run", "arguments": "x"}</tool_call> then '),
        ("hermes", '<tool_call>{"name": "run", "code": "x"}</tool_call>'),
        ("hermes", '<tool_call>{"name": 7, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"a": %s}}</tool_call>' % ("[" * 50_000)),
        ("llama3", '{"name": "Ada", "born": 1815}'),
        ("llama3", '{"name": "Ada"}'),
        ("llama3", 'Use {"name": "run", "parameters": {}}'),
        ("qwen3_xml", "<tool_call>\n<function=run>\n<parameter=code>\nx\n</function>\n</tool_call>"),
        ("qwen3_xml", "<tool_call>\n<function=run>\n<parameter=code>\nx\n</parameter>\n"),
        (
            "qwen3_xml",
            "<tool_call><function=run><parameter=code>x\n<parameter=a>\n2\n</parameter></function></tool_call>",
        ),
        ("qwen3_xml", "<tool_call><function=run>%s</function></tool_call>" % ("<parameter=a>\n1\n</parameter>" * 2)),
    ],
    ids=lambda value: value[:60],
)
def test_a_malformed_call_comes_back_as_text(name, text):
    assert parse(name, text) == ("", text, [])


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml"])
def test_calls_stand_among_text(name):
    call, called = FORMATS[name].write("run", {"code": "x"}), ("run", {"code": "x"})
    assert parse(name, f"First.\n\n{call}\n{call}\nDone.") == ("", "First.\nDone.", [called] * 2)
    assert parse(name, f"{call}\n{call}", is_parallel=False) == ("", call, [called])
    assert parse(name, call, choice="none") == ("", call, [])
    assert parse(name, f"<think>{call}</think>no") == (call, "no", [])
    assert parse(name, call.removesuffix("</tool_call>")) == ("", "", [called])  # as when that is a stop string


def test_reasoning_may_be_opened_by_the_prompt_or_never_end():
    assert parse("hermes", "a\n\nb\n</think>\n\n  c", is_reasoning=True) == ("a\n\nb", "  c", [])
    assert parse("hermes", "\n<think>a </thi", "length") == ("a </thi", "", [])
    assert parse("hermes", " a <think>b</think>") == ("", " a <think>b</think>", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, " true", " true"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/zip"}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        (True, "[1]", [1]),
    ],
)
def test_an_xml_argument_has_the_type_of_its_schema(schema, text, value):
    definitions = {"zip": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tool = {
        "type": "function",
        "function": {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": definitions}},
    }
    rules = ReplyRules(read_tool_use([tool], None, True), FORMATS["qwen3_xml"])
    (call,) = ReplyParser(rules).read(FORMATS["qwen3_xml"].write("f", {"a": text}), "stop").calls
    assert json.loads(call.arguments) == {"a": value}


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("""{{ '<tool_call>\\n{"name": "' + call.name }}""", "hermes"),
        ("""{{ "reply in <tool_call></tool_call>:\\n<tool_call>\\n{\\"name\\": ..." }}""", "hermes"),
        ("{{ '<tool_call>\\n<function=' + call.name }}", "qwen3_xml"),
        ("""{{ '"parameters": ' }}""", "llama3"),
        ("<tool_call>{{ call.name }}<arg_key>", None),
    ],
)
def test_the_format_follows_the_template(template, name):
    assert format_of(template) == name


def function(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


@pytest.mark.parametrize(
    ("tools", "choice", "error"),
    [
        ([{"type": "custom", "custom": {"name": "f"}}], None, r"tools\[0\] must be like"),
        (function(name='a"b'), None, "name must be"),
        (function(parameters={"type": "string"}), None, "schema of an object"),
        (function(strict="yes"), None, "strict must be"),
        (function() * 2, None, "two functions named 'f'"),
        (function() * 1025, None, "limit is 1,024"),
        ([], "required", "without tools"),
        ([RUN], {"type": "function", "function": {"name": "rum"}}, "did you mean 'run'"),
        ([RUN], "any", "tool_choice must be"),
    ],
)
def test_bad_tools_are_refused_by_name(tools, choice, error):
    with pytest.raises(InvalidRequestError, match=error):
        read_tool_use(tools, choice, True)
