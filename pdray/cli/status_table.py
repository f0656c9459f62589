"""Lays out an engine's status for a terminal."""

from typing import Any

_HEADINGS = ("NODE", "STATE", "HOST", "PID", "VERSION", "STEPS", "PAGES", "QUEUES")


def render(status: dict[str, Any]) -> str:
    rows = [_HEADINGS, *map(_row, status["nodes"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    health = "healthy" if status["healthy"] else "UNHEALTHY"
    gate = {"open": "generating", "draining": "draining"}.get(status["gate"], f"paused ({status['gate']})")
    return "\n".join(
        [
            f"{status['name']}: {health}, {gate}, weight version {status['weight_version']!r}",
            *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
            *(f"problem: {problem}" for problem in status["problems"]),
        ]
    )


def _row(node: dict[str, Any]) -> tuple[str, ...]:
    return (
        node["name"],
        node["state"],
        node["host"],
        str(node["pid"]),
        repr(node["weight_version"]),  # a user's text, which must not steer the terminal
        str(node["steps"]),
        f"{node['pages_in_use']}/{node['pages_total']}",
        " ".join(f"{queue}={depth}" for queue, depth in node["queues"].items() if depth) or "-",
    )
