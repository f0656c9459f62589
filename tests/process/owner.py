"""A trainer's program, which launches or connects, and reports what pdray has changed in it."""

import ctypes
import faulthandler
import logging
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

before_import = random.getstate(), sys.excepthook
import pdray  # noqa: E402

assert (random.getstate(), sys.excepthook) == before_import


def handler_in_c(number):
    action = ctypes.create_string_buffer(256)
    assert ctypes.CDLL(None).sigaction(number, None, action) == 0
    return action.raw[:8]


def state():
    loggers = logging.getLogger(), logging.getLogger("ray")
    return {
        **{f"${name}": value for name, value in os.environ.items()},
        **{number.name: (signal.getsignal(number), handler_in_c(number)) for number in signal.Signals},
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, faulthandler.is_enabled()),
        "logging": [(each.level, [(handler, handler.formatter) for handler in each.handlers]) for each in loggers],
    }


def report(event):
    now = state()
    print(event, sorted(key for key in now.keys() | before.keys() if now.get(key) != before.get(key)), flush=True)


def refused(call, *arguments):
    try:
        call(*arguments)
    except pdray.EngineUnavailableError:
        return True
    return False


def launch(name, model):
    with ThreadPoolExecutor(1) as thread:
        engine = thread.submit(pdray.launch, model, name=name, prefill=0, device="cpu", kv_tokens=4096).result()
    engine.generate([5], {"max_new_tokens": 2})
    report("launched")
    input()
    engine.generate([5], {"max_new_tokens": 2})
    report("served")
    input()


def connect(name):
    engine = pdray.connect(name)
    report("connected")
    engine.pause_generation()
    print("paused", flush=True)
    assert refused(engine.generate, [5])
    report("told")
    input()
    assert all(map(refused, [engine.status, engine.metrics, lambda: pdray.connect(name)]))
    engine.close()
    report("closed")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: print("saved", flush=True))
    sys.excepthook = lambda *details: sys.__excepthook__(*details)
    before = state()
    {"launch": launch, "connect": connect}[sys.argv[1]](*sys.argv[2:])
