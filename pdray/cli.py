"""The `pdray` command."""

import argparse
import json
import signal
import sys
import threading
from collections.abc import Sequence
from importlib.metadata import version

import ray
from msgspec.structs import fields, replace

from pdray.client.connect import connect
from pdray.client.directory import find_actor
from pdray.client.status_table import render
from pdray.protocol.deployment import GATEWAY
from pdray.protocol.errors import PdrayError, SettingsError, unknown_name
from pdray.protocol.settings import Settings, describe_setting, is_switch, make_settings

DEFAULT_PORT = 30000
_FLAGS = {f"--{field.name.replace('_', '-')}": field for field in fields(Settings) if field.name != "model"}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        parsed = parse(arguments)
        return _serve(settings_of(parsed)) if parsed.command == "serve" else _status(parsed)
    except PdrayError as error:
        print(f"pdray: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except KeyboardInterrupt:
        return 130


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pdray", description="An LLM inference engine for RL rollouts.")
    parser.add_argument("--version", action="version", version=version("pdray"))
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False)
    serve.add_argument("model", nargs="?", metavar="MODEL", help=describe_setting("model"))
    serve.add_argument("--config", metavar="FILE", help="a YAML file of these settings, which flags override")
    for flag, field in _FLAGS.items():
        text = describe_setting(field.name) + ("" if field.default is None else f" (default: {field.default})")
        if is_switch(field.name):
            serve.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            serve.add_argument(flag, metavar="VALUE", help=text)

    status = commands.add_parser("status", help="show a running engine's nodes, queues and health")
    status.add_argument("--name", help="which engine, if there are several")
    status.add_argument("--address", help="its Ray cluster, unless it started its own")
    status.add_argument("--json", action="store_true", help="print JSON, not a table")

    parsed, extra = parser.parse_known_args(arguments)
    if extra:
        known = [*_FLAGS, "--config"] if parsed.command == "serve" else ["--name", "--address", "--json"]
        raise SettingsError(unknown_name("flag", extra[0].partition("=")[0], known))
    return parsed


def settings_of(parsed: argparse.Namespace) -> Settings:
    settings = make_settings({field.name: getattr(parsed, field.name) for field in fields(Settings)}, parsed.config)
    return replace(settings, port=DEFAULT_PORT) if settings.port is None else settings


def _serve(settings: Settings) -> int:
    print(f"Starting {settings.model!r}: {settings.prefill} prefill, {settings.decode} decode", file=sys.stderr)
    from pdray.launcher import start  # slow to import, and --help does not need it

    with start(settings) as engine:
        terminated = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: terminated.set())
        print(f"Serving at {engine.url} as {engine.name}; Ctrl-C stops it", flush=True)
        terminated.wait()
        print("Draining", file=sys.stderr)
        ray.get(find_actor(engine.name, GATEWAY).drain.remote())
    return 0


def _status(parsed: argparse.Namespace) -> int:
    with connect(parsed.name, address=parsed.address) as engine:
        status = engine.status()
    print(json.dumps(status, indent=2) if parsed.json else render(status))
    return 0 if status["healthy"] else 1
