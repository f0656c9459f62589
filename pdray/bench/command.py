"""The command line of `pdray bench`. What is slow to import waits until it runs."""

import argparse
import asyncio
import os
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from pdray.bench.workloads import WORKLOADS, Workload
from pdray.protocol.errors import PdrayError, SettingsError, quote, unknown_name

if TYPE_CHECKING:
    from pdray.bench.report import BenchReport

_SIZES = {
    "prompts": "different prompts, conversations or streams at once",
    "prompt_tokens": "tokens in each prompt",
    "new_tokens": "tokens that each request generates; in tail, the most",
    "copies": "times that each prompt of a group is sent",
    "turns": "requests in each conversation",
    "turn_tokens": "tokens that are added to a conversation after each reply",
    "long_tokens": "tokens in each long prompt",
}
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)} (default: all but rl)")
    add("--url", default="http://127.0.0.1:30000", help="the server (default: %(default)s)")
    add("--send-keys", action="store_true", help="send that server PDRAY_API_KEY, and for rl PDRAY_ADMIN_KEY")
    add("--model", help="its name for the model (default: the one that it lists)")
    add("--checkpoint", metavar="FOLDER", help="for rl: a folder on the server, whose weights replace those it serves")
    add("--repeats", type=_integer(1), default=3, metavar="N", help="timed runs of each workload (default: 3)")
    add("--warm-ups", type=_integer(0), default=1, metavar="N", help="untimed runs before them (default: 1)")
    add("--timeout", type=_integer(1), default=600, metavar="SECONDS", help="the longest silence (default: 600)")
    add("--json", type=Path, metavar="FILE", help="write the figures here")
    add("--plot", type=Path, metavar="FILE", help=f"draw them here, as {', '.join(_PLOT_SUFFIXES)}")
    sizes = parser.add_argument_group("sizes", "Each replaces that size in every workload that has it.")
    for name, text in _SIZES.items():
        sizes.add_argument(_flag(name), type=_integer(1), metavar="N", help=text)


def run(parsed: argparse.Namespace) -> int:
    """Checks everything before the first request, and gives no figure unless every request succeeded."""
    workloads = _workloads(parsed)
    _check_outputs(parsed.json, parsed.plot)
    report = asyncio.run(_measure(workloads, parsed))
    print(report.table())
    try:
        if parsed.json:
            parsed.json.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        if parsed.plot:
            from pdray.bench.plot import draw

            draw(report, parsed.plot)
    except OSError as error:
        raise PdrayError(f"cannot write the results: {error}") from None
    return 0


async def _measure(workloads: dict[str, Workload], parsed: argparse.Namespace) -> "BenchReport":
    from pdray.bench.http_server import reach
    from pdray.bench.report import BenchReport
    from pdray.bench.summary import summarise

    url, summaries = _root_url(parsed.url), {}
    counts = {"warm_ups": parsed.warm_ups, "repeats": parsed.repeats}
    async with reach(
        url,
        model=parsed.model,
        checkpoint=parsed.checkpoint,
        timeout=parsed.timeout,
        api_key=_key("PDRAY_API_KEY") if parsed.send_keys else "",
        admin_key=_key("PDRAY_ADMIN_KEY") if parsed.send_keys else "",
    ) as server:
        for name, workload in workloads.items():
            print(f"Running {name}", file=sys.stderr)
            try:
                summaries[name] = summarise(await workload.repeat(server, **counts), workload.sizes)
            except* PdrayError as errors:
                raise PdrayError(f"{name}: {errors.exceptions[0]}") from None
    return BenchReport(url=url, model=str(server.model), workloads=summaries, **counts)


def _workloads(parsed: argparse.Namespace) -> dict[str, Workload]:
    names = parsed.workloads or [name for name in WORKLOADS if name != "rl"]
    for name in names:
        if name not in WORKLOADS:
            raise SettingsError(unknown_name("workload", name, WORKLOADS))
    if "rl" in names and not parsed.checkpoint:
        raise SettingsError("rl replaces the server's weights, so it needs --checkpoint: a folder on the server")
    if "rl" not in names and parsed.checkpoint:
        raise SettingsError("only rl uses --checkpoint; name that workload too")
    sizes = {size: count for size in _SIZES if (count := getattr(parsed, size))}
    for size in sizes:
        users = [name for name, workload in WORKLOADS.items() if size in workload.sizes]
        if not set(users) & set(names):
            raise SettingsError(f"{_flag(size)} would change nothing; it is a size of {', '.join(users)}")
    return {name: WORKLOADS[name].resized(**sizes) for name in names}


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    for path in filter(None, (json, plot)):
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise SettingsError(f"cannot write {quote(str(path))}: it must be a file in a folder that exists")
    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise SettingsError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, not {quote(plot.name)}")
    if plot and plot == json:
        raise SettingsError("--json and --plot name the same file")
    if plot and not find_spec("matplotlib"):
        raise SettingsError("--plot needs matplotlib; install it with `pip install matplotlib`")


def _root_url(url: str) -> str:
    """OpenAI's clients are given an address that ends in /v1, so that form is taken too."""
    import httpx

    if "@" in url:
        raise SettingsError("--url may not hold credentials, as it is printed; set PDRAY_API_KEY and --send-keys")
    try:
        parts, _ = urlsplit(url), httpx.URL(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except (ValueError, httpx.InvalidURL):
        usable = False
    if not (usable and re.fullmatch(r"[\w.~%/:\[\]-]+", url, re.ASCII)):
        raise SettingsError(f"--url must look like http://127.0.0.1:30000, not {quote(url)}")
    return url.rstrip("/").removesuffix("/v1")


def _key(variable: str) -> str:
    key = os.environ.get(variable, "")
    if not re.fullmatch("[!-~]*", key):
        raise SettingsError(f"{variable} must be printable ASCII with no spaces")
    return key


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _integer(least: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= 10**7):
            raise argparse.ArgumentTypeError(f"must be an integer from {least} to 10,000,000, not {quote(text)}")
        return int(text)

    return read
