"""One sample of one request, as its decode node holds it."""

from dataclasses import dataclass, field
from enum import StrEnum, auto

from pdray.core.scheduling.sequence import Sequence
from pdray.protocol.plan import TokenScore
from pdray.protocol.requests import FinishReason, Output, Request, RequestKey, Span, Version, extend_spans


class Stage(StrEnum):
    HELD = auto()  # arrived during a pause
    WAITING = auto()  # for a slot and pages, or for a prefix that another request is making
    PREALLOC = auto()  # for destination pages and a credit at a prefill node
    TRANSFER = auto()  # for the word that its job has settled
    RUNNING = auto()
    ENDED = auto()


@dataclass(eq=False, slots=True, kw_only=True)
class Generation(Sequence):
    key: RequestKey
    request: Request
    stage: Stage = Stage.HELD
    unsent_logprobs: list[float] = field(default_factory=list)  # of the last tokens
    unsent_scores: list[TokenScore] = field(default_factory=list)
    unsent_routes: list[bytes] = field(default_factory=list)
    unsent_version: Version = field(default_factory=Version)
    num_cached_tokens: int = 0
    num_retractions: int = 0
    failed_handoffs: int = 0

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def count_cached(self, num_tokens: int) -> None:
        if not self.num_retractions:
            self.num_cached_tokens = min(num_tokens, len(self.request.prompt))

    def take_output(self, current: Version, finish: FinishReason | None) -> Output:
        """What has not been sent yet. It names one version and one KV, so take it before either changes."""
        logprobs, self.unsent_logprobs = self.unsent_logprobs, []
        output_scores, self.unsent_scores = self.unsent_scores, []
        routes, self.unsent_routes = b"".join(self.unsent_routes), []
        prompt_scores = None
        if logprobs and self.scoring:
            prompt_scores, self.scores, self.scoring = self.scores, [], None
        prompt_spans: list[Span] = []
        for span in self.spans:
            extend_spans(prompt_spans, span.version, min(span.end, len(self.request.prompt)))
        return Output(
            key=self.key,
            token_ids=self.tokens[len(self.tokens) - len(logprobs) :],
            logprobs=logprobs,
            version=self.unsent_version if logprobs else current,
            output_scores=output_scores,
            prompt_scores=prompt_scores,
            prompt_spans=prompt_spans,
            num_cached_tokens=self.num_cached_tokens,
            num_retractions=self.num_retractions,
            finish=finish,
            routes=routes,
        )
