"""Holds the docs' look-up tables, links and cited names to the code."""

import dataclasses
import inspect
import re
import shlex
from functools import cache

import pytest
from msgspec.structs import fields

import pdray
from pdray.cli.main import parse
from pdray.protocol.budget import HTTP_BUDGET
from pdray.protocol.cluster import Counters
from pdray.protocol.options import Options
from pdray.protocol.setting_hints import unknown_setting
from pdray.protocol.settings import Settings, make_settings
from pdray.server import json_body
from tests.pages import PAGES, ROOT, blocks, code_spans, first_column, prose, read, rows, section
from tests.server.route_table import ROUTES

HTTP, PYTHON, SETTINGS = "docs/http-api.md", "docs/python-api.md", "docs/settings.md"
ALL_PAGES = [*PAGES, "CHANGELOG.md"]


def assert_defaults_agree(table, defaults):
    """A default that a cell gives in words is left to the reader."""
    assert first_column(table) == set(defaults)
    for names, shown, _ in rows(table):
        for default in (defaults[name] for name in code_spans(names)):
            if isinstance(default, bool | int | float):
                assert shown == (str(default).lower() if isinstance(default, bool) else f"{default:g}"), names
            elif isinstance(default, str):
                assert default in shown, names


def test_every_setting_is_listed_with_its_default():
    assert_defaults_agree(section(SETTINGS, "All settings"), {field.name: field.default for field in fields(Settings)})


def test_other_engines_settings_have_the_equivalents_that_errors_give():
    known = Settings.__struct_fields__
    for *theirs, ours in rows(section(SETTINGS, "Coming from vLLM or SGLang")):
        name = code_spans(ours)[0]
        for typed in set(code_spans(" ".join(theirs))) - {name}:
            assert f"equivalent is {name!r}" in unknown_setting(typed, known)


def test_the_settings_file_opens(tmp_path):
    (tmp_path / "pdray.yaml").write_text(blocks(SETTINGS, "yaml")[0].code)
    assert make_settings({}, tmp_path / "pdray.yaml").kv_tokens == 200_000


def test_every_sampling_parameter_is_listed_with_its_default():
    assert_defaults_agree(section(PYTHON, "`SamplingParams`"), vars(pdray.SamplingParams()))


def test_every_option_and_field_of_a_result_is_listed():
    options = {name for name in first_column(section(PYTHON, "Generating")) if name.isidentifier()}
    assert options == set(Options.__annotations__)
    shown = {field.name for field in dataclasses.fields(pdray.Result) if not field.name.startswith("route_")}
    assert first_column(section(PYTHON, "`Result`")) == shown | {"routed_experts"}


def test_every_method_is_shown_and_every_signature_is_the_real_one():
    pages = PYTHON, "docs/weight-updates.md"
    methods = {name for name in dir(pdray.Engine) if not name.startswith("_")}
    assert methods <= set(re.findall(r"(?:`|engine\.)(\w+)", "".join(map(read, pages))))
    calls = [re.fullmatch(r"(\w+)\((.*)\)", span) for page in pages for span in first_column(prose(page))]
    for name, shown in (call.groups() for call in calls if call and "..." not in call[2]):
        signature = inspect.signature(getattr(pdray.Engine if name in methods else pdray, name))
        real = [each for each in signature.parameters.values() if each.name != "self"]
        documented = inspect.signature(eval(f"lambda {shown}: None")).parameters.values()
        assert [(each.name, each.kind) for each in documented] == [(each.name, each.kind) for each in real], name
        assert all(ours.default in (theirs.default, ours.empty) for ours, theirs in zip(documented, real, strict=True))


def test_the_routes_are_those_that_are_served():
    spans = code_spans(prose(HTTP))
    shown = {match[1] for span in spans if (match := re.fullmatch(r"(?:GET |POST |DELETE )?(/[\w/.{}]+)", span))}
    assert shown == {path for _, path in ROUTES} | {"/docs", "/openapi.json"}


@pytest.mark.parametrize("route", [route for route in ROUTES if "requestBody" in ROUTES[route]], ids=" ".join)
def test_every_field_of_a_route_is_listed(route):
    path = route[1]
    schema = ROUTES[route]["requestBody"]["content"]["application/json"]["schema"]
    control = [row[1] for row in rows(section(HTTP, "Control and weights")) if path in code_spans(row[0])]
    heading = f"`POST {path}`" if path.endswith("/generate") else "OpenAI's routes"
    text = control[0] if control else section(HTTP, heading)
    assert set(schema["properties"]) <= set(code_spans(text))


def test_the_ignored_fields_are_exactly_those_listed():
    table = rows(section(HTTP, "Ignored fields"))
    shown = {path: sorted(code_spans(names)) for paths, names in table for path in code_spans(paths)}
    assert shown == {path: hints for (_, path), spec in ROUTES.items() if (hints := spec.get("x-ignored-fields"))}


def test_every_limit_of_a_request_is_listed():
    limits = [*HTTP_BUDGET, json_body.MAX_NESTING, json_body.MAX_CONTAINERS, json_body.MAX_STRINGS]
    limits += [json_body.MAX_ITEMS, json_body.MAX_DIGITS]
    assert {f"{limit:,}" for limit in limits} <= set(re.findall(r"\d+(?:,\d{3})*", section(HTTP, "Limits")))


def test_every_counter_of_a_node_is_listed():
    assert set(Counters.__struct_fields__) - {"oldest_since"} <= first_column(section(HTTP, "Health and nodes"))


@pytest.mark.parametrize("page", PAGES)
def test_pdray_takes_the_flags_that_a_page_gives_it(page):
    for block in blocks(page, "sh"):
        for command in re.findall(r"^pdray ([^&|>\n]+)", block.code.replace("\\\n", " "), re.MULTILINE):
            words = shlex.split(command, comments=True)
            assert parse(words).command == words[0]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ALL_PAGES)
def test_links_and_their_anchors_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@cache
def project_files():
    folders = ("pdray", "tests", "benchmarks", "deploy", "examples", "docs", ".ci")
    paths = [path for folder in folders for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]
    return [path for path in paths if "__pycache__" not in path.parts]


@pytest.mark.parametrize("page", PAGES)
def test_the_files_modules_and_targets_that_a_page_cites_exist(page):
    """A path may be given from any folder, as `core/dispatcher.py` is."""
    text, paths = read(page), [f"{path}{'/' * path.is_dir()}" for path in project_files()]
    cited = [span for span in code_spans(prose(page)) if re.fullmatch(r"\w[\w/-]*(\.py|/|/\w+\.\w+)", span)]
    for module in re.findall(r"python -m ((?:pdray|tests|benchmarks)(?:\.\w+)+)", text):
        stem = module.replace(".", "/")
        cited.append(f"{stem}/" if (ROOT / stem).is_dir() else f"{stem}.py")
    assert [name for name in cited if not any(path.endswith(f"/{name}") for path in paths)] == []
    targets = set(re.findall(r"^([\w-]+):", read("Makefile"), re.MULTILINE))
    assert set(re.findall(r"(?:^|`)make ([a-z][\w-]*)", text, re.MULTILINE)) <= targets


@cache
def source_words():
    return {word for path in project_files() if path.suffix == ".py" for word in re.findall(r"\w+", path.read_text())}


def test_the_names_that_the_architecture_cites_exist():
    spans = code_spans(prose("docs/architecture.md"))
    names = {word for span in spans if re.fullmatch(r"[\w.]+(\(\))?", span) for word in re.findall(r"\w+", span)}
    assert names - source_words() - {path.stem for path in project_files()} - {"py"} == set()
