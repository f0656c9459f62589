"""Any history that OpenAI's client can send renders as transformers renders its plain form."""

import json
import random
import subprocess
import sys
import typing
from types import SimpleNamespace

import pytest
from openai.types import chat
from transformers import AutoTokenizer

from pdray.client.prompts import PromptReader
from pdray.client.text.chat import ChatTemplate
from pdray.model.tokenizer_files import read_tokenizer
from pdray.protocol.errors import InvalidRequestError
from tests.engines import SMOL
from tests.model.driver import model_spec
from tests.tools import CONTENT_ONLY, TOOLS
from tests.trained_tokenizers import KINDS, random_text, save_tokenizer

# It knows four roles, as Qwen's does, and opens with the BOS, as Llama 3's does.
BY_ROLE = """{{ bos_token }}
{% for message in messages if message.role in ["system", "user", "assistant", "tool"] %}
<|im_start|>{{ message.role }} {{ message.name }}{{ message.tool_call_id }}
{{ message.content | trim }}
    {%- if "tool_calls" in message %}calls:
        {% for call in message.tool_calls %}{{ call.function.name }}({{ call.function.arguments | tojson }}){% endfor %}
    {% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""
VERBATIM = """{# "developer" #}{% for message in messages %}
{% generation %}{{ message | tojson(sort_keys=true) }}{% endgeneration %}{% endfor %}{{ tools is none }} {{ mood }}"""
HELLO = [{"role": "user", "content": "Say yes"}]


def content(rng, kinds=("text",)):
    """Like each maker below, it gives what is sent, and its plain form."""
    texts = [random_text(rng) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.5:
        return texts[0], texts[0]
    parts = [{"type": (kind := rng.choice(kinds)), kind: text} for text in texts]
    return parts, "\n".join(texts)


def function(rng):
    arguments = {"x": 7, "text": random_text(rng), "more": [None, {"y": 0.5}]}
    sent, plain = rng.choice([(json.dumps(arguments), arguments), ("{}", {}), ("", {}), ('{"x": ', '{"x": ')])
    return {"name": "add", "arguments": sent}, {"name": "add", "arguments": plain}


def tool_call(rng):
    sent, plain = function(rng)
    if rng.random() < 0.7:
        return tuple({"id": "c1", "type": "function", "function": each} for each in (sent, plain))
    plain = {"id": "c2", "type": "function", "function": {"name": "run", "arguments": {"input": "ls"}}}
    return {"id": "c2", "type": "custom", "custom": {"name": "run", "input": "ls"}}, plain


def assistant(rng):
    sent, text = rng.choice([content(rng, ("text", "refusal")), (None, "")])
    sent, plain = {"content": sent}, {"content": text}
    match rng.randrange(5):
        case 0:
            calls = [tool_call(rng) for _ in range(rng.randint(1, 2))]
            sent["tool_calls"], plain["tool_calls"] = map(list, zip(*calls, strict=True))
        case 1:
            sent["function_call"], called = function(rng)
            plain["tool_calls"] = [{"type": "function", "function": called}]
        case 2:
            sent, plain = {"refusal": "no"}, {"content": "no"}
        case 3:  # a reply that was dumped and sent back
            sent |= {"refusal": None, "audio": None, "function_call": None, "tool_calls": rng.choice([None, []])}
    return sent, plain


def message(rng, role, knows_developer):
    sent, plain = assistant(rng) if role == "assistant" else ({"content": each} for each in content(rng))
    if role == "function" and rng.random() < 0.3:
        sent, plain = {"content": None}, {"content": ""}
    shared = (
        {"tool_call_id": "c1"} if role == "tool" else {"name": "n"} if role == "function" or rng.random() < 0.3 else {}
    )
    plain_role = {"function": "tool", "developer": "developer" if knows_developer else "system"}.get(role, role)
    return {"role": role} | sent | shared, {"role": plain_role} | plain | shared


def fields_by_role():
    hints = [typing.get_type_hints(shape) for shape in typing.get_args(chat.ChatCompletionMessageParam)]
    return {typing.get_args(fields["role"])[0]: set(fields) for fields in hints}


def tokenizer_and_reader(folder, kind, template):
    save_tokenizer(folder, kind, chat_template=template)
    info = SimpleNamespace(deployment=SimpleNamespace(spec=model_spec(context_length=1 << 16)), pool_tokens=1 << 16)
    return AutoTokenizer.from_pretrained(folder), PromptReader(info, read_tokenizer(folder, "llama")[0])


def encode_chat(reader, messages, variables):
    return reader.encode(reader.chat_template.render(messages, variables), add_special_tokens=False)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", [BY_ROLE, VERBATIM], ids=["by role", "verbatim"])
def test_every_shape_of_message_renders_as_its_plain_form(tmp_path, kind, template):
    (tokenizer, reader), rng = tokenizer_and_reader(tmp_path, kind, template), random.Random(0)
    seen = {role: set() for role in fields_by_role()}
    for _ in range(100):
        roles = rng.choices(list(seen), k=rng.randint(1, 5))
        sent, plain = map(list, zip(*(message(rng, role, template is VERBATIM) for role in roles), strict=True))
        variables = {"add_generation_prompt": rng.random() < 0.5, "mood": "calm"}
        assert encode_chat(reader, sent, variables) == tokenizer.apply_chat_template(plain, **variables)["input_ids"]
        for each in sent:
            seen[each["role"]] |= each.keys()
    assert seen == fields_by_role()


def test_final_message_is_continued_as_in_transformers(tmp_path):
    tokenizer, reader = tokenizer_and_reader(tmp_path, "byte_level", BY_ROLE)
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    tokens = encode_chat(reader, messages, {"continue_final_message": True})
    assert tokens == tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert tokenizer.decode(tokens).endswith("\nWell,")


def test_tools_pick_the_template_that_is_named_for_them(tmp_path):
    named = [{"name": "default", "template": BY_ROLE}, {"name": "tool_use", "template": VERBATIM}]
    tokenizer, reader = tokenizer_and_reader(tmp_path, "byte_level", named)
    for tools in None, [{"type": "function", "function": {"name": "add"}}]:
        variables = {"tools": tools, "add_generation_prompt": True}
        assert encode_chat(reader, HELLO, variables) == tokenizer.apply_chat_template(HELLO, **variables)["input_ids"]


def test_tools_that_the_template_would_leave_out_are_refused():
    sometimes = "{% if tools and messages | length == 1 %}{{ tools }}{% endif %}" + BY_ROLE
    assert "'run'" in ChatTemplate(sometimes, {}).render(HELLO, {}, tools=TOOLS)
    for template in sometimes, AutoTokenizer.from_pretrained(SMOL).chat_template:
        with pytest.raises(InvalidRequestError, match="leaves tools out"):
            ChatTemplate(template, {}).render([{"role": "user", "content": "run now"}] * 2, {}, tools=TOOLS)


def test_a_template_that_reads_only_content_is_shown_past_calls_and_reasoning():
    reply = past_calls(1, '{"x": 1}')[0] | {"content": "Wait.", "reasoning_content": "Hm."}
    shown = '<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|im_end|>'
    assert shown in ChatTemplate(CONTENT_ONLY, {}).render([reply], {})


def test_text_from_a_template_gets_one_bos(tmp_path):
    tokenizer, reader = tokenizer_and_reader(tmp_path, "sentencepiece", BY_ROLE)
    text = tokenizer.apply_chat_template(HELLO, tokenize=False)
    assert tokenizer.encode(text)[:2] == [1, 1]
    (sample,) = reader.read(text, {}, {}, stream=False)
    assert list(sample.request.prompt) == reader.encode(text) == tokenizer.apply_chat_template(HELLO)["input_ids"]
    assert reader.encode("yes")[0] == 1
    assert reader.encode("<s><s>", add_special_tokens=False) == [1, 1]


@pytest.mark.parametrize(
    ("messages", "variables", "error"),
    [
        ([], {}, "messages is empty"),
        ([{"content": "a"}], {}, r"messages\[0\].role must be"),
        ([*HELLO, {"role": "usr", "content": "no"}], {}, "leaves out messages with the role 'usr'"),
        *(
            ([{"role": "user", "content": [{"type": kind, kind: {}}]}], {}, f"not '{kind}'")
            for kind in ("image_url", "input_audio", "file")
        ),
        ([{"role": "user", "content": 0}], {}, "content must be a string or a list"),
        ([{"role": "assistant", "audio": {"id": "a"}}], {}, "audio is not supported"),
        ([{"role": "assistant", "tool_calls": "f"}], {}, "tool_calls must be a list"),
        ([{"role": "assistant", "tool_calls": [{"id": "c"}]}], {}, r"tool_calls\[0\] must give a function's name"),
        (HELLO, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        (HELLO, {"chat_template": "{{ 1 }}"}, "cannot hold chat_template"),
    ],
)
def test_what_cannot_be_rendered_is_refused_by_name(messages, variables, error):
    with pytest.raises(InvalidRequestError, match=error):
        ChatTemplate(BY_ROLE, {}).render(messages, variables)


def past_calls(count, arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}] * count


@pytest.mark.parametrize(
    ("messages", "variables", "error"),
    [
        (past_calls(1, "[%s[]]" % ("[]," * (1 << 18))), {}, "over 524,288 items"),
        (past_calls(1 << 9, "[%s[]]" % ("[]," * (1 << 9))), {}, "over 524,288 items"),
        (HELLO, {"tools": [{"x": [0] * (1 << 19)}]}, "over 524,288 items"),
        ([{"role": "a b " * 1000}], {}, "roles has 4,000 characters"),
    ],
    ids=["one call", "many calls", "tools", "a role"],
)
def test_a_conversation_of_tiny_items_is_refused_before_they_are_decoded(messages, variables, error):
    with pytest.raises(InvalidRequestError, match=error):
        ChatTemplate(BY_ROLE, {}).render(messages, variables)


def test_a_long_episode_with_a_role_that_the_template_prints_is_rendered():
    episode = [*past_calls(2000, json.dumps({"code": "f(a, b)\n" * 100})), {"role": "Observation", "content": "ok"}]
    text = ChatTemplate("{% for message in messages %}{{ message.role }} {% endfor %}", {}).render(episode, {})
    assert text == "assistant " * 2000 + "Observation "


def test_template_stays_in_its_sandbox():
    with pytest.raises(InvalidRequestError, match="SecurityError"):
        ChatTemplate("{{ messages.__class__.__mro__ }}", {}).render(HELLO, {})


def test_only_chat_imports_transformers_and_nothing_imports_torch():
    program = f"""
import sys, pdray.client.engine, pdray.client.text.chat as chat
assert not {{"torch", "transformers"}} & set(sys.modules)
chat.import_renderer()
loaded = set(sys.modules)
chat.ChatTemplate({BY_ROLE!r}, {{}}).render({HELLO}, {{}})
assert "torch" not in loaded and not [name for name in set(sys.modules) - loaded if not name.startswith("jinja2")]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
