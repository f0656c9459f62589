import subprocess
import sys

import pytest

PROGRAM = """
import psutil
from pdray.cli import main

def serve(parsed):
    settings = main.settings_of(parsed)
    print(settings.api_key, settings.admin_key, settings.decode, *psutil.Process().cmdline()[3:])

main._serve = main._check = serve
main.main()
"""


@pytest.mark.parametrize("command", ["serve", "check"])
def test_keys_given_as_flags_take_effect_but_leave_the_command_line(monkeypatch, command):
    monkeypatch.setenv("PDRAY_API_KEY", "overridden")
    flags = ["--api-key", "first", "--decode", "3", "--admin-key=second"]
    shown = subprocess.check_output([sys.executable, "-c", PROGRAM, command, "org/model", *flags], text=True)
    assert shown.split() == ["first", "second", "3", command, "org/model", "--decode", "3"]
