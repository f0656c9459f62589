"""Gathers sampled tokens into the outputs that a decode node sends its clients."""

from collections import defaultdict
from dataclasses import dataclass, field

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation
from pdray.core.scheduling.rank_step import Progress
from pdray.protocol.requests import FinishReason, Output, Refused, Span, StepTokens, Version, clip_spans

_TOKENS_PER_OUTPUT = 32  # for requests that do not stream; also the most that a node's death costs them
_LARGE_SCORE = 4096  # bytes, as a wide sampling mask has; gathering such would make a step's mail hundreds of megabytes


@dataclass(slots=True)
class _Unsent:
    version: Version | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    scores: list[bytes] = field(default_factory=list)
    routes: list[bytes] = field(default_factory=list)
    prompt_scores: list[bytes] | None = None
    kv_spans: list[Span] = field(default_factory=list)


class OutputBatcher:
    """An output names one version and one KV, so the role flushes a generation before either changes."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._unsent: defaultdict[Generation, _Unsent] = defaultdict(_Unsent)
        self._streamed: dict[str, StepTokens] = {}  # by client, of the step that is being taken in

    def add(self, progress: Progress[Generation], finish: FinishReason | None) -> None:
        """Takes a step's token. With `finish` it is the last, and a call of `finish` follows."""
        generation = progress.sequence
        assert progress.sampled is not None
        is_streamed = generation.request.stream and not progress.has_more
        # The columns leave after the step's outputs, so they take only a token that is the step's one for its stream.
        if is_streamed and generation.is_kv_reported and not finish and generation not in self._unsent:
            client, number = generation.key
            if (columns := self._streamed.get(client)) is None:
                columns = self._streamed[client] = StepTokens(client, progress.version)
            columns.numbers.append(number)
            columns.token_ids.append(progress.sampled[0])
            columns.logprobs.append(progress.sampled[1])
            columns.scores.append(progress.score)
            columns.routes.append(progress.routes)
            return
        unsent = self._unsent[generation]
        unsent.version = progress.version
        unsent.token_ids.append(progress.sampled[0])
        unsent.logprobs.append(progress.sampled[1])
        unsent.scores += [progress.score] if progress.score else []
        unsent.routes += [progress.routes] if progress.routes else []
        if generation.scoring:
            unsent.prompt_scores, generation.scores, generation.scoring = generation.scores, [], None
        if not generation.is_kv_reported:
            unsent.kv_spans, generation.is_kv_reported = clip_spans(generation.spans, progress.num_written), True
        is_full = len(unsent.token_ids) >= _TOKENS_PER_OUTPUT or len(progress.score) > _LARGE_SCORE
        if not finish and (is_streamed or is_full):
            self._send(generation)

    def end_step(self) -> None:
        """Follows a step's last `add`, before anything else can happen to its generations."""
        self._context.effects += self._streamed.values()
        self._streamed.clear()

    def acknowledge(self, generation: Generation) -> None:
        """It will not be refused, which a stream's reader wants to know at once, as does a client that moves it."""
        if generation.request.stream or generation.num_moves:
            self._send(generation)

    def refuse(self, generation: Generation) -> None:
        self._context.effects.append(Refused(generation.key))

    def flush(self, generation: Generation) -> None:
        if generation in self._unsent:
            self._send(generation)

    def finish(self, generation: Generation, finish: FinishReason) -> None:
        self._send(generation, finish)

    def _send(self, generation: Generation, finish: FinishReason | None = None) -> None:
        unsent = self._unsent.pop(generation, None) or _Unsent()
        queue_time, time_to_first_token = self._context.journal.waits_of(generation)
        output = Output(
            key=generation.key,
            version=unsent.version or self._context.version,
            token_ids=unsent.token_ids,
            logprobs=unsent.logprobs,
            output_scores=unsent.scores,
            prompt_scores=unsent.prompt_scores,
            kv_spans=unsent.kv_spans,
            num_cached_tokens=generation.num_cached_tokens,
            num_retractions=generation.num_retractions,
            finish=finish,
            routes=b"".join(unsent.routes),
            queue_time=queue_time,
            time_to_first_token=time_to_first_token,
        )
        self._context.effects.append(output)
