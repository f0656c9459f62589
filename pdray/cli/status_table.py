"""Lays out an engine's status."""

import sys
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from pdray.launcher.activity_log import describe_gate, describe_rates, describe_types

_HEADINGS = ("NODE", "STATE", "HOST", "PID", "VERSION", "STEPS", "PAGES", "STATES", "QUEUES")
_UNFOLDED = 1 << 16


def show(status: dict[str, Any]) -> None:
    """Only a terminal has lines folded. Users' text is never taken for markup."""
    console = Console(width=None if sys.stdout.isatty() else _UNFOLDED, markup=False, emoji=False, highlight=False)
    has_states = any(node["states_total"] for node in status["nodes"])
    headings = [heading for heading in _HEADINGS if has_states or heading != "STATES"]
    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for node in status["nodes"]:
        table.add_row(*_row(node, has_states), style=None if node["state"] in ("serving", "sleeping") else "yellow")
    health, style = ("healthy", "bold green") if status["healthy"] else ("UNHEALTHY", "bold red")
    gate, version = describe_gate(status), status["weight_version"]
    console.print(f"{status['name']}: {health}, {gate}, weight version {version!r}", style=style)
    types = describe_types(status["dtype"], status["quantization"])
    console.print(f"{types} on {status['device']}, with KV pools of {status['kv_tokens']:,} tokens")
    console.print(describe_rates(status["rates"]))
    console.print(table)
    for kind, color in ("problem", "red"), ("warning", "yellow"):
        for text in status[f"{kind}s"]:
            console.print(f"{kind}: {text}", style=color)


def _row(node: dict[str, Any], has_states: bool) -> tuple[str, ...]:
    return (
        node["name"],
        node["state"],
        node["host"],
        str(node["pid"]),
        repr(node["weight_version"]),  # a user's text, which must not steer the terminal
        str(node["steps"]),
        f"{node['pages_in_use']}/{node['pages_total']}",
        *([f"{node['states_in_use']}/{node['states_total']}"] if has_states else []),
        " ".join(f"{queue}={depth}" for queue, depth in node["queues"].items() if depth) or "-",
    )
