"""`make gpu`: runs the check, the GPU tests and the GPU benchmarks, and writes one report.

Each part takes under ten minutes and adds to the report, so they may be run one at a time. With no GPU it rehearses.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_report import REHEARSAL_NOTICE, Record, render

ROOT = Path(__file__).parents[1]
PART_SECONDS = 540.0
_GRACE_SECONDS = 20.0
_LOG_TAIL = 40
_CHECK_REPORT = re.compile(r'^\{\n  "passed".*', re.MULTILINE | re.DOTALL)

_PYTEST = "pytest -q -p no:cacheprovider --continue-on-collection-errors -m gpu"
PARTS = {
    "check": "pdray check --json",
    "engine": f"{_PYTEST} tests/gpu/test_engine.py",
    "large": "benchmarks.gpu large",
    "small": "benchmarks.gpu small",
    "attention": "benchmarks.gpu_attention",
    "update": "benchmarks.gpu update",
    "nccl": f"{_PYTEST} tests/gpu/test_nccl.py",
    "sleep": f"{_PYTEST} tests/gpu/test_sleep.py",
    "colocated": "benchmarks.gpu sleep",
    "soak": f"{_PYTEST} tests/gpu/test_soak.py",
    "runner": f"{_PYTEST} tests/model tests/cluster/test_updates.py -k 'not (triton or determinism or drafts)'",
    "kernels": f"{_PYTEST} tests/model -k test_triton",
    "groups": "benchmarks.gpu groups",
    "experts": "benchmarks.gpu_experts qwen3",
    "hybrid": "benchmarks.gpu_experts qwen3_5",
    "bits": f"{_PYTEST} tests/cluster/test_determinism.py tests/model/test_determinism.py",
    "deterministic": "benchmarks.gpu deterministic",
    "drafts": f"{_PYTEST} tests/model/test_drafts.py",
    "speculation": "benchmarks.gpu speculation",
    "qwen3": f"{_PYTEST} tests/cluster/test_accuracy.py -k qwen3",
    "families": f"{_PYTEST} tests/cluster/test_accuracy.py -k 'not qwen3'",
    "states": f"{_PYTEST} tests/cluster/test_families.py",
}
"""What follows `python -m`, the most informative first."""

_DESCRIBE_MACHINE = """
import platform, torch
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(f"{', '.join(names) or 'No GPU'}; Python {platform.python_version()}, torch {torch.__version__}")
"""


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all of: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / ".gpu/report", help="the folder for the report and the logs")
    parsed = parser.parse_args(arguments)
    if unknown := [name for name in parsed.parts if name not in PARTS]:
        parser.error(f"there is no part named {unknown[0]!r}; choose from {', '.join(PARTS)}")

    machine = subprocess.run([sys.executable, "-c", _DESCRIBE_MACHINE], stdout=subprocess.PIPE, text=True, check=True)
    rehearsal = machine.stdout.startswith("No GPU") or os.environ.get("REHEARSE") == "1"
    folder: Path = parsed.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name, record in _stored(folder).items():
        if not parsed.parts or record["rehearsal"] != rehearsal:
            (folder / f"{name}.json").unlink()

    outcomes = []
    for name in parsed.parts or PARTS:
        print(f"{name}: ", end="", flush=True)
        record = run_part(PARTS[name], folder / f"{name}.log", rehearsal) | {"machine": machine.stdout.strip()}
        print(f"{record['outcome']} in {record['seconds']:.0f} s; {record['summary']}", flush=True)
        outcomes.append(record["outcome"])
        (folder / f"{name}.json").write_text(json.dumps(record, indent=2))
        (folder / "report.md").write_text(render(list(PARTS), _stored(folder)))
    print(f"The report is {folder / 'report.md'}.", REHEARSAL_NOTICE.replace("**", "") if rehearsal else "")
    return int("failed" in outcomes)


def run_part(command: str, log: Path, rehearsal: bool) -> Record:
    began = time.monotonic()
    status, output = _run(command, log, rehearsal)
    figures = [json.loads(line) for line in output.splitlines() if line.startswith('{"what"')]
    checks = json.JSONDecoder().raw_decode(report[0])[0]["checks"] if (report := _CHECK_REPORT.search(output)) else []
    text = log.read_text(errors="replace")
    counts = re.findall(r"^=* ?(\d+ (?:passed|failed|skipped|errors?)\b.*?)(?: in [\d.]+s.*)?$", text, re.MULTILINE)
    summary = counts[-1] if counts else f"{len(figures)} figures"
    short = [] if rehearsal else [figure for figure in figures if figure["verdict"] == "below the least"]
    if status is None:
        summary = f"stopped after {PART_SECONDS:g} s, with {summary}"
    elif status and (missing := re.findall(r"No module named '?([\w.]+)", text)):
        summary += f"; this Python lacks {missing[-1]}"
    elif short:
        summary += f", {len(short)} below the least"
    ran_nothing = bool(counts) and "passed" not in summary
    return {
        "outcome": "failed" if status != 0 or short else "skipped" if ran_nothing else "passed",
        "summary": summary,
        "rehearsal": rehearsal,
        "seconds": time.monotonic() - began,
        "ended": time.strftime("%Y-%m-%d %H:%M"),
        "figures": figures,
        "checks": checks,
        "log_tail": text.splitlines()[-_LOG_TAIL:],
    }


def _run(command: str, log: Path, rehearsal: bool) -> tuple[int | None, str]:
    """Returns the exit status, which is None if time ran out, and the standard output. The log ends with that."""
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        **({"REHEARSE": "1", "CUDA_VISIBLE_DEVICES": ""} if rehearsal else {}),
    }
    with log.open("w") as errors, tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *shlex.split(command)],
            cwd=ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end(process)
        output.seek(0)
        errors.write(printed := output.read())
    return status, printed


def _end(process: subprocess.Popen[bytes]) -> None:
    """An interrupt lets it stop its engine. Nothing may be left to hold the GPU against the next part."""
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _stored(folder: Path) -> dict[str, Record]:
    return {name: json.loads(path.read_text()) for name in PARTS if (path := folder / f"{name}.json").exists()}


if __name__ == "__main__":
    sys.exit(main())
