"""Runs a function in a network namespace of its own, whose loopback can be throttled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def throttle(megabytes_per_second):
    """Of the loopback of the caller, which must be inside `run_apart`."""
    assert os.environ.get("PDRAY_TEST_NAMESPACE") == os.readlink("/proc/self/ns/net")
    rate = f"rate {megabytes_per_second}mbps burst 100kb limit 8mb"
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", "tbf", *rate.split()], check=True)


def run_apart(function, **variables):
    """Returns what it printed."""
    unshare = ["unshare", "--net", "--map-root-user"]
    if subprocess.run([*unshare, "tc", "qdisc", "add", "dev", "lo", "root", "tbf", *_ANY_RATE]).returncode:
        pytest.skip("needs a network namespace in which to throttle a link")
    enter = 'ip link set dev lo up && PDRAY_TEST_NAMESPACE=$(readlink /proc/self/ns/net) exec "$@"'
    call = f"from {function.__module__} import {function.__name__} as function; function()"
    run = subprocess.run(
        [*unshare, "sh", "-c", enter, "sh", sys.executable, "-c", call],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"UCX_TLS": "tcp"} | variables,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


_ANY_RATE = ["rate", "1mbps", "burst", "100kb", "limit", "1mb"]
