"""What happens where TRL is missing, or is another release."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.pages import ROOT


def error_of_import(folder):
    code = f"import sys; sys.path.insert(0, {str(folder)!r}); import pdray; print('ok'); import pdray.integrations.trl"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, timeout=60)
    assert run.stdout == "ok\n"
    return run.stderr.splitlines()[-1]


@pytest.mark.skipif(find_spec("trl") is not None, reason="TRL is installed")
def test_only_the_integration_needs_trl(tmp_path):
    assert "needs TRL, which is not installed; run `pip install 'pdray[trl]'`" in error_of_import(tmp_path)


def test_another_release_is_refused_by_its_number(tmp_path):
    (tmp_path / "trl-1.200.0.dist-info").mkdir()
    (tmp_path / "trl-1.200.0.dist-info" / "METADATA").write_text("Name: trl\nVersion: 1.200.0\n")
    assert "ImportError: pdray.integrations.trl needs TRL 1.20, not 1.200.0" in error_of_import(tmp_path)
