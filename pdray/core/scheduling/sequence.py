"""Tokens, and the KV that has been made for them so far."""

from dataclasses import dataclass, field
from typing import Literal

from pdray.core.cache.holdings import Copies
from pdray.core.scheduling.prompt import Prompt, chain, pack
from pdray.policies.ordering import STARTED, Standing
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import ScoreRun
from pdray.protocol.requests import Request, Span

ALL_MASKS = 1 << 62


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    """The tokens are the truth and the KV is a cache: `num_computed` chases `num_known`, and may fall to 0."""

    arrival: int
    priority: int = 0  # the lower goes first. Its queue may promote one that has been passed often
    standing: Standing = STARTED
    admission: int = 0  # counts the scheduler's first admissions up to its own
    prompt: Prompt
    output: list[int] = field(default_factory=list)
    request: Request | None = None  # None if nothing is to be sampled
    scoring: ScoreRun | None = None  # None once the scores have been sent

    lacked_room_at: int = -1  # the scheduler's count of vacancies when it last found no room
    dp_rank: int = 0
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    scores: list[bytes] = field(default_factory=list)
    num_computed: int = 0  # counts steps in flight, as if all of their drafts will hold
    num_pending: int = 0  # tokens that steps in flight are sampling
    num_granted: int = 0  # pages that the runner knows of
    num_indexed: int = 0
    has_sampler: bool = False
    matcher: int | None = None  # the number of the one that follows its grammar
    num_masks: int = ALL_MASKS  # it may have only this many output tokens, until its matcher says more
    restoring: Literal["wanted", "under way"] | None = None  # pages from the host tier, or a snapshot
    tail: bytes | None = None  # names the partly filled page at the end of the tokens that it was admitted with

    state: int | None = None  # the recurrent one, which has taken in `num_computed` tokens
    awaits_state: bool = False  # from a prefill node
    restore: Copies | None = None  # of the snapshot that it begins at, until they are planned
    snapshots_due: dict[int, bytes] = field(default_factory=dict)  # their keys, by ascending position

    epoch: int = -1  # of the weights when it last looked in the prefix cache
    _prompt_hashes: list[bytes] = field(default_factory=list)  # shared with its siblings
    _output_hashes: list[bytes] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        return len(self.prompt.tokens) + len(self.output)

    @property
    def num_known(self) -> int:
        return len(self.prompt.tokens) + len(self.output) + self.num_pending

    @property
    def num_to_compute(self) -> int:
        """While its grammar's mask is not ready, that leaves out the token from which it would sample."""
        if self.request and len(self.output) + self.num_pending >= self.request.max_new_tokens:
            return 0
        return self.num_known - self.num_computed - self.lacks_mask

    @property
    def lacks_mask(self) -> bool:
        return self.matcher is not None and len(self.output) + self.num_pending >= self.num_masks

    @property
    def num_to_next_snapshot(self) -> int:
        """The most that one row may compute, as a state can be copied only between steps."""
        return min(next(iter(self.snapshots_due), self.num_known) - self.num_computed, self.num_to_compute)

    @property
    def is_decoding(self) -> bool:
        """It samples, and only its newest token lacks KV."""
        return self.request is not None and self.num_computed + 1 == self.num_known

    @property
    def has_pages(self) -> bool:
        return self.num_known <= len(self.pages) * PAGE_TOKENS

    @property
    def num_reusable(self) -> int:
        """Tokens whose KV may come from elsewhere. Sampling needs the logits of the last, so not that one."""
        return self.num_tokens - (self.request is not None)

    @property
    def num_cacheable(self) -> int:
        """Tokens whose KV may come from a prefix cache, which keeps no logits to score a prompt by."""
        return min(self.num_reusable, self.scoring.offset) if self.scoring else self.num_reusable

    @property
    def prompt_end(self) -> int:
        """The reusable tokens that all samples of its prompt have."""
        return len(self.prompt.tokens) - (self.request is not None)

    def tokens(self, start: int, end: int) -> list[int]:
        first = len(self.prompt.tokens)  # of the output
        if start >= first:
            return self.output[start - first : end - first]
        return self.prompt.tokens[start:end] + self.output[: max(0, end - first)]

    def enter_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self._prompt_hashes, self._output_hashes = epoch, self.prompt.hashes(epoch), []

    def page_hashes(self, start: int, end: int) -> list[bytes]:
        """Each hash covers the weight epoch, the salt and every token up to its page's end."""
        if start >= end:
            return []  # it may never have entered an epoch
        shared, own = self._prompt_hashes, self._output_hashes
        first = len(shared) - 1  # of the pages that hold output
        for page in range(first + len(own), end):
            own.append(chain((own or shared)[-1], pack(self.tokens(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS))))
        return shared[start + 1 : end + 1] + own[max(0, start - first) : max(0, end - first)]

    def prefix_hash(self, num_pages: int) -> bytes:
        return self.page_hashes(num_pages - 1, num_pages)[0] if num_pages else self._prompt_hashes[0]

    def tail_hash(self) -> bytes:
        """Like a page's hash, for the reusable tokens that fill no page."""
        num_pages = self.num_reusable // PAGE_TOKENS
        return chain(self.prefix_hash(num_pages), pack(self.tokens(num_pages * PAGE_TOKENS, self.num_reusable)))

    def drop_kv(self) -> None:
        self.restoring = self.tail = self.state = self.restore = None
        self.awaits_state = False
        self.slot, self.pages, self.scores, self.has_sampler = None, [], [], False
        self.num_computed = self.num_pending = self.num_granted = self.num_indexed = 0


def arrival_of(sequence: Sequence) -> int:
    return sequence.arrival
