"""What a client sends to a decode node, and what it hears back."""

from typing import Literal, NamedTuple

from msgspec import Struct

from pdray.protocol.errors import quote
from pdray.protocol.moves import Load, Passage, Reinstate, Release, Released
from pdray.protocol.plan import Sampling, ScoreRun


class Version(NamedTuple):
    """A set of weights. Every commit raises the epoch, whether or not the caller changes the name."""

    epoch: int = 0
    name: str = "default"
    adapter: str | None = None  # the name that a load route gave the merged adapter, which requests must then ask for

    def why_unfit_for(self, adapter: str | None) -> str | None:
        """Why these weights may not serve a request that asks for this adapter, or with None for the base."""
        if adapter == self.adapter:
            return None
        if self.adapter is None:
            return f"the adapter {quote(adapter)} is not loaded"
        wanted = "the base model" if adapter is None else f"the adapter {quote(adapter)}"
        return (
            f"{wanted} is not served while the adapter {quote(self.adapter)} is loaded; name that in model or lora_path"
        )


class Span(NamedTuple):
    """The tokens from the end of the previous span up to `end` were made by `version`."""

    version: Version
    end: int


def extend_spans(spans: list[Span], version: Version, end: int) -> None:
    if spans and spans[-1].version == version:
        spans[-1] = Span(version, end)
    elif end > (spans[-1].end if spans else 0):
        spans.append(Span(version, end))


def clip_spans(spans: list[Span], end: int) -> list[Span]:
    clipped: list[Span] = []
    for span in spans:
        extend_spans(clipped, span.version, min(span.end, end))
    return clipped


class RequestKey(NamedTuple):
    """One attempt at one sample. A retry gets a new key, so nothing late is mistaken for it."""

    client: str
    number: int


class Request(Struct, frozen=True):
    """One sample of one prompt. Only the validator builds these."""

    prompt: list[int]
    sampling: Sampling
    max_new_tokens: int
    sample_index: int = 0
    rid: str = ""
    cache_salt: str = ""
    stream: bool = False  # report every token at once, not in batches
    wait_for_room: bool = False
    timeout: float | None = None  # seconds, not counting pauses
    scoring: ScoreRun | None = None  # of the prompt
    routes_from: int | None = None  # report the experts chosen at each position from this one on
    rank_hint: int | None = None  # the data-parallel rank that the caller prefers, modulo a node's ranks
    priority: int = 0  # the lower starts first
    adapter: str | None = None  # it runs only on a version that has this one
    node_hint: str = ""  # the decode node that ran its episode's last turn, perhaps for another client
    episode: str = ""  # whose own KV from older weights may serve it. Only a gateway sets it, once it has seen the key

    def num_routes(self, num_output_tokens: int) -> int:
        """How many positions' routes go with this much output. The last token has not been through the model."""
        if self.routes_from is None:
            return 0
        return max(0, len(self.prompt) + num_output_tokens - 1 - self.routes_from)


class FinishReason(Struct, frozen=True, omit_defaults=True):
    """Why a sample ended: a stop token or string (`matched`), its `length`, or an abort (`message`)."""

    type: Literal["stop", "length", "abort"]
    matched: int | str | None = None
    length: int | None = None
    message: str | None = None


class Submit(Struct, frozen=True):
    key: RequestKey
    request: Request
    resumed: tuple[int, ...] = ()  # output that an earlier attempt delivered
    moved: bool = False  # from a node that was lost, so it may not be refused
    resumed_epoch: int = 0  # of the weights that made the last of `resumed`
    passage: Passage | None = None  # if a node has released it, to which a refusal returns it


class Abort(Struct, frozen=True):
    key: RequestKey
    message: str


class AbortMatching(Struct, frozen=True):
    """Aborts the requests with this `rid` and of this `client`. None matches any."""

    rid: str | None = None
    client: str | None = None


class StartAfresh(Struct, frozen=True):
    """The client gave this node up for a while, and mail may have been lost either way.

    The node reports its load anew, and drops the client's samples: one that it had released would hold up every drain.
    """

    client: str
    number: int  # from the count that numbers the client's keys


class Unsent(Struct, frozen=True):
    """The samples that wait for room in a client. It tells one node, which only counts them."""

    client: str
    number: int  # as in `StartAfresh`
    num_samples: int = 0
    num_tokens: int = 0
    waited: float = 0.0  # the longest, in seconds


ClientMessage = Submit | Abort | AbortMatching | Release | Reinstate | StartAfresh | Unsent


class Output(Struct, frozen=True):
    """What is new for one request. All of its tokens were made by `version`.

    A request that streams, or that is moving, gets an empty one first, to say that it has been admitted.
    """

    key: RequestKey
    version: Version
    token_ids: list[int] = []
    logprobs: list[float] = []
    output_scores: list[bytes] = []  # a packed row for each position
    prompt_scores: list[bytes] | None = None  # sent once, with the first token
    # Sent with the first token that is sampled on newly computed KV: what made each position that it attended to.
    kv_spans: list[Span] = []
    num_cached_tokens: int = 0
    num_retractions: int = 0
    finish: FinishReason | None = None
    # int32 [position, expert layer, top_k]. Joined, a sample's outputs cover `routes_from` up to its last token's
    # position, which has not been through the model and is left out.
    routes: bytes = b""
    # Seconds from its arrival at the node, once they are known.
    queue_time: float | None = None
    time_to_first_token: float | None = None

    @property
    def client(self) -> str:
        return self.key.client


class StepTokens(Struct, frozen=True):
    """One step's tokens for a client's streams, in columns. A stream with any other news gets an `Output` instead."""

    client: str
    version: Version
    numbers: list[int] = []  # of the requests' keys
    token_ids: list[int] = []
    logprobs: list[float] = []
    scores: list[bytes] = []  # these two are empty for a stream that did not ask for them
    routes: list[bytes] = []


class Refused(Struct, frozen=True):
    """The node's queue is full, and the request never ran."""

    key: RequestKey

    @property
    def client(self) -> str:
        return self.key.client


NodeReply = Output | StepTokens | Refused | Load | Released
