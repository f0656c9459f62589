"""One sample of one request, as its decode node holds it."""

from dataclasses import dataclass
from enum import StrEnum, auto

from pdray.core.scheduling.sequence import Sequence
from pdray.protocol.requests import Request, RequestKey


class Stage(StrEnum):
    HELD = auto()  # arrived during a pause
    WAITING = auto()  # for a slot and pages, or for a prefix that another request is making
    PREALLOC = auto()  # for destination pages and a credit at a prefill node
    TRANSFER = auto()  # for the word that its job has settled
    RUNNING = auto()
    MOVING = auto()  # released to its client, which will say whether another node took it
    ENDED = auto()


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Sequence):
    key: RequestKey
    request: Request
    stage: Stage = Stage.HELD
    resumed_epoch: int = 0  # of the output that it came with
    num_cached_tokens: int = 0
    num_retractions: int = 0
    num_moves: int = 0  # that brought it here
    failed_handoffs: int = 0
    is_kv_reported: bool = False  # its client has been told which versions made the KV that it now has

    @property
    def num_output_tokens(self) -> int:
        return len(self.output)

    def is_twin_of(self, other: "Generation") -> bool:
        """Whether the prefix cache would tell both the same."""
        return (
            self.prompt is other.prompt
            and self.num_cacheable == other.num_cacheable
            and self.request.rank_hint == other.request.rank_hint
            and self.request.episode == other.request.episode
            and not (self.output or other.output)
        )

    def count_cached(self, num_tokens: int) -> None:
        if not (self.num_retractions or (self.num_moves and self.output)):
            self.num_cached_tokens = min(num_tokens, len(self.request.prompt))
