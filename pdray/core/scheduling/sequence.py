"""Tokens, and the KV that has been made for them so far."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal

from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import ScoreRun, TokenScore
from pdray.protocol.requests import Request, Span


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """The tokens are the state and the KV is a cache: `num_computed` chases `num_known`, and may fall to 0."""

    arrival: int
    tokens: list[int]
    cache_salt: str
    request: Request | None = None  # None if nothing is to be sampled
    scoring: ScoreRun | None = None  # None once the scores have been sent

    lacked_room_at: int = -1  # the scheduler's count of vacancies when it last found no room
    lane: int = 0
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    num_computed: int = 0  # counts steps in flight
    num_pending: int = 0  # tokens that steps in flight are sampling
    num_granted: int = 0  # pages that the runner knows of
    num_indexed: int = 0
    has_sampler: bool = False
    restoring: Literal["wanted", "under way"] | None = None  # pages from the host tier
    tail: bytes | None = None  # names the partly filled page at the end of the tokens that it was admitted with

    epoch: int = -1  # of the weights when it last looked in the prefix cache
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def num_known(self) -> int:
        return len(self.tokens) + self.num_pending

    @property
    def num_to_compute(self) -> int:
        if self.request and self.num_known == len(self.request.prompt) + self.request.max_new_tokens:
            return 0
        return self.num_known - self.num_computed

    @property
    def num_reusable(self) -> int:
        """Tokens whose KV may come from elsewhere. Sampling needs the logits of the last, so not that one."""
        return len(self.tokens) - (self.request is not None)

    @property
    def num_cacheable(self) -> int:
        """Tokens whose KV may come from a prefix cache, which keeps no logits to score a prompt by."""
        return min(self.num_reusable, self.scoring.offset) if self.scoring else self.num_reusable

    def enter_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self._hashes = epoch, [sha256(f"{epoch}:{self.cache_salt}".encode()).digest()]

    def page_hashes(self, start: int, end: int) -> list[bytes]:
        """Each hash covers the weight epoch, the salt and every token up to its page's end."""
        if start >= end:
            return []  # it may never have entered an epoch
        for page in range(len(self._hashes) - 1, end):
            tokens = array("I", self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
            self._hashes.append(sha256(self._hashes[-1] + tokens.tobytes()).digest())
        return self._hashes[start + 1 : end + 1]

    def tail_hash(self) -> bytes:
        """Like a page's hash, for the reusable tokens that fill no page."""
        num_pages = self.num_reusable // PAGE_TOKENS
        self.page_hashes(0, num_pages)
        tokens = array("I", self.tokens[num_pages * PAGE_TOKENS : self.num_reusable])
        return sha256(self._hashes[num_pages] + tokens.tobytes()).digest()

    def drop_kv(self) -> None:
        self.restoring = self.tail = None
        self.slot, self.pages, self.scores, self.has_sampler = None, [], [], False
        self.num_computed = self.num_pending = self.num_granted = self.num_indexed = 0


def arrival_of(sequence: Sequence) -> int:
    return sequence.arrival
