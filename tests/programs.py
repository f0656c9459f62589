"""The programs that tests run, fetched without root: `python -m tests.programs` unpacks the missing ones."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / ".programs"
DEBIAN_PACKAGES = {
    "prometheus": "prometheus",
    "promtool": "prometheus",
    "strace": "strace",
    "ip": "iproute2",
    "tc": "iproute2",
}
INTERPRETER_TRITON = "3.9.0"  # earlier interpreters fail on loop bounds that are known only at run time
STRICT = "PDRAY_TESTS_NEED_PROGRAMS"


def put_on_path():
    os.environ["PATH"] += os.pathsep + str(FOLDER / "bin")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            _go_without(program)


def interpreter_environment():
    """The variables with which a new process runs Triton kernels on a CPU."""
    if _triton_version(sys.path) == INTERPRETER_TRITON:
        return {"TRITON_INTERPRET": "1"}
    if _triton_version([FOLDER / "triton"]) != INTERPRETER_TRITON:
        _go_without("triton")
    path = filter(None, [str(FOLDER / "triton"), os.environ.get("PYTHONPATH")])
    return {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(path)}


def fetch():
    put_on_path()
    FOLDER.mkdir(exist_ok=True)
    if missing := [program for program in DEBIAN_PACKAGES if not shutil.which(program)]:
        _attempt(missing, lambda: _unpack_from_debian(missing))
    if INTERPRETER_TRITON not in (_triton_version(sys.path), _triton_version([FOLDER / "triton"])):
        _attempt(["triton"], _install_triton)


def _go_without(program):
    record = FOLDER / f"{program}.error"
    why = f"it could not be fetched: {record.read_text()}" if record.exists() else "`make test` fetches it"
    wanted = f"Triton {INTERPRETER_TRITON}" if program == "triton" else program
    (pytest.fail if os.environ.get(STRICT) else pytest.skip)(f"needs {wanted}; {why}")


def _attempt(programs, action):
    print(f"Fetching {', '.join(programs)} for the tests", flush=True)
    try:
        action()
    except (OSError, subprocess.SubprocessError) as error:
        why = " ".join((getattr(error, "stderr", None) or str(error)).split())[-300:]
        print(f"That failed, so their tests cannot run: {why}")
        for program in programs:
            (FOLDER / f"{program}.error").write_text(why)
    else:
        for program in programs:
            (FOLDER / f"{program}.error").unlink(missing_ok=True)


def _install_triton():
    """A CUDA build of torch pins a Triton of its own, which must stay."""
    apart = ["--upgrade", "--target", FOLDER / "triton"] if _triton_version(sys.path) else []
    _run(sys.executable, "-m", "pip", "install", "--no-deps", *apart, f"triton=={INTERPRETER_TRITON}")


def _unpack_from_debian(programs):
    """apt gets lists and a cache of its own, and downloads the libraries that this machine lacks too."""
    root = FOLDER / "root"
    with tempfile.TemporaryDirectory() as name:
        state = Path(name)
        for part in "lists/partial", "archives/partial":
            (state / part).mkdir(parents=True)
        (state / "apt.conf").write_text(f"""
            Dir::State::Lists "{state}/lists"; Dir::Cache "{state}"; Dir::Cache::Archives "{state}/archives";
            Debug::NoLocking "true"; Acquire::Retries "1"; Acquire::http::Timeout "30";
            #clear APT::Update::Post-Invoke;
            #clear APT::Update::Post-Invoke-Success;
        """)
        apt = ["apt-get", "--config-file", state / "apt.conf", "--quiet", "--yes"]
        _run(*apt, "update", check=False)  # a source that has nothing to do with these may be down
        packages = {DEBIAN_PACKAGES[program] for program in programs}
        _run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
        for package in (state / "archives").glob("*.deb"):
            _run("dpkg-deb", "--extract", package, root)
    libraries = os.pathsep.join(sorted({str(library.parent) for library in root.rglob("lib*.so*")}))
    search = os.pathsep.join(str(root / part) for part in ("usr/bin", "usr/sbin", "bin", "sbin"))
    (FOLDER / "bin").mkdir(exist_ok=True)
    for program in programs:
        if not (real := shutil.which(program, path=search)):
            raise FileNotFoundError(f"the package {DEBIAN_PACKAGES[program]} does not have {program} on this system")
        variables = f"LD_LIBRARY_PATH={shlex.quote(libraries)}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}} " * bool(
            libraries
        )
        (FOLDER / "bin" / program).write_text(f'#!/bin/sh\n{variables}exec {shlex.quote(real)} "$@"\n')
        (FOLDER / "bin" / program).chmod(0o755)


def _triton_version(path):
    return next((found.version for found in metadata.distributions(name="triton", path=list(map(str, path)))), None)


def _run(*command, check=True):
    subprocess.run(command, check=check, capture_output=True, text=True, timeout=600)


if __name__ == "__main__":
    fetch()
