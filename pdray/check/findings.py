"""Runs each line of the check under a deadline, and keeps what came of it."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from ray.exceptions import RayTaskError

from pdray.protocol.errors import PdrayError

R = TypeVar("R")

PATIENCE = 60.0
REPORT_IT = "report it, with the output of `pdray check --json`"


class Finding(Struct, frozen=True):
    outcome: Literal["passed", "failed", "skipped"]
    why: str
    advice: str = ""  # on a line that has passed, this is a warning
    name: str = ""
    seconds: float = 0.0
    figures: dict[str, float | str] = {}


def passed(why: str) -> Finding:
    return Finding("passed", why)


def failed(why: str, advice: str = "") -> Finding:
    return Finding("failed", why, advice)


def skipped(why: str) -> Finding:
    return Finding("skipped", why)


class Findings:
    def __init__(self, on_finding: Callable[[Finding], None] = lambda finding: None) -> None:
        self.all: list[Finding] = []
        self._on_finding = on_finding

    @property
    def passed(self) -> bool:
        return all(finding.outcome != "failed" for finding in self.all)

    def run(self, name: str, line: Callable[[], Finding], advice: str, patience: float = PATIENCE) -> Finding:
        """`advice` is for a failure that brings none of its own."""
        began = time.monotonic()
        try:
            finding = within(patience, line)
        except Exception as error:
            finding = failed(describe_error(error))
        if finding.outcome == "failed" and not finding.advice:
            finding = replace(finding, advice=advice)
        return self.add(name, replace(finding, seconds=round(time.monotonic() - began, 1)))

    def add(self, name: str, finding: Finding) -> Finding:
        self.all.append(finding := replace(finding, name=name))
        self._on_finding(finding)
        return finding


def in_background(action: Callable[[], R]) -> Future[R]:
    """On a thread that the process does not wait for, as the action may hang."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="pdray-check", daemon=True).start()
    return future


def within(seconds: float, action: Callable[[], R]) -> R:
    future = in_background(action)
    try:
        future.exception(seconds)
    except TimeoutError:
        raise TimeoutError(f"it did not end within {seconds:g} s") from None
    return future.result()


def describe_error(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    text = " ".join(str(cause).split())[:600]
    return text if isinstance(cause, PdrayError | TimeoutError) and text else f"{type(cause).__name__}: {text}"
