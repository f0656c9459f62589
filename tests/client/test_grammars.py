"""What a client makes of a grammar, with the real process that tries them."""

import asyncio
import datetime
import functools
import itertools
import json
import random
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jsonschema
import pytest

from pdray import InvalidRequestError, SamplingParams
from pdray.client.grammars import checker as checker_module
from pdray.client.grammars.checker import GrammarChecker
from pdray.client.intake import Intake
from pdray.client.prompts import PromptReader
from pdray.client.text.vocabulary import Vocabulary
from pdray.model.sampling.matcher import compile_grammar, grammar_tokenizer
from pdray.protocol.budget import HTTP_BUDGET
from pdray.protocol.grammar import Grammar
from pdray.protocol.validation import Limits, Validator
from tests.trained_tokenizers import train_tokenizer

LIMITS = Limits(vocab_size=512, context_length=2048, pool_tokens=2048, eos_token_ids=(2, 4))
RULE_CHAIN = "start: a0\n" + "".join(f'a{index}: a{index + 1} "a" | "b"\n' for index in range(9000)) + 'a9000: "a"'
REFERENCE_CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(6000)},
}
CYCLE: dict = {}
CYCLE["items"] = CYCLE

REFUSED = [
    ({"regex": "a", "choices": ["a"]}, "regex and choices each constrain"),
    ({"regex": re.compile("a")}, "regex must be a string"),
    ({"regex": "a" * 262_145}, "regex has 262,145 characters; the limit is 262,144"),
    ({"regex": "(a"}, "regex cannot be enforced: .*unclosed group"),
    ({"regex": "(?=a)b"}, "look-around"),
    ({"regex": "\ud800"}, "not valid Unicode"),
    ({"choices": []}, "at least one string"),
    ({"choices": "ab"}, "at least one string"),
    ({"choices": ["a", 1]}, "each of choices must be a string"),
    ({"json_schema": "{"}, "not valid JSON"),
    ({"json_schema": "[" * 100_000}, "not valid JSON"),
    ({"json_schema": "[]"}, "must be a JSON object"),
    ({"json_schema": SamplingParams}, "model_json_schema"),
    ({"json_schema": {"const": float("nan")}}, "cannot be written as JSON"),
    ({"json_schema": {"enum": {1, 2}}}, "cannot be written as JSON"),
    ({"json_schema": CYCLE}, "cannot be written as JSON"),
    ({"json_schema": {"type": "strin"}}, "Invalid type: strin$"),
    ({"json_schema": {"type": "string", "minLength": 3, "maxLength": 2}}, "Unsatisfiable"),
    ({"json_schema": {"properties": {"a": {"uniqueItems": True}}}}, "uniqueItems"),
    ({"json_schema": {"not": {"type": "null"}}}, "Unimplemented.*not"),
    ({"json_schema": {"type": "string", "format": "isbn"}}, "Unknown format: isbn"),
    ({"json_schema": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "oneOf"),
    ({"json_schema": {"x-guidance": {"lenient": True}}}, "may not hold x-guidance"),
    ({"json_schema": {"items": {"enum": [1, [2**53 + 1]]}}}, "would be rounded"),
    ({"json_schema": {"$ref": "#/x/a~1b/0", "x": {"a/b": [{"const": 2**53 + 1}]}}}, "beyond 2"),
    ({"json_schema": {"items": {"$id": "a", "$ref": "#/x", "x": {"const": 2**53 + 1}}}}, "const or enum"),
    ({"json_schema": {"$ref": "a#/x", "$defs": {"a": {"$id": "a", "x": {}}}}}, "point only at"),
    ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
    ({"json_schema": {"pattern": "abc\\"}}, "pattern in json_schema ends in a backslash"),
    ({"regex": "abc\\"}, "regex ends in a backslash"),
    ({"json_schema": {"$ref": "#"}}, "no token can continue"),
    ({"json_schema": REFERENCE_CHAIN}, "chained too deeply"),
    ({"ebnf": 'start: %json {"x-guidance": {"lenient": true}, "uniqueItems": true}'}, "uniqueItems"),
    ({"ebnf": "root ::= missing"}, "'missing' not found .read as GBNF"),
    ({"ebnf": 'start: "a"\nb: ('}, r"2\(\d+\)"),
    ({"ebnf": "start: <unheard_of>"}, "unknown special token"),
    ({"ebnf": "start: <[512]>"}, "too large: 512"),
    ({"ebnf": "start: a\na[temperature=2]: /a+/"}, "temperature"),
    ({"ebnf": 'start: "xq" p::0\np::_ : "a" | p::incr([0:40]) "b"'}, "parametric rules"),
    ({"ebnf": 'start: /"/ %lark {\nstart: "x" p::0\np::_ : "a"\n}'}, "parametric rules .name"),
    ({"ebnf": RULE_CHAIN}, "chained too deeply"),
]


def new_checker():
    return GrammarChecker(Vocabulary(train_tokenizer("byte_level").to_str()), LIMITS)


@pytest.fixture(scope="module")
def checker():
    return new_checker()


def checked(checker, **params):
    return checker.judge(Validator({}, LIMITS, stream=False).params(params).sampling.grammar).lark


def admits(checker, **params):
    """Whether the grammar takes a whole text."""
    tokenizer = byte_tokenizer()
    start = compile_grammar(tokenizer, checked(checker, **params))
    return lambda text: (own := start.deep_copy()).consume_tokens(tokenizer.tokenize_str(text)) and own.is_accepting()


@functools.cache
def byte_tokenizer():
    return grammar_tokenizer(train_tokenizer("byte_level").to_str(), 512, [2])


@pytest.mark.parametrize(
    ("ebnf", "text"),
    [
        ('start: "::" /a::b/ %json {"const": "c::d"} // p::0', '::a::b"c::d"'),
        ('root ::= start\nstart ::= "b"', "b"),
        ('root ::= "start" [start] start restart # start\nstart ::= "::" start?\nrestart ::= "c"', "startt::::c"),
    ],
)
def test_text_that_only_looks_like_larks_syntax_is_left_alone(checker, ebnf, text):
    assert admits(checker, ebnf=ebnf)(text)


@pytest.mark.parametrize(("params", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_grammar_is_refused_by_its_cause(checker, params, message):
    with pytest.raises(InvalidRequestError, match=re.compile(message, re.DOTALL)) as refusal:
        checked(checker, **params)
    assert len(str(refusal.value)) < 500


def test_a_schema_may_be_nested_as_deeply_as_real_ones_are(checker):
    schema = {"type": "integer"}
    for _ in range(30):
        schema = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    assert "%json" in checked(checker, json_schema=schema)


@pytest.mark.parametrize("kind", ["number", "integer"])
def test_bounds_admit_exactly_what_jsonschema_does(checker, kind):
    tokenizer = byte_tokenizer()
    points = [-1.5, -1, 0, 0.5, 1, 3]
    for (low, high), lower, upper in itertools.product(
        itertools.combinations(points, 2), ["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"]
    ):
        schema = {"properties": {"const": {"type": [kind, "null"], lower: low, upper: high}}}
        start, judge = (
            compile_grammar(tokenizer, checked(checker, json_schema=schema)),
            jsonschema.Draft202012Validator(schema),
        )
        for value in ({"const": point} for point in points):
            is_allowed = start.deep_copy().consume_tokens(tokenizer.tokenize_str(json.dumps(value)))
            assert is_allowed == judge.is_valid(value), (schema, value)


def test_random_bounds_admit_the_numbers_that_share_their_digits(checker):
    rng = random.Random(0)
    for _ in range(150):
        scale = rng.choice([1, 10, 100, 1000])
        low = rng.choice([rng.randint(-3 * scale, 3 * scale), rng.randint(-2, 2) * scale, 2_000_000 * scale])
        ends = sorted(rng.choice([(low, low + (width := rng.randint(1, scale))), (-low, -low - width)]))
        keywords = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
        bounds = [(keyword, end / scale) for keyword, end in zip(keywords, ends, strict=True)]
        number = {"type": "number"} | dict(rng.sample(bounds, rng.choice([1, 2, 2])))
        schema = {"$ref": "#/components/x", "components": {"x": number}}
        takes, judge = admits(checker, json_schema=schema), jsonschema.Draft202012Validator(schema)
        for end, step, places in itertools.product(ends, [-1, -0.5, 0, 0.5, 1], range(5)):
            value = round((end + step) / scale, places)
            assert takes(text := f"{value + 0:.4f}".rstrip("0").rstrip(".")) == judge.is_valid(value), (number, text)
            assert judge.is_valid(value) or not takes(f"{value:.{places}f}"), (number, value)


@pytest.mark.parametrize(
    ("schema", "fitting", "breaking"),
    [
        ({"exclusiveMinimum": 0, "maximum": 1e-10}, "0.00000000005", "0"),
        ({"minimum": 0, "maximum": 0.95}, '"text"', "0.96"),
        ({"type": ["integer", "null"], "maximum": 1.95}, "1", "1.9"),
        ({"type": "number", "maximum": 0.95, "multipleOf": 0.25}, "0.75", "0.9"),
        ({"type": "integer", "exclusiveMinimum": 2**53}, str(2**53 + 8), str(2**53)),
        ({"type": "integer", "minimum": 2**53 + 1}, str(2**53 + 2), str(2**53)),
        ({"properties": {"a": {"type": "integer"}}}, '{"a":1,"é\\n":"x"}', '{"a":1,"\\u0061":"x"}'),
        ({"enum": ["\x01"]}, '"\\u0001"', '"a"'),
        ({"const": "\x7f"}, '"\\u007F"', '"a"'),
        ({"required": ["a"], "minProperties": 2}, '{"a":1,"b":2}', '{"a":1,"a":2}'),
        ({"format": "date-time"}, '"2024-02-29T10:00:00Z"', '"2023-02-29T10:00:00Z"'),
    ],
    ids=str,
)
def test_a_schema_admits_what_fits_it_and_not_its_near_miss(checker, schema, fitting, breaking):
    takes = admits(checker, json_schema=schema)
    assert takes(fitting) and not takes(breaking)


def test_a_date_is_a_day_of_the_calendar(checker):
    takes = admits(checker, json_schema={"type": "string", "format": "date"})
    for date in itertools.product([0, 4, 1900, 1996, 2000, 2023, 2024], range(1, 13), [1, 19, 28, 29, 30, 31]):
        try:
            is_real = bool(datetime.date(*date))
        except ValueError:
            is_real = False
        assert takes('"{:04}-{:02}-{:02}"'.format(*date)) == is_real, date


def test_a_grammar_that_would_take_minutes_is_cut_off_and_the_next_is_served(monkeypatch):
    monkeypatch.setattr(checker_module, "MAX_COMPILE_SECONDS", 0.2)
    checker = new_checker()
    with pytest.raises(InvalidRequestError, match=r"takes over 0\.2 s to compile"):
        checked(checker, regex="a?" * 100_000)
    assert checked(checker, regex="a?").startswith("start: /a?/")


def test_a_remote_reference_is_never_fetched(checker):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(InvalidRequestError, match="does not fetch"):
            checked(checker, json_schema={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"})
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_group_of_calls_tries_its_grammar_once_and_closing_ends_the_process(monkeypatch):
    asked, ask = [], checker_module._Trials.ask
    monkeypatch.setattr(checker_module._Trials, "ask", lambda self, text: asked.append(self.process) or ask(self, text))
    checker = new_checker()
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda _: checked(checker, choices=["a", "b"]), range(16)))) == 1
    assert len(asked) == 2  # the first gives it the vocabulary

    asked[0].kill()
    asked[0].wait()
    assert checked(checker, regex="b")
    checker.close()
    assert asked[-1] is not asked[0] and asked[-1].poll() is not None


def test_a_model_without_a_tokenizer_takes_no_grammar():
    with pytest.raises(InvalidRequestError, match="regex needs a tokenizer"):
        checked(GrammarChecker(None, LIMITS), regex="a")


def new_reader():
    spec = SimpleNamespace(vocab_size=512, context_length=2048, eos_token_ids=(2, 4), expert_layers=())
    info = SimpleNamespace(deployment=SimpleNamespace(spec=spec), pool_tokens=2048)
    return PromptReader(info, SimpleNamespace(json=train_tokenizer("byte_level").to_str()))


def test_calls_that_wait_for_their_grammars_hold_up_none_whose_grammar_is_known(monkeypatch):
    reader, intake, compiled, try_now = new_reader(), Intake(), threading.Event(), GrammarChecker._try

    async def call(params):
        read = functools.partial(reader.read, [5], params, {}, stream=False, grammars={})
        (sample,) = await intake.run(read, params)
        return (grammar := sample.request.sampling.grammar) and grammar.text.partition("\n")[0]

    async def story():
        await call({"regex": "a"})
        monkeypatch.setattr(GrammarChecker, "_try", lambda *arguments: compiled.wait() and try_now(*arguments))
        slow = asyncio.gather(*(call({"regex": f"b{index % 2}"}) for index in range(70)))
        caught_up = asyncio.ensure_future(intake.catch_up())
        try:
            assert await asyncio.wait_for(asyncio.gather(call({"regex": "a"}), call({})), 30) == ["start: /a/", None]
            assert not caught_up.done()
        finally:
            compiled.set()
        assert await slow == ["start: /b0/", "start: /b1/"] * 35
        with pytest.raises(InvalidRequestError, match="unclosed group"):
            await call({"regex": "("})

    asyncio.run(story())
    intake.close()


def test_a_calls_distinct_grammars_share_a_budget_and_may_outnumber_those_remembered(monkeypatch):
    monkeypatch.setattr(checker_module, "_REMEMBERED", 2)
    reader, distinct = new_reader(), [{"regex": f"a{index}"} for index in range(30)]
    once = reader.grammars.judge(Grammar("regex", "a0")).compile_ms
    read = functools.partial(reader.read, [[5]] * 30, options={}, stream=False)
    assert len(read([{"regex": "a0"} for _ in range(30)], budget=HTTP_BUDGET._replace(compile_ms=once))) == 30
    with pytest.raises(InvalidRequestError, match="distinct grammars take to compile is over 29"):
        read(distinct, budget=HTTP_BUDGET._replace(compile_ms=29))
    assert len(asyncio.run(Intake().run(functools.partial(read, distinct, grammars={})))) == 30
