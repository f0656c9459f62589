"""Admits only the TRL whose private methods this package overrides."""

from importlib import metadata

SERIES = "1.20"
_REMEDY = f"run `pip install 'pdray[trl]'`, or `pip install 'trl=={SERIES}.*' aiohttp`"


def require_supported() -> None:
    try:
        installed = metadata.version("trl")
    except metadata.PackageNotFoundError:
        raise ImportError(f"pdray.integrations.trl needs TRL, which is not installed; {_REMEDY}") from None
    if not installed.startswith(f"{SERIES}."):
        raise ImportError(
            f"pdray.integrations.trl needs TRL {SERIES}, not {installed}: TRL has no hook for another engine, so "
            f"pdray overrides private methods, which change between releases; {_REMEDY}"
        )
