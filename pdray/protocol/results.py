"""What a caller gets back."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdray.protocol.masks import SamplingMask
from pdray.protocol.requests import FinishReason
from pdray.protocol.scores import NO_SCORES, TokenScores


class VersionSpan(NamedTuple):
    """Tokens `start` up to, but not including, `end` were made by the weights named `version`."""

    version: str
    start: int
    end: int


class KVVersions(NamedTuple):
    """The KV was computed anew before output token `first_token`. `spans` count positions from the prompt's start.

    They cover all that this token attended to. Each later position was made by the version of the token after it.
    """

    first_token: int
    spans: list[VersionSpan]


@dataclass(slots=True, kw_only=True)
class Result:
    """One sample of one prompt.

    A stream yields it in pieces. A piece's `text`, `token_ids`, `logprobs`, scores, masks and routes are what is
    new; its other fields describe the sample so far, and `finish_reason` is None until the last piece.
    """

    rid: str
    prompt_index: int
    sample_index: int
    prompt_tokens: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    output_scores: TokenScores = field(default_factory=lambda: NO_SCORES)
    prompt_scores: TokenScores = field(default_factory=lambda: NO_SCORES)
    sampling_mask: SamplingMask | None = None
    finish_reason: FinishReason | None = None
    weight_version: str = "default"
    weight_versions: list[VersionSpan] = field(default_factory=list)
    prefill_weight_versions: list[VersionSpan] = field(default_factory=list)
    kv_versions: list[KVVersions] = field(default_factory=list)
    cached_tokens: int = 0
    num_retractions: int = 0
    # Seconds from the call: until the sample was admitted to run, until its first token, and until this piece.
    queue_time: float | None = None
    time_to_first_token: float | None = None
    e2e_latency: float = 0.0
    # Kept as bytes, which grow in place: joining arrays would copy a long sample's routes for every token.
    route_bytes: bytearray = field(default_factory=bytearray, repr=False)
    route_shape: tuple[int, int] | None = None

    @property
    def routed_experts(self) -> NDArray[np.int32] | None:
        """The experts that were chosen, by position, expert layer and rank; None unless they were asked for."""
        if self.route_shape is None:
            return None
        return np.frombuffer(self.route_bytes, np.int32).reshape(-1, *self.route_shape)


def has_news(piece: Result) -> bool:
    """The other pieces say only that a request has been admitted."""
    return bool(piece.token_ids or piece.finish_reason)


def join(earlier: Result | None, piece: Result) -> Result:
    """Makes `piece` the whole sample so far. `earlier` is used up."""
    if earlier is not None:
        earlier.token_ids += piece.token_ids
        earlier.logprobs += piece.logprobs
        earlier.route_bytes += piece.route_bytes
        if earlier.output_scores:
            earlier.output_scores.absorb(piece.output_scores)
            piece.output_scores = earlier.output_scores
        if earlier.sampling_mask and piece.sampling_mask is not None:
            earlier.sampling_mask.absorb(piece.sampling_mask)
            piece.sampling_mask = earlier.sampling_mask
        piece.prompt_scores = earlier.prompt_scores or piece.prompt_scores
        piece.text = earlier.text + piece.text
        piece.token_ids, piece.logprobs, piece.route_bytes = earlier.token_ids, earlier.logprobs, earlier.route_bytes
    return piece


class JoinedPieces:
    """Joins the pieces of a call's samples, and uses them up."""

    def __init__(self, pieces: Iterable[Result] = ()) -> None:
        self._by_sample: dict[tuple[int, int], Result] = {}
        self.add(pieces)

    def add(self, pieces: Iterable[Result]) -> None:
        for piece in pieces:
            key = piece.prompt_index, piece.sample_index
            self._by_sample[key] = join(self._by_sample.get(key), piece)

    def results(self) -> list[Result]:
        return [self._by_sample[key] for key in sorted(self._by_sample)]
