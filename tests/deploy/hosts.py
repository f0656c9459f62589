"""Three hosts on one machine, each with its own network and processes. They have no route to anywhere else."""

import contextlib
import functools
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import psutil

from tests.engines import wait_until

ROOT = Path(__file__).parents[2]
ADDRESSES = {"head": "10.77.0.1", "prefill": "10.77.0.2", "decode": "10.77.0.3"}

_SERVE_CALLS = """
import os, pickle, sys, traceback
replies = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while sys.stdin.buffer.peek(1):
    try:
        reply = pickle.load(sys.stdin.buffer)(), None
    except Exception:
        reply = None, traceback.format_exc()
    pickle.dump(reply, replies)
    replies.flush()
"""


def documented(title):
    """The commands of docs/deploy.md that open with this comment."""
    return re.search(rf"```sh\n# {title}\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)[1]


class Host:
    def __init__(self, name, folder, stack):
        self.name, self.home, self._stack = name, folder / name, stack
        (self.home / ".ray").mkdir(parents=True)
        (self.home / ".ray/auth_token").write_text("0123456789abcdef" * 4)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for a cloud's metadata service
        self._environment = {name: value for name, value in os.environ.items() if not re.match("RAY_|UCX_", name)} | {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{ROOT}:{Path(__file__).parent / 'site'}",
            "HEAD": ADDRESSES["head"],
            "HERE": ADDRESSES[name],
            "POOL": name,
            "PDRAY_API_KEY": "for-generation",
            "PDRAY_ADMIN_KEY": "for-control",
            "UCX_TLS": "tcp",  # the hosts share a kernel, through which UCX would copy
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_OVERRIDE_RESOURCES": json.dumps({} if name == "head" else {"GPU": 3, f"{name}_slot": 1}),
            "RAY_prestart_worker_first_driver": "0",
            "RAY_enable_metrics_collection": "0",
        }
        # Every process of the host ends with its first, and that ends with its input.
        first = "mkdir -p /tmp/ray && mount -t tmpfs ray /tmp/ray && echo up && exec cat"
        unshare = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "sh", "-c", first]
        parent = stack.enter_context(subprocess.Popen(unshare, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert parent.stdout.readline() == b"up\n"
        self.pid = wait_until(psutil.Process(parent.pid).children)[0].pid
        self._python = None

    def start(self, *command, **options):
        enter = ["nsenter", "--target", str(self.pid), "--net", "--pid", "--mount", "env", f"--chdir={self.home}"]
        return subprocess.Popen([*enter, *command], env=self._environment, **options)

    def run(self, script, status=0):
        """Returns all that a shell script printed."""
        with (self.home / "output").open("w+") as output:  # not a pipe, which daemons would keep open
            code = self.start("sh", "-ec", script, stdin=subprocess.DEVNULL, stdout=output, stderr=output).wait()
        printed = (self.home / "output").read_text()
        assert code == status, printed
        return printed

    def kill_programs(self):
        """Ends the daemons that scripts left on this host."""
        for process in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def call(self, function, *arguments):
        """Returns `function(*arguments)`, from a Python on this host that lives as long as the host."""
        if self._python is None:
            self._python = self.start(sys.executable, "-c", _SERVE_CALLS, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._stack.callback(self._python.stdin.close)
        pickle.dump(functools.partial(function, *arguments), self._python.stdin)
        self._python.stdin.flush()
        result, failure = pickle.load(self._python.stdout)
        assert failure is None, failure
        return result


@contextlib.contextmanager
def three_hosts(folder):
    """The head's `eth0` is also the switch, and its ports are named after the other two hosts."""
    with contextlib.ExitStack() as stack:
        head, *workers = (Host(name, folder, stack) for name in ADDRESSES)
        head.run("ip link add name eth0 address 02:00:00:00:00:01 type bridge")
        for worker in workers:
            link = ["ip", "link", "add", "name", worker.name, "netns", str(head.pid), "type", "veth", "peer", "name"]
            enter = ["nsenter", "--target", str(head.pid), "--net"]
            subprocess.run([*enter, *link, "eth0", "netns", str(worker.pid)], check=True)
            head.run(f"ip link set dev {worker.name} master eth0 up")
        for host in head, *workers:
            host.run("""
                ip link set dev lo up; ip address add "$HERE/24" dev eth0; ip link set dev eth0 up
                # As Docker leaves it: the same address on every host, leading nowhere.
                ip link add name docker0 type veth peer name container
                ip address add 172.17.0.1/16 dev docker0; ip link set dev docker0 up; ip link set dev container up
            """)
        yield head, *workers
