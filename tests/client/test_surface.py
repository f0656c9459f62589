"""The names that users see."""

import inspect
import re
from pathlib import Path

import pdray


def test_the_package_exports_only_what_the_docs_show():
    code = " ".join(re.findall(r"`+([^`]+)`+", (Path(__file__).parents[2] / "docs/python-api.md").read_text()))
    public = {name for name, value in vars(pdray).items() if not (name.startswith("_") or inspect.ismodule(value))}
    assert public == set(pdray.__all__)
    assert public <= set(re.findall(r"\w+", code))


def test_both_clients_have_the_same_methods_and_signatures():
    def public(client):
        members = {name: member for name, member in inspect.getmembers(client) if not name.startswith("_")}
        return {
            name: "property" if isinstance(member, property) else inspect.signature(member).parameters
            for name, member in members.items()
        }

    assert public(pdray.Engine) == public(pdray.AsyncEngine)
    for name in public(pdray.Engine).keys() - {"name", "url", "weight_version", "is_sleeping", "stream"}:
        assert inspect.iscoroutinefunction(getattr(pdray.AsyncEngine, name)), name
        assert not inspect.iscoroutinefunction(getattr(pdray.Engine, name)), name
