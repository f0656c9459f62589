"""What goes into a node's state machine, and what comes out."""

from msgspec import Struct

from pdray.protocol.cluster import ClusterState, Endpoint, NodeId
from pdray.protocol.handoff import Attempt, PeerMessage
from pdray.protocol.plan import Sampling, StepPlan, StepResult
from pdray.protocol.requests import ClientMessage, NodeReply, Version
from pdray.protocol.sleep import Tags


class Step(Struct, frozen=True):
    """One plan for each KV pool: one in all, or under data-parallel attention one for each rank."""

    plans: list[StepPlan]


class Connect(Struct, frozen=True):
    endpoint: Endpoint


class Disconnect(Struct, frozen=True):
    """Forget this agent, and the writes to it that have not ended."""

    agent: str


class WritePages(Struct, frozen=True):
    attempt: Attempt
    agent: str
    source: list[int]
    destination: list[int]
    source_rank: int = 0
    destination_rank: int = 0
    state: tuple[int, int] | None = None  # a recurrent one that goes with the pages, as (source, destination)


class Fence(Struct, frozen=True):
    """Close this node's agent, which shuts out writers on the network, and open a new one."""


class Send(Struct, frozen=True):
    to: NodeId
    message: PeerMessage


class CommitWeights(Struct, frozen=True):
    version: Version


class SetMemory(Struct, frozen=True):
    """Free what is `released`, and allocate the rest. Weights that are not dropped wait in host memory."""

    released: Tags
    drops_weights: bool
    open_update: str | None = None


class StartMatcher(Struct, frozen=True):
    """Compile a sample's grammar, and follow it through the output so far."""

    number: int
    sampling: Sampling
    output: tuple[int, ...]


class DropMatcher(Struct, frozen=True):
    number: int


Effect = (
    Step
    | StartMatcher
    | DropMatcher
    | NodeReply
    | Send
    | Connect
    | Disconnect
    | WritePages
    | Fence
    | CommitWeights
    | SetMemory
)


class StepEnded(Struct, frozen=True):
    results: list[StepResult]
    seconds: float = 0.0  # that the loop spent on it: planning, launching and waiting


class MatcherReady(Struct, frozen=True):
    """It has had the masks of this many output tokens, and will say when it has the next.

    None means that its masks are quick, so steps may be planned ahead of them, until it says otherwise.
    """

    number: int
    num_masks: int | None = None


class MatcherFailed(Struct, frozen=True):
    """This comes before the end of any step that lacked its mask."""

    number: int
    problem: str


class Connected(Struct, frozen=True):
    agent: str
    ok: bool


class WriteEnded(Struct, frozen=True):
    write: WritePages
    ok: bool


class LinkMoved(Struct, frozen=True):
    """More bytes of a write that is taking long have landed."""

    agent: str


class Fenced(Struct, frozen=True):
    endpoint: Endpoint


class Staged(Struct, frozen=True):
    """This update has passed every check on this node. None withdraws the one before."""

    update_id: str | None


class WeightsInstalled(Struct, frozen=True):
    version: Version


class MemorySet(Struct, frozen=True):
    """After an error, nothing has been allocated, and the weights are where they were."""

    released: Tags
    dropped_weights: bool
    endpoint: Endpoint
    error: str | None = None


Event = (
    ClientMessage
    | PeerMessage
    | ClusterState
    | StepEnded
    | MatcherReady
    | MatcherFailed
    | Connected
    | WriteEnded
    | LinkMoved
    | Fenced
    | Staged
    | WeightsInstalled
    | MemorySet
)


class Waits(Struct, frozen=True):
    """Seconds that sequences waited: to be admitted, for their first tokens, and for later ones."""

    admission: list[float] = []
    first_token: list[float] = []
    next_token: list[float] = []


class Mishap(Struct, frozen=True):
    """Something that befell one request, and that an operator should hear of."""

    rid: str
    what: str


Note = Waits | Mishap
"""These come out of a node for its metrics and its log."""
