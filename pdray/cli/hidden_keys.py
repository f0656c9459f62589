"""Takes keys off the command line, which every user of the host can read."""

import os
import sys
from collections.abc import Mapping


def restart_without_keys(keys: Mapping[str, str | None]) -> None:
    """Replaces this process by the same command with `keys`, which are by setting, in its environment instead."""
    given = {name: key for name, key in keys.items() if key}
    if not given:
        return
    flags = [f"--{name.replace('_', '-')}" for name in given]
    command, words = [sys.executable], iter(sys.orig_argv[1:])
    for word in words:
        if word in flags:
            next(words)
        elif word.partition("=")[0] not in flags:
            command.append(word)
    os.execve(sys.executable, command, os.environ | {f"PDRAY_{name.upper()}": key for name, key in given.items()})
