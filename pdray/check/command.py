"""Prints the check's findings, as lines or as JSON."""

import contextlib
import json
import sys
from collections import Counter
from typing import TextIO

import msgspec
from msgspec.structs import replace

from pdray.check.findings import Finding, Findings
from pdray.check.run import run_check
from pdray.check.versions import devices, versions
from pdray.protocol.settings import Settings


def check(settings: Settings, *, as_json: bool) -> int:
    """Returns the exit status."""
    lines = sys.stderr if as_json else sys.stdout
    findings = Findings(lambda finding: _show(finding, lines))
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints what its workers do
        hosts = run_check(findings, settings)
    counts = Counter(finding.outcome for finding in findings.all)
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped", file=lines)
    if as_json:
        report = {
            "passed": findings.passed,
            "versions": versions(),
            "devices": devices(),
            "hosts": {host.name: host.facts for host in hosts},
            "settings": replace(settings, api_key=None, admin_key=None),
            "checks": findings.all,
        }
        print(json.dumps(msgspec.to_builtins(report), indent=2))
    return 0 if findings.passed else 1


def _show(finding: Finding, file: TextIO) -> None:
    outcome = "FAILED" if finding.outcome == "failed" else finding.outcome
    print(f"{outcome:8} {finding.name}: {finding.why}", file=file)
    if finding.advice:
        print(f"{'':8} {'what to do' if finding.outcome == 'failed' else 'warning'}: {finding.advice}", file=file)
    file.flush()
