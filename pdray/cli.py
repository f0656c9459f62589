"""The `pdray` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from msgspec.structs import fields, replace

from pdray.protocol.errors import PdrayError, SettingsError, unknown_name
from pdray.protocol.settings import Settings, describe_setting, make_settings

DEFAULT_PORT = 30000
_FLAGS = {f"--{field.name.replace('_', '-')}": field for field in fields(Settings) if field.name != "model"}


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _serve(parse_settings(arguments))
    except PdrayError as error:
        print(f"pdray: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingsError) else 1
    except KeyboardInterrupt:
        pass
    return 0


def parse_settings(arguments: Sequence[str] | None) -> Settings:
    parser = argparse.ArgumentParser(prog="pdray", description="An LLM inference engine for RL rollouts.")
    parser.add_argument("--version", action="version", version=version("pdray"))
    commands = parser.add_subparsers(dest="command", required=True)
    serve = commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False)
    serve.add_argument("model", nargs="?", metavar="MODEL", help=describe_setting("model"))
    serve.add_argument("--config", metavar="FILE", help="a YAML file of these settings, which flags override")
    for flag, field in _FLAGS.items():
        default = "" if field.default is None else f" (default: {field.default})"
        serve.add_argument(flag, metavar="VALUE", help=describe_setting(field.name) + default)

    parsed, extra = parser.parse_known_args(arguments)
    if extra:
        raise SettingsError(unknown_name("flag", extra[0].partition("=")[0], [*_FLAGS, "--config"]))
    settings = make_settings({field.name: getattr(parsed, field.name) for field in fields(Settings)}, parsed.config)
    return replace(settings, port=DEFAULT_PORT) if settings.port is None else settings


def _serve(settings: Settings) -> None:
    print(
        f"Starting {settings.model} with {settings.prefill} prefill and {settings.decode} decode",
        file=sys.stderr,
    )
    from pdray.launcher import start  # slow to import, and --help does not need it

    with start(settings) as engine:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        print(f"Serving at {engine.url} as {engine.name}; Ctrl-C stops it", flush=True)
        while True:
            signal.pause()
