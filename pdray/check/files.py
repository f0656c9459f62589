"""Copies the random model to the same path on every host, as they may share no file system."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pdray.check.findings import describe_error
from pdray.runtime.environment import runtime_env

_PATIENCE = 60.0


@contextlib.contextmanager
def copied_to(nodes: list[dict[str, Any]], folder: Path) -> Iterator[dict[str, str]]:
    """Yields why each host that lacks it does, by address."""
    others = [node for node in nodes if node["NodeID"] != ray.get_runtime_context().get_node_id()]
    files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if others and path.is_file()}
    try:
        yield _on_each(others, _write, folder, ray.put(files))
    finally:
        _on_each(others, _remove, folder)


def _on_each(nodes: list[dict[str, Any]], function: Callable[..., None], *arguments: object) -> dict[str, str]:
    task: Any = ray.remote(function)
    calls = {}
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": there, "runtime_env": runtime_env(loopback=False)}
        calls[task.options(**options).remote(*arguments)] = node["NodeManagerAddress"]
    if calls:
        ray.wait(list(calls), num_returns=len(calls), timeout=_PATIENCE)
    failures = {}
    for call, address in calls.items():
        try:
            ray.get(call, timeout=0)
        except RayError as error:
            failures[address] = describe_error(error)
    return failures


def _write(folder: Path, files: dict[Path, bytes]) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError), (folder / name).open("xb") as file:
            file.write(contents)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
