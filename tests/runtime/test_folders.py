import os
import re
import subprocess
import sys

import pytest

from pdray.protocol.errors import LaunchError
from pdray.runtime import folders, local_engines


@pytest.fixture
def records(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "pdray" / os.uname().nodename


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"\xff\xfe", b'{"address": "a"}', b'{"address": "a", "pid": -1, "started": 0}']
)
def test_a_bad_record_is_ignored_and_its_name_is_free(records, content):
    (records / "folder.json").mkdir(parents=True)
    (records / "bad.json").write_bytes(content)
    with local_engines.listed("good", "127.0.0.1:1"):
        assert local_engines.addresses() == {"good": "127.0.0.1:1"}
        with local_engines.listed("bad", "127.0.0.1:2"):
            assert local_engines.addresses()["bad"] == "127.0.0.1:2"


def test_looking_for_engines_writes_nothing(records):
    assert local_engines.addresses() == {}
    assert not records.parent.exists()


def test_a_folder_that_another_user_made_for_ray_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(LaunchError, match="pdray-54321 belongs to another user"):
        folders.ray_folder()


LAUNCHES = """
import os, sys, pdray
for case in sys.argv[1:]:
    variable, _, folder = case.partition("=")
    os.environ.update({"HOME": os.getcwd(), "TMPDIR": os.getcwd(), variable: os.path.abspath(folder)})
    try:
        pdray.launch("absent/model")
    except pdray.LaunchError as error:
        print(error)
assert "torch" not in sys.modules
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount")
def test_a_full_or_read_only_folder_is_named_before_anything_slow(tmp_path):
    mounts = "mkdir full ro && mount -t tmpfs -o size=64k none full && mount -t tmpfs -o ro none ro"
    cases = [f"{variable}={folder}" for variable in ("HOME", "TMPDIR") for folder in ("full", "ro")]
    command = ["unshare", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh", sys.executable, "-c", LAUNCHES, *cases]
    environment = {name: value for name, value in os.environ.items() if name not in ("XDG_CACHE_HOME", "RAY_TMPDIR")}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment | {"HF_HUB_OFFLINE": "1"}, text=True)
    assert re.findall(rf"cannot write to {tmp_path}/(\w+)/\S+: (\S+) .* set (\w+)", printed) == [
        ("full", "No", "XDG_CACHE_HOME"),
        ("ro", "Read-only", "XDG_CACHE_HOME"),
        ("full", "No", "RAY_TMPDIR"),
        ("ro", "Read-only", "RAY_TMPDIR"),
    ]
