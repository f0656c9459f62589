import pytest

from pdray.cli.main import parse


@pytest.mark.parametrize("command", ["serve", "check", "status", "stop", "bench"])
def test_every_command_prints_its_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([command, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith(f"usage: pdray {command}")
    assert ("90% of what is free" in text) == (command in ("serve", "check"))
