"""Connects the user's program to Ray, without the changes that `ray.init` makes to a process."""

import contextlib
import faulthandler
import logging
import os
import random
import select
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import ray
from ray._private import ray_constants, utils, worker

_VARIABLES = {
    # Ray's client of the head ends the whole process, with no exception, once it has retried for this many seconds.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**9),
    "PYTHONBREAKPOINT": "",  # Ray sets it, so it is among those to put back
}
_CONSTANTS = {  # Ray reads their variables on import, which the program may have done first
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,  # a handler in C, for SIGTERM among others
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # or workers build a new environment, and hang
}


class _Lifeline:
    """A socket to this host's raylet, which ends with its cluster. It carries nothing, so readable means closed."""

    lock = threading.RLock()  # a signal's handler may use a handle
    poller: "select.poll | None" = None


def is_connected() -> bool:
    """Whether this process is in a cluster that still runs. If not, a call into Ray may hang, or start a cluster."""
    with _Lifeline.lock:
        is_lost = _Lifeline.poller is not None and bool(_Lifeline.poller.poll(0))
    if is_lost and sys.excepthook is worker.custom_excepthook:  # it would wait for ever to tell the head
        sys.excepthook = worker.normal_excepthook
    return not is_lost and bool(ray.is_initialized())


@contextlib.contextmanager
def connected(address: str, private_variables: Mapping[str, str] | None = None, **options: Any) -> Iterator[None]:
    """`private_variables` are given for a cluster that knows only loopback."""
    constants = _CONSTANTS | ({"ENABLE_RAY_CLUSTER": False} if private_variables else {})
    with contextlib.ExitStack() as undo:
        _override(undo, os.environ, {**_VARIABLES, **(private_variables or {})})
        _override(undo, vars(ray_constants), constants)
        _override(undo, vars(utils), {"set_sigterm_handler": lambda _: None})
        _override(undo, vars(worker), {"setup_logger": lambda *_: None})
        _override(undo, vars(ray._raylet), {"random": random.Random()})  # for its subscribers' ids
        worker.logger.addFilter(_is_error)
        undo.callback(worker.logger.removeFilter, _is_error)
        if not faulthandler.is_enabled():
            undo.callback(faulthandler.disable)
        ray._config.initialize("")  # reads the variables again
        context: Any = ray.init(address, **options)
    try:
        with socket.socket(socket.AF_UNIX) as raylet:
            raylet.connect(context.address_info["raylet_socket_name"])
            poller = select.poll()
            poller.register(raylet, select.POLLIN)
            _Lifeline.poller = poller
            try:
                yield
            finally:
                with _Lifeline.lock:
                    _Lifeline.poller = None
    finally:
        ray.shutdown()


def _override(undo: contextlib.ExitStack, target: MutableMapping[str, Any], values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if name in target:
            undo.callback(target.__setitem__, name, target[name])
        else:
            undo.callback(target.pop, name, None)
        target[name] = value


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
