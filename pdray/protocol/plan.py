"""What the scheduler tells the runner for one step, and what it hears back."""

from enum import IntEnum

from msgspec import Struct

from pdray.protocol.grammar import Grammar

PENDING_TOKEN = -1
"""Stands for the token that the same slot sampled in the previous step, which only the device has yet."""


class LogprobSpec(Struct, frozen=True):
    """The other tokens whose logprobs are wanted at each position."""

    top: int = 0
    token_ids: tuple[int, ...] = ()
    with_rank: bool = False  # of the position's own token
    # These two are only for output.
    truncated: bool = False  # logprobs are over the tokens that the draw was among
    with_mask: bool = False  # those tokens are wanted


class ScoreRun(Struct, frozen=True):
    """The token at `offset + i` is followed by `targets[i]`, whose score is wanted.

    In a request the offset counts from the prompt's start; in a plan, from that of its `token_ids`.
    """

    offset: int
    targets: list[int]
    logprob_spec: LogprobSpec


class Sampling(Struct, frozen=True):
    """How one sequence picks its tokens. Every value has been validated."""

    seed: int = 0  # in [0, 2**64)
    temperature: float = 1.0  # 0 is greedy, and anything else is at least 1e-6
    top_p: float = 1.0
    top_k: int = 0  # 0 is off, and anything else is below the vocabulary's size
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: bytes = b""  # from `pack_biases`
    min_new_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # cannot be sampled before min_new_tokens
    logprob_spec: LogprobSpec | None = None
    grammar: Grammar | None = None

    @property
    def has_cuts(self) -> bool:
        return bool(self.top_k or self.top_p < 1 or self.min_p)

    @property
    def has_penalties(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)


class SlotSetup(Struct, frozen=True):
    """Hands a slot's sampler state to a sequence, before the first step in which it samples."""

    slot: int
    sampling: Sampling
    sample_index: int
    num_prompt_tokens: int
    history: list[int]  # the prompt and the output so far; empty unless the sequence has penalties


class PageGrant(Struct, frozen=True):
    """Sets a slot's page table from entry `first` on."""

    slot: int
    first: int
    pages: list[int]


class RouteRead(Struct, frozen=True):
    """Asks for the experts that a slot's positions were routed to, once the step has run."""

    slot: int
    start: int
    end: int


class RowKind(IntEnum):
    DECODE = 0  # a sequence's newest token, from which it samples the next
    DRAFT = 1  # a guess at the token that the row before it samples, from which it samples the next in turn
    PREFILL = 2  # any other tokens that lack KV, even a single one: part of a prompt, or of a recompute


class DraftLimits(Struct, frozen=True):
    """Of one rank's step that has drafts."""

    rows: int  # drafts included
    samples: int  # that have any

    @classmethod
    def of(cls, max_sequences: int, *, is_recurrent: bool) -> "DraftLimits":
        """A recurrent model keeps each row's inputs, and a copy of each such sample's state, until it has sampled."""
        rows = max_sequences + 32
        return cls(min(rows, 64), 8) if is_recurrent else cls(rows, max_sequences)


class StepPlan(Struct):
    """One forward pass, as plain data whose size does not grow with the length of the contexts.

    Row `i` computes `counts[i]` tokens of slot `slots[i]` from position `starts[i]`. Prefill rows come last.
    `token_ids` joins the rows' tokens; only a decode row can hold `PENDING_TOKEN`.
    """

    setups: list[SlotSetup] = []
    grants: list[PageGrant] = []
    slots: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    token_ids: list[int] = []
    sampled_rows: list[int] = []  # ascending; each samples the token after its last one
    # The number of the matcher of each entry of those that has a grammar. If there is any, the step samples only once
    # it is given their masks, which follow from the tokens of the step before.
    matchers: dict[int, int] = {}
    score_runs: list[ScoreRun] = []
    route_reads: list[RouteRead] = []
    kinds: list[RowKind] = []

    # Copies of whole pages, each as (source, destination). A plan may hold these and no row.
    forks: list[tuple[int, int]] = []  # within the pool, before the rows run
    saves: list[tuple[int, int]] = []  # to the host tier, beside the rows, which write to none of these pages
    loads: list[tuple[int, int]] = []  # from the host tier, beside the rows, which touch none of these pages

    # A model with recurrent layers. Each row advances one state in place, and ignores what it held if it starts at 0.
    states: list[int] = []
    # Copies of whole states, in the manner of those of pages.
    state_forks: list[tuple[int, int]] = []
    state_saves: list[tuple[int, int]] = []
    state_loads: list[tuple[int, int]] = []

    # Under data-parallel attention, what every rank must agree on.
    most_tokens: int = 0  # in any rank's plan

    @property
    def num_decodes(self) -> int:
        """Drafts count, as the layers take them for decodes."""
        return len(self.kinds) - self.kinds.count(RowKind.PREFILL)

    @property
    def uses_host_tier(self) -> bool:
        return bool(self.saves or self.loads or self.state_saves or self.state_loads)


class StepResult(Struct, frozen=True):
    """One entry for each of a plan's `sampled_rows`. The logprob is NaN if the logits were not finite.

    The entries from a sample's first wrong draft on mean nothing, and have left no mark but KV beyond its end.
    """

    token_ids: list[int]
    logprobs: list[float]
    # A score is a packed row, as `scores.ENTRY` describes.
    output_scores: dict[int, bytes] = {}  # by entry, for those with a `LogprobSpec`; any packed mask follows the row
    prompt_scores: list[list[bytes]] = []  # one list for each of the plan's `score_runs`
    routes: list[bytes] = []  # int32 [position, layer, expert], for each of the plan's `route_reads`
