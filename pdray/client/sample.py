"""Builds the pieces of one sample's result from a node's outputs."""

import math
import time

from pdray.client.text.detokenizer import Detokenizer
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.masks import SamplingMask, mask_size
from pdray.protocol.requests import FinishReason, Output, Request, Span, StepTokens, Version, clip_spans
from pdray.protocol.results import KVVersions, Result, VersionSpan
from pdray.protocol.scores import NO_SCORES, TokenScores, own_logprob, row_bytes, unscored_row
from pdray.protocol.validation import TextRules

_EXPERT_ID_BYTES = 4


class Sample:
    def __init__(self, request: Request, rules: TextRules, prompt_index: int, vocabulary: Vocabulary | None) -> None:
        self.request, self.rules, self.prompt_index = request, rules, prompt_index
        self._text = Detokenizer(vocabulary, rules) if vocabulary else None
        self._min_new_tokens = request.sampling.min_new_tokens
        self._num_tokens = self._num_route_bytes = self._num_cached_tokens = self._num_retractions = 0
        self._num_mask_ids = 0
        self._version: Version | None = None  # of the last token
        self._versions: list[VersionSpan] = []
        self._prompt_versions: list[VersionSpan] = []
        self._kv_versions: list[KVVersions] = []
        self._began = time.monotonic()
        self.node = ""  # to which it was last sent
        self._sent_after = 0.0
        self._queue_time: float | None = None
        self._time_to_first_token: float | None = None

    def on_sent(self) -> None:
        """A node counts its waits from here."""
        self._sent_after = time.monotonic() - self._began

    def piece_for(self, output: Output) -> Result:
        self._num_cached_tokens, self._num_retractions = output.num_cached_tokens, output.num_retractions
        if output.kv_spans:
            self._prompt_versions = _named(clip_spans(output.kv_spans, len(self.request.prompt)))
            self._kv_versions = [*self._kv_versions, KVVersions(self._num_tokens, _named(output.kv_spans))]
        self._note_waits(output)
        piece = self._piece_with_extras(
            output.version, output.token_ids, output.logprobs, output.finish, output.output_scores, output.routes
        )
        if output.prompt_scores is not None and (scoring := self.request.scoring):
            first = [unscored_row(self.request.prompt[0], scoring.logprob_spec)] * self.rules.scores_from_start
            piece.prompt_scores = TokenScores([*first, *output.prompt_scores], scoring.logprob_spec)
        return piece

    def piece_for_row(self, step: StepTokens, row: int) -> Result:
        tokens, logprobs = [step.token_ids[row]], [step.logprobs[row]]
        if step.scores[row] or step.routes[row]:
            return self._piece_with_extras(step.version, tokens, logprobs, None, [step.scores[row]], step.routes[row])
        return self._piece(step.version, tokens, logprobs, None)

    def _piece(self, version: Version, tokens: list[int], logprobs: list[float], finish: FinishReason | None) -> Result:
        count, finish = self._read(tokens, finish)
        if count < len(tokens):
            tokens, logprobs = tokens[:count], logprobs[:count]
        if count:
            start = self._versions.pop().start if version == self._version else self._num_tokens
            self._num_tokens += count
            self._version = version
            self._versions.append(VersionSpan(version.name, start, self._num_tokens))
        request = self.request
        piece = object.__new__(Result)  # a call with this many keywords takes five times as long, for every token
        piece.rid = request.rid
        piece.prompt_index = self.prompt_index
        piece.sample_index = request.sample_index
        piece.prompt_tokens = len(request.prompt)
        piece.text = self._text.take(final=finish is not None) if self._text else ""
        piece.token_ids = tokens
        piece.logprobs = logprobs
        piece.output_scores = piece.prompt_scores = NO_SCORES
        piece.sampling_mask = None
        piece.finish_reason = finish
        piece.weight_version = (self._version or version).name
        piece.weight_versions = self._versions.copy()
        piece.prefill_weight_versions = self._prompt_versions
        piece.kv_versions = self._kv_versions
        piece.cached_tokens = self._num_cached_tokens
        piece.num_retractions = self._num_retractions
        piece.queue_time = self._queue_time
        piece.time_to_first_token = self._time_to_first_token
        piece.e2e_latency = time.monotonic() - self._began
        piece.route_bytes = bytearray()
        piece.route_shape = self.rules.route_shape
        return piece

    def _read(self, tokens: list[int], finish: FinishReason | None) -> tuple[int, FinishReason | None]:
        """How many of the tokens count, and why the sample ends there. The node runs on past a stop string."""
        if self.rules.prompt_only and tokens:
            return 0, FinishReason("length", length=0)
        trims_last = finish is not None and finish.type == "stop" and not self.rules.keep_stop
        if self._text:
            for count, token in enumerate(tokens[:-1] if trims_last else tokens, 1):
                if stop := self._text.add(token, may_stop=self._num_tokens + count >= self._min_new_tokens):
                    return count, FinishReason("stop", matched=stop)
        return len(tokens), finish

    def _piece_with_extras(
        self,
        version: Version,
        tokens: list[int],
        logprobs: list[float],
        finish: FinishReason | None,
        scores: list[bytes],
        routes: bytes,
    ) -> Result:
        """The scores, masks and routes of any tokens that are dropped go with them."""
        spec, masks = self.request.sampling.logprob_spec, None
        if spec and spec.truncated:
            logprobs = list(map(own_logprob, scores))
        if spec and spec.with_mask:
            split = row_bytes(spec)
            scores, masks = [score[:split] for score in scores], [score[split:] for score in scores]
            if (count := self._count_affordable(masks)) < len(tokens):
                tokens, logprobs, finish = tokens[:count], logprobs[:count], self._over_budget()
        piece = self._piece(version, tokens, logprobs, finish)
        if spec and (spec.top or spec.token_ids):
            piece.output_scores = TokenScores(scores[: len(piece.token_ids)], spec)
        if masks is not None:
            piece.sampling_mask = SamplingMask(masks[: len(piece.token_ids)])
        if shape := self.rules.route_shape:
            wanted = self.request.num_routes(self._num_tokens) * math.prod(shape) * _EXPERT_ID_BYTES
            piece.route_bytes += routes[: wanted - self._num_route_bytes]
            self._num_route_bytes += len(piece.route_bytes)
        return piece

    def _count_affordable(self, masks: list[bytes]) -> int:
        for count, mask in enumerate(masks):
            self._num_mask_ids += mask_size(mask)
            if self._num_mask_ids > self.rules.max_mask_ids:
                return count
        return len(masks)

    def _over_budget(self) -> FinishReason:
        problem = f"its sampling masks passed {self.rules.max_mask_ids:,} token ids, its share of one call's limit"
        return FinishReason("abort", message=f"{problem}; set top_k, lower top_p, or ask for fewer samples in each")

    def _note_waits(self, output: Output) -> None:
        if self._queue_time is None and output.queue_time is not None:
            self._queue_time = self._sent_after + output.queue_time
        elif self._queue_time is None and output.finish:  # it never left the queue
            self._queue_time = time.monotonic() - self._began
        if self._time_to_first_token is None and output.time_to_first_token is not None:
            self._time_to_first_token = self._sent_after + output.time_to_first_token


def _named(spans: list[Span]) -> list[VersionSpan]:
    starts = [0, *(span.end for span in spans)]
    return [VersionSpan(span.version.name, start, span.end) for start, span in zip(starts, spans, strict=False)]
