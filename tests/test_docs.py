"""Runs the examples of the README and the docs on real engines.

A page's Python blocks run in order, in one namespace, and may use `await`. Without defining them they may use `engine`,
`model` (the same model in transformers) and `step`. A small random model stands in for any that is named.
"""

import ast
import asyncio
import contextlib
import inspect
import re
import shlex
from functools import cache

import httpx
import pytest
from transformers import AutoModelForCausalLM

import pdray
from pdray.protocol.settings import make_settings
from tests.engines import total, wait_until
from tests.models import save_random_model
from tests.pages import PAGES, ROOT, blocks, read
from tests.trained_tokenizers import save_tokenizer

TEMPLATE = '{{ tools or "" }}{# <tool_call>{"name": ...} #}'
TEMPLATE += "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
HUB_NAME = re.compile(r"[\w-]+/[\w.-]*\d[BM][\w.-]*")
DEFAULT_URL = re.compile(r"(http://)?(127\.0\.0\.1|localhost):30000")


class Stage:
    """What examples run against. Those that launch with equal settings share an engine, as a launch is slow."""

    def __init__(self, make_folder, stack):
        self._make_folder, self._stack, self._launch, self._engines = make_folder, stack, pdray.launch, {}
        self.folder = cache(self._save_model)
        self.engine = self.launch(self.folder("llama"))

    def _save_model(self, family):
        return str(save_tokenizer(save_random_model(self._make_folder(), family), "byte_level", chat_template=TEMPLATE))

    def launch(self, model=None, **settings):
        settings = {"model": model, "device": "cpu"} | settings | {"port": 0}
        if (key := make_settings(settings)) not in self._engines:
            self._engines[key] = self._stack.enter_context(self._launch(**settings))
        return self._stack.enter_context(pdray.connect(self._engines[key].name))

    def substitute(self, text):
        if HUB_NAME.fullmatch(text):
            return self.folder("qwen3_moe" if "-A3B" in text else "llama")
        return DEFAULT_URL.sub(self.engine.url, text).replace("path/to/checkpoint", self.folder("llama"))

    def run(self, page, block, namespace):
        tree = ast.increment_lineno(ast.parse(block.code), block.first_line - 1)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = self.substitute(node.value)
        # An earlier example may have closed an engine of its own by this name.
        namespace["engine"] = self.engine
        outcome = eval(compile(tree, ROOT / page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
        if inspect.iscoroutine(outcome):
            asyncio.run(outcome)


@pytest.fixture(scope="module")
def shared_stage(shared_ray, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Stage(lambda: tmp_path_factory.mktemp("model"), stack)


@pytest.fixture
def stage(shared_stage, monkeypatch):
    """A reader who has followed a page must be left with an engine that generates."""
    monkeypatch.setattr(pdray, "launch", shared_stage.launch)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield shared_stage
    engine = shared_stage.engine
    status = engine.status()
    engine.continue_generation()  # or one failure during a pause would hang every later page
    assert (status["gate"], status["problems"]) == ("open", [])
    wait_until(lambda: total(engine, "load") == 0)


@pytest.mark.parametrize("page", [page for page in PAGES if any(block.is_run for block in blocks(page, "python"))])
def test_a_pages_python_examples_run(stage, page):
    model = AutoModelForCausalLM.from_pretrained(stage.folder("llama"))
    namespace = {"__name__": "__main__", "model": model, "step": 7}
    for block in blocks(page, "python"):
        if block.is_run:
            stage.run(page, block, namespace)


def test_the_http_pages_curl_commands_succeed(stage):
    lines = [line for block in blocks("docs/http-api.md", "sh") for line in block.code.splitlines()]
    commands = [list(map(stage.substitute, shlex.split(line))) for line in lines if line.startswith("curl ")]
    assert commands
    for words in commands:
        (url,) = (word for word in words if word.startswith(stage.engine.url))
        body = words[words.index("-d") + 1] if "-d" in words else None
        reply = httpx.request("POST" if body or "POST" in words else "GET", url, content=body, timeout=120)
        assert reply.status_code == 200, (words, reply.text)


def test_the_family_that_the_docs_show_is_the_real_one():
    (excerpt,) = blocks("docs/models.md", "python")
    assert excerpt.code.strip() in read("pdray/model/families/llama.py")


@pytest.mark.parametrize("page", PAGES)
def test_no_python_example_escapes_the_parser_and_each_is_valid(page):
    found = blocks(page, "python")
    assert len(found) == len(re.findall(r"```\s*py", read(page), re.IGNORECASE))
    for block in found:
        ast.parse(block.code)
