"""How a client moves samples from a busy decode node to one with room.

    client -> source: Release      source -> client: Released
    client -> target: Submit       target -> client: an Output, or Refused
    client -> source: Abort if the target took the sample, or else Reinstate

The source counts the sample as admitted until that last message, and the target takes it only while its gate is open.
So a drain or an abort pause always finds it on a node.
"""

from typing import NamedTuple

from msgspec import Struct

MOVED = "moved to another node"


class Load(Struct, frozen=True):
    """How full a node is, apart from this client's own samples, which the client counts better."""

    client: str
    node: str
    capacity: int  # the samples that it could run at once, by its slots and its pages
    others: int
    next_length: float | None = None  # what a newcomer must exceed to start next. It is inf for a group with no end yet


class Release(Struct, frozen=True):
    """Asks for up to `count` of the client's samples. A count of 0 only asks the node to start reporting its load."""

    client: str
    number: int  # from the count that numbers the client's keys
    count: int
    long_run: int | None = None  # if given, it asks for running samples: see `MovePolicy`
    longer_than: float | None = None  # if given, it asks only for samples that look longer
    num_free: int = 0  # slots where they would go. Any further samples would wait there


class Waited(NamedTuple):
    """In seconds."""

    since_progress: float  # its arrival, or its latest token
    queue_time: float | None
    time_to_first_token: float | None


class Passage(NamedTuple):
    """What goes with a sample besides its tokens."""

    num_moves: int
    is_probe: bool
    longest_sibling: int | None  # of those that have ended
    waited: Waited
    num_cached_tokens: int
    num_retractions: int


class Released(Struct, frozen=True):
    """The answer to a `Release`. It follows the last output of these samples."""

    client: str
    node: str
    number: int
    samples: dict[int, Passage]  # by their keys' numbers


class Reinstate(Struct, frozen=True):
    client: str
    number: int  # as in `Release`
    sample: int  # its key's number
