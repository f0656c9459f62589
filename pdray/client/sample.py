"""Builds the pieces of one sample's result from a node's outputs."""

import math
import time

from pdray.client.text.detokenizer import Detokenizer
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.plan import TokenScore
from pdray.protocol.requests import FinishReason, Output, Request, Span, clip_spans, extend_spans
from pdray.protocol.results import KVVersions, Result, VersionSpan
from pdray.protocol.validation import TextRules

_EXPERT_ID_BYTES = 4


class Sample:
    def __init__(self, request: Request, rules: TextRules, prompt_index: int, vocabulary: Vocabulary | None) -> None:
        self.request = request
        self._rules, self.prompt_index = rules, prompt_index
        self._text = Detokenizer(vocabulary, rules) if vocabulary else None
        self._num_tokens = self._num_route_bytes = 0
        self._spans: list[Span] = []
        self._prompt_versions: list[VersionSpan] = []
        self._kv_versions: list[KVVersions] = []
        self._began = time.monotonic()

    def piece_for(self, output: Output) -> Result:
        count, finish = self._read(output)
        if output.kv_spans:
            self._prompt_versions = _named(clip_spans(output.kv_spans, len(self.request.prompt)))
            self._kv_versions = [*self._kv_versions, KVVersions(self._num_tokens, _named(output.kv_spans))]
        self._num_tokens += count
        if count:
            extend_spans(self._spans, output.version, self._num_tokens)
        return Result(
            rid=self.request.rid,
            prompt_index=self.prompt_index,
            sample_index=self.request.sample_index,
            prompt_tokens=len(self.request.prompt),
            text=self._text.take(final=finish is not None) if self._text else "",
            token_ids=output.token_ids[:count],
            logprobs=output.logprobs[:count],
            output_scores=output.output_scores[:count],
            prompt_scores=self._prompt_scores(output),
            finish_reason=finish,
            weight_version=(self._spans[-1] if self._spans else output).version.name,
            weight_versions=_named(self._spans),
            prefill_weight_versions=self._prompt_versions,
            kv_versions=self._kv_versions,
            cached_tokens=output.num_cached_tokens,
            num_retractions=output.num_retractions,
            e2e_latency=time.monotonic() - self._began,
            route_bytes=self._routes(output),
            route_shape=self._rules.route_shape,
        )

    def _routes(self, output: Output) -> bytearray:
        """Less those of any tokens that were dropped."""
        positions = self.request.num_routes(self._num_tokens)
        wanted = positions * math.prod(self._rules.route_shape or ()) * _EXPERT_ID_BYTES
        routes = bytearray(output.routes[: wanted - self._num_route_bytes])
        self._num_route_bytes += len(routes)
        return routes

    def _prompt_scores(self, output: Output) -> list[TokenScore]:
        if output.prompt_scores is not None and self._rules.scores_from_start:
            return [TokenScore(self.request.prompt[0], None, [], []), *output.prompt_scores]
        return output.prompt_scores or []

    def _read(self, output: Output) -> tuple[int, FinishReason | None]:
        """How many of the tokens count, and why the sample ends there. The node runs on past a stop string."""
        tokens, finish = output.token_ids, output.finish
        if self._rules.prompt_only and tokens:
            return 0, FinishReason("length", length=0)
        trims_last = finish is not None and finish.type == "stop" and not self._rules.keep_stop
        if self._text:
            for count, token in enumerate(tokens[:-1] if trims_last else tokens, start=1):
                may_stop = self._num_tokens + count >= self.request.sampling.min_new_tokens
                if stop := self._text.add(token, may_stop=may_stop):
                    return count, FinishReason("stop", matched=stop)
        return len(tokens), finish


def _named(spans: list[Span]) -> list[VersionSpan]:
    starts = [0, *(span.end for span in spans)]
    return [VersionSpan(span.version.name, start, span.end) for start, span in zip(starts, spans, strict=False)]
