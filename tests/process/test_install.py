import subprocess
import sys
from pathlib import Path

import pytest

from tests.engines import SMOL
from tests.http import post
from tests.serving import serving

ROOT = Path(__file__).parents[2]


@pytest.mark.install
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves_outside_the_checkout(source, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, pdray = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/pdray"
    subprocess.run([pip, "install", "--quiet", "--constraint", ROOT / "constraints.txt", requirement], check=True)

    with serving(SMOL, "--min-handoff-tokens", 1, command=[pdray], cwd=tmp_path) as server:
        prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
        assert "Paris" in post(server, "/generate", text=prompt, sampling_params={"temperature": 0}).json()["text"]
