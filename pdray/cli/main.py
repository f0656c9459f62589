"""The `pdray` command."""

import argparse
import json
import queue
import shlex
import signal
import sys
from collections.abc import Sequence

from msgspec.structs import fields, replace

from pdray.bench import command as bench
from pdray.cli.hidden_keys import restart_without_keys
from pdray.cli.status_table import show
from pdray.client.connect import connect
from pdray.launcher.activity_log import logging_activity
from pdray.launcher.detached import start_detached
from pdray.launcher.stop import finish_requests, stop
from pdray.protocol.errors import PdrayError, SettingsError, unknown_name
from pdray.protocol.setting_hints import unknown_setting
from pdray.protocol.settings import Settings, describe_setting, is_switch, make_settings
from pdray.protocol.version import VERSION

DEFAULT_PORT = 30000
_FLAGS = {f"--{field.name.replace('_', '-')}": field for field in fields(Settings) if field.name != "model"}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        parsed = parse(arguments)
        if arguments is None and parsed.command in ("serve", "check"):
            keys = {"api_key": parsed.api_key, "admin_key": parsed.admin_key}
            make_settings(keys | {"model": "any"})  # the environment would take an empty key for none
            restart_without_keys(keys)
        commands = {"serve": _serve, "check": _check, "status": _status, "stop": _stop, "bench": bench.run}
        return commands[parsed.command](parsed)
    except PdrayError as error:
        print(f"pdray: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except KeyboardInterrupt:
        return 130


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="pdray", description="An LLM inference engine for RL rollouts.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    serve = commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False)
    serve.add_argument("model", nargs="?", metavar="MODEL", help=describe_setting("model"))
    serve.add_argument("--detach", action="store_true", help="return once it serves, and leave it on the cluster")
    _add_settings(serve)

    check = commands.add_parser("check", help="try this machine or cluster on a small random model", allow_abbrev=False)
    check.add_argument("model", nargs="?", metavar="MODEL", help="also whether this one fits; it is not downloaded")
    check.add_argument("--json", action="store_true", help="print JSON with versions and devices, for a bug report")
    _add_settings(check)

    status = commands.add_parser("status", help="show a running engine's nodes, queues and health")
    stopping = commands.add_parser("stop", help="end an engine, and leave the rest of its Ray cluster running")
    for command in status, stopping:
        command.add_argument("--name", help="which engine, if there are several")
        command.add_argument("--address", help="its Ray cluster, unless it started its own")
    status.add_argument("--json", action="store_true", help="print JSON, not a table")
    stopping.add_argument("--now", action="store_true", help="do not wait for requests to finish")

    bench.add_arguments(commands.add_parser("bench", help="measure a server over HTTP", allow_abbrev=False))

    parsed, extra = parser.parse_known_args(arguments)
    if extra:
        flag, known = extra[0].partition("=")[0], commands.choices[parsed.command]._option_string_actions
        if "--tp" in known:  # the command takes the settings
            names = ["model", *(name.lstrip("-").replace("-", "_") for name in known)]
            raise SettingsError(unknown_setting(flag, names, as_flag=True))
        raise SettingsError(unknown_name("flag", flag, known))
    return parsed


def _add_settings(command: argparse.ArgumentParser) -> None:
    command.add_argument("--config", metavar="FILE", help="a YAML file of these settings, which flags override")
    for flag, field in _FLAGS.items():
        text = describe_setting(field.name) + ("" if field.default is None else f" (default: {field.default})")
        text = text.replace("%", "%%")  # argparse takes it for a format
        if is_switch(field.name):
            command.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            command.add_argument(flag, metavar="VALUE", help=text)


def settings_of(parsed: argparse.Namespace) -> Settings:
    values = {field.name: getattr(parsed, field.name) for field in fields(Settings)}
    settings = make_settings(values, parsed.config, needs_model=parsed.command == "serve")
    return replace(settings, port=DEFAULT_PORT) if settings.port is None else settings


def _serve(parsed: argparse.Namespace) -> int:
    settings = settings_of(parsed)
    print(f"Starting {settings.model!r}: {settings.prefill} prefill, {settings.decode} decode", file=sys.stderr)
    if parsed.detach:
        name, url = start_detached(settings)
        ending = shlex.join(["pdray", "stop", "--address", str(settings.address), "--name", name])
        print(f"Serving at {url} as {name}; `{ending}` stops it")
        return 0
    from pdray.launcher.starting import start  # slow to import, and --help does not need it

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # a container's first process would ignore it
    events: queue.SimpleQueue[str] = queue.SimpleQueue()
    with start(settings, on_end=lambda: events.put("stopped")) as engine, logging_activity(engine):
        signal.signal(signal.SIGTERM, lambda *_: events.put("terminated"))
        print(f"Serving at {engine.url} as {engine.name}; Ctrl-C stops it", flush=True)
        if events.get() == "terminated":
            print("Draining", file=sys.stderr)
            finish_requests(engine.name)
    return 0


def _check(parsed: argparse.Namespace) -> int:
    settings = settings_of(parsed)
    from pdray.check.command import check  # brings in torch and transformers

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that its files are removed from every host
    return check(settings, as_json=parsed.json)


def _stop(parsed: argparse.Namespace) -> int:
    print(f"Stopped {stop(parsed.name, parsed.address, drain=not parsed.now)}")
    return 0


def _status(parsed: argparse.Namespace) -> int:
    with connect(parsed.name, address=parsed.address) as engine:
        status = engine.status()
    if parsed.json:
        print(json.dumps(status, indent=2))
    else:
        show(status)
    return 0 if status["healthy"] else 1
