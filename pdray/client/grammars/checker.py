"""Refuses the grammars that a node could not compile, or not quickly."""

import contextlib
import json
import math
import os
import re
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from pdray.client.grammars.lark import to_lark
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.errors import EngineUnavailableError, InvalidRequestError
from pdray.protocol.grammar import Grammar, describe_problem
from pdray.protocol.validation import Limits

MAX_COMPILE_SECONDS = 2
MAX_TRIALS = 4  # at once

_REMEMBERED = 128
_PATIENCE = 60.0  # for a process that gets no processor time
_POSITION = re.compile(r"^(at )?\d+\(\d+\): ")


class Checked(NamedTuple):
    lark: str
    compile_ms: int  # of processor time, when it was tried


class _Trials:
    """One process that runs `trial.py`. It ends with this object, or with its owner's process."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("trial.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # a terminal's Ctrl-C is for the program
        )
        weakref.finalize(self, _end, self.process, os.getpid())

    def ask(self, question: object) -> dict[str, Any] | None:
        """None if it died of the question."""
        process, line = self.process, b""
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
            waiting = select.poll()
            waiting.register(process.stdout, select.POLLIN)
            if not waiting.poll(_PATIENCE * 1000):
                raise EngineUnavailableError(f"the process that checks grammars was silent for {_PATIENCE:g} s")
            line = process.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()


class GrammarChecker:
    """Any thread may call it. A grammar is tried once, however many samples or calls have it."""

    def __init__(self, vocabulary: Vocabulary | None, limits: Limits) -> None:
        self._vocabulary, self._limits = vocabulary, limits
        self._lock, self._turns = threading.Lock(), threading.Semaphore(MAX_TRIALS)
        self._idle: list[_Trials] = []
        self._verdicts: OrderedDict[tuple[str, str], Future[dict[str, Any]]] = OrderedDict()

    def recall(self, grammar: Grammar) -> Checked | None:
        """Like `judge`, unless that would have to wait."""
        with self._lock:
            if not ((verdict := self._verdicts.get(key := (grammar.field, grammar.text))) and verdict.done()):
                return None
            self._verdicts.move_to_end(key)
        return _read(grammar, verdict.result())

    def judge(self, grammar: Grammar) -> Checked:
        if self._vocabulary is None or not self._limits.eos_token_ids:
            raise InvalidRequestError(f"{grammar.field} needs a tokenizer and an end token, and this model lacks one")
        key, fresh = (grammar.field, grammar.text), Future[dict[str, Any]]()
        with self._lock:
            verdict = self._verdicts.setdefault(key, fresh)
            self._verdicts.move_to_end(key)
            if len(self._verdicts) > _REMEMBERED:
                self._verdicts.popitem(last=False)
        if verdict is fresh:
            try:
                verdict.set_result(self._try(to_lark(grammar), self._vocabulary))
            except BaseException as error:
                with self._lock:
                    self._verdicts.pop(key, None)
                is_shared = isinstance(error, Exception)  # unlike one thread's KeyboardInterrupt
                verdict.set_exception(error if is_shared else EngineUnavailableError("its grammar's check was cut off"))
                raise
        return _read(grammar, verdict.result())

    def close(self) -> None:
        self._idle.clear()

    def _try(self, text: str, vocabulary: Vocabulary) -> dict[str, Any]:
        with self._turns:
            trials = self._take_trials(vocabulary)
            if verdict := trials.ask(text):
                self._idle.append(trials)
                return verdict
        match -trials.process.wait():
            case signal.SIGPROF:
                return {"problem": f"it takes over {MAX_COMPILE_SECONDS} s to compile; make it smaller"}
            case signal.SIGKILL | signal.SIGTERM:
                raise EngineUnavailableError("the process that checks grammars was killed; try again")
            case _:
                return {"problem": "it is too large, or its rules or references are chained too deeply"}

    def _take_trials(self, vocabulary: Vocabulary) -> _Trials:
        with contextlib.suppress(IndexError):
            while (trials := self._idle.pop()).process.poll() is not None:
                pass
            return trials
        trials, limits = _Trials(), self._limits
        if trials.ask([MAX_COMPILE_SECONDS, limits.vocab_size, vocabulary.markers(), limits.eos_token_ids[0]]) is None:
            raise EngineUnavailableError(f"the process that checks grammars did not start: {trials.process.args!r}")
        return trials


def _read(grammar: Grammar, verdict: dict[str, Any]) -> Checked:
    if problem := verdict.get("problem"):
        if grammar.field != "ebnf":  # the place would be one in our Lark, which the caller has not seen
            problem = _POSITION.sub("", problem).partition("\n   1 | ")[0]
        raise InvalidRequestError(f"{grammar.field} cannot be enforced: {describe_problem(problem)}")
    return Checked(verdict["lark"], math.ceil(1000 * verdict["seconds"]))
