"""The messages of a weight update."""

from msgspec import Struct

from pdray.protocol.cluster import Endpoint, PauseMode


class Writer(Struct, frozen=True):
    """A process that is about to write into the nodes' staging buffers."""

    machine: str
    pid: int


class Commit(Struct, frozen=True):
    weight_version: str | None = None
    partial: bool = False
    mode: PauseMode | None = None  # None keeps a pause that is in force, and otherwise retracts
    keep_pause: bool = False


class Bucket(Struct, frozen=True):
    """Some of an update's tensors. Buckets of one owner add up; another owner's begin afresh."""

    owner: str
    commit: Commit | None = None  # makes this bucket a whole update
    adds_to: str | None = None  # the update that the owner's earlier buckets went into
    weight_version: str | None = None
    commit_when_complete: bool = False  # unless a pause is in force, whose end then commits


class Grant(Struct, frozen=True):
    """The sole right to write into the staging buffers, which lapses unless it is renewed."""

    id: str
    endpoints: list[Endpoint]


BROADCAST_OWNER = "broadcast"
"""All process groups add to one update, since a trainer has a group for each pipeline stage."""


class TrainerGroup(Struct, frozen=True):
    """A process group whose rank 0 is a trainer."""

    master_address: str
    master_port: int
    rank: int
    world_size: int
    name: str
    backend: str


class Broadcast(Struct, frozen=True):
    """Announces tensors that rank 0 sends in this order, or as one tensor of all their bytes."""

    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    flattened: bool
    weight_version: str | None
