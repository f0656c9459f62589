"""The errors that pdray raises on purpose."""

import difflib
import itertools
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdray.protocol.results import Result


class PdrayError(Exception):
    """The base of every error below."""


class InvalidRequestError(PdrayError, ValueError):
    """A request was refused before it ran. The message names the field and its limit."""


class LaunchError(PdrayError):
    """The engine could not start, and nothing of it is left running."""


class SettingsError(LaunchError, ValueError):
    """A setting is unknown or out of range."""


class EngineUnavailableError(PdrayError):
    """The engine cannot be reached, or cannot do what was asked with the nodes that it has."""

    def __init__(self, message: str, results: Sequence["Result"] = ()) -> None:
        super().__init__(message)
        self.results = results  # the samples that a `generate` had finished by then


class QueueFullError(PdrayError):
    """As many requests wait as `max_queued_requests` allows, or the store of episodes is full."""


class EpisodeNotFoundError(PdrayError, LookupError):
    """An episode was deleted, has expired or was lost. Nothing of it is left."""


class WeightUpdateError(PdrayError):
    """An update was refused. The previous weights go on serving."""


class _Quoter(reprlib.Repr):
    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        """The library would sort every key to show a few."""
        return super().repr_dict(dict(itertools.islice(x.items(), self.maxdict + 1)), level)


_QUOTER = _Quoter()
_QUOTER.maxstring = 200


def quote(value: object) -> str:
    """A user's value as it goes into a message: escaped, and cut if it is long."""
    return _QUOTER.repr(value)


def unknown_name(kind: str, name: object, known: Iterable[str], hints: Mapping[str, str] = {}) -> str:
    """A message for a wrong name that gives its hint, or else its nearest match."""
    if isinstance(name, str) and name in hints:
        return f"unknown {kind} {quote(name)}; {hints[name]}"
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:100].lower(), names, n=1, cutoff=0.5)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(names)}"
    return f"unknown {kind} {quote(name)}; {hint}"
