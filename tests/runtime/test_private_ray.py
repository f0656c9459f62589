"""A private cluster lets in only those who have its user's token, whatever Ray's release does by default."""

import os
import subprocess
import sys

import pytest
import ray

from pdray.runtime.private_ray import LOOPBACK_ONLY, require_folders

JOINS = """
import sys, ray
print(ray._raylet.GcsClient(sys.argv[1]).internal_kv_exists(b"absent", None, 10))
"""


def test_a_new_token_is_kept_and_only_its_user_can_read_it(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH":
        monkeypatch.delenv(name, raising=False)
    require_folders()
    (token,) = (tmp_path / ".ray").iterdir()
    first = token.read_text()
    require_folders()
    assert (token.name, token.stat().st_mode & 0o777, len(first)) == ("auth_token", 0o600, 64)
    assert token.read_text() == first


@pytest.mark.long
def test_a_program_with_another_token_is_refused(shared_ray):
    def join(**variables):
        command = [sys.executable, "-c", JOINS, ray.get_runtime_context().gcs_address]
        environment = os.environ | LOOPBACK_ONLY | {"RAY_py_gcs_connect_timeout_s": "5"} | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert join().stdout == "False\n"
    refused = join(RAY_AUTH_TOKEN="0" * 64)
    assert refused.returncode and "auth" in refused.stderr.lower()
