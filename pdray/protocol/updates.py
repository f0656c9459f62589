"""The messages of a weight update."""

from typing import NamedTuple

from msgspec import Struct

from pdray.protocol.adapter import AdapterShare
from pdray.protocol.cluster import Endpoint, PauseMode
from pdray.protocol.weight_layout import Window


class Writer(Struct, frozen=True):
    """A process that is about to write into the nodes' staging buffers."""

    machine: str
    pid: int
    follower_pids: tuple[int, ...] = ()  # if it is a node, those of its further ranks
    is_relay: bool = False


class Commit(Struct, frozen=True):
    weight_version: str | None = None
    partial: bool = False
    mode: PauseMode | None = None  # None keeps a pause that is in force, and otherwise retracts
    keep_pause: bool = False
    adapter: str | None = None  # the name under which a load route loads the update's adapter
    unloads: str | None = None  # the name of the adapter that the update only takes out


class JointCall(Struct, frozen=True):
    """A call that every rank of a sharded trainer makes, as one of them knows it."""

    id: str
    owner: str  # the ranks have a new one for each update
    rank: int
    num_ranks: int


class Bucket(Struct, frozen=True):
    """Some of an update's tensors. Buckets of one owner add up; another owner's begin afresh."""

    owner: str
    commit: Commit | None = None  # makes this bucket a whole update
    weight_version: str | None = None
    is_broadcast: bool = False  # it came in SGLang's dialect, which does not say when an update begins or ends
    joint: JointCall | None = None
    is_partial: bool = False  # it is known not to be a whole model, whatever its `commit` says


class GrantId(NamedTuple):
    update_id: str
    number: int


class Grant(Struct, frozen=True):
    """The right to write into the staging buffers, which lapses unless it is renewed."""

    id: GrantId
    ranks: list[Endpoint]


class Part(NamedTuple):
    name: str
    window: Window | None = None  # None is the whole tensor


class Written(Struct, frozen=True):
    """What a writer has written under one grant."""

    parts: list[Part]
    unreached: list[str] = []  # the agents that could not be written to, in which bytes may yet land
    # Nodes have no room for one. These are pairs of int64: a row, and a term of its checksum. So shards' can be joined.
    tied_head: bytes | None = None
    partners: dict[str, str] = {}  # each matrix that came in FP8 names its scales, and scales name their matrix
    quantized: list[str] = []  # the matrices that came in 16 or 32 bits, and were written with scales of their own
    adapter: AdapterShare | None = None


HTTP_OWNER = "http"
"""All HTTP callers count as one owner."""

BROADCAST_OWNER = "broadcast"
"""The Python callers that broadcast count as one owner, since a trainer has a group for each pipeline stage."""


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

    owner: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    flattened: bool
    weight_version: str | None
    refusal: str | None = None  # the bucket is received, so that the trainer does not hang, and then fails with this
