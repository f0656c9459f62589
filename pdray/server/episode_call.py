"""One call of an agent's: its prompt goes on from the episode's tokens, and its replies are recorded."""

import asyncio
import contextlib
from array import array
from dataclasses import replace

from fastapi import Request
from msgspec import structs

from pdray.client.episodes.history import EpisodeHistory, message_digest, text_digest
from pdray.client.gateway_engine import GatewayEngine
from pdray.client.sample import Sample
from pdray.client.text.messages import plain_messages
from pdray.core.episode_store import too_long
from pdray.protocol.episodes import EpisodeSoFar, NewTurn, PastReply, ReplyText, Turn
from pdray.protocol.errors import PdrayError
from pdray.protocol.results import Result, join
from pdray.protocol.scores import NO_SCORES
from pdray.runtime.episode_api import EpisodeApi
from pdray.server.chat_messages import MessageWriters
from pdray.server.json_body import work_on_text


class EpisodeCall:
    """A reply is recorded before the agent hears that it has ended, so the next call finds it, at any gateway."""

    def __init__(self, engine: GatewayEngine, episode_id: str, so_far: EpisodeSoFar) -> None:
        self._engine, self._id, self._vocabulary = engine, episode_id, engine.reader.vocabulary
        self._end_tokens = engine.limits.eos_token_ids
        self.history = EpisodeHistory(so_far.replies, [self._spelt([token]) for token in self._end_tokens])
        self._so_far, self._node_hint = so_far, ""
        self._prompt_text: tuple[int, bytes] | None = None
        self._samples: list[Sample] = []
        self._writers: MessageWriters | None = None
        self._unfinished: dict[int, Result] = {}

    async def encode(self, request: Request, text: str, *, add_special_tokens: bool) -> list[int]:
        reader = self._engine.reader

        def new_tokens() -> tuple[PastReply | None, list[int]]:
            reader.check_text(text)
            self._prompt_text, vocabulary = (len(text), text_digest(text)), reader.require_vocabulary()
            if (found := self.history.continuation(text)) is None:
                return None, vocabulary.encode(text, add_special_tokens=add_special_tokens)
            if found.past.reply.has_end_token:  # the model's own stands for the template's
                return found.past, vocabulary.encode(found.rest, add_special_tokens=False)[1:]
            return found.past, vocabulary.encode_ending(found.rest)

        past, tokens = await work_on_text(request, new_tokens, text)
        if past is None:
            return tokens
        self._node_hint = past.node
        earlier = await self._engine.episodes.call(EpisodeApi.tokens_through, self._id, past.segment, past.end)
        return array("I", earlier).tolist() + tokens

    def follow(self, samples: list[Sample], writers: MessageWriters | None = None) -> None:
        """Refuses a call whose replies might each need a segment for which there is no room."""
        least_tokens = len(samples) * (len(samples[0].request.prompt) + 1)
        if len(samples) > self._so_far.turns_left or least_tokens > self._so_far.tokens_left:
            raise too_long()
        self._samples, self._writers = samples, writers
        for sample in samples:
            sample.request = structs.replace(sample.request, episode=self._id, node_hint=self._node_hint)

    async def add(self, pieces: list[Result]) -> None:
        finished = []
        for piece in pieces:
            # Joining uses a piece up, and this one has yet to be written.
            own = replace(
                piece, token_ids=piece.token_ids.copy(), logprobs=piece.logprobs.copy(), output_scores=NO_SCORES
            )
            self._unfinished[piece.sample_index] = join(self._unfinished.get(piece.sample_index), own)
            if piece.finish_reason:
                finished.append(self._unfinished.pop(piece.sample_index))
        await self._record(finished)

    async def on_disconnect(self) -> None:
        """An agent that leaves a stream may use what it has read."""
        unfinished, self._unfinished = list(self._unfinished.values()), {}
        with contextlib.suppress(PdrayError):
            await self._record(unfinished)

    async def _record(self, results: list[Result]) -> None:
        if turns := [self._new_turn(result) for result in results if result.token_ids]:
            await asyncio.shield(self._engine.episodes.call(EpisodeApi.record, self._id, turns))

    def _new_turn(self, result: Result) -> NewTurn:
        sample = self._samples[result.sample_index]
        request = sample.request
        sampling, start = request.sampling, len(request.prompt)
        turn = Turn(
            rid=result.rid,
            start=start,
            end=start + len(result.token_ids),
            finish_reason=result.finish_reason.type if result.finish_reason else "abort",
            cached_tokens=result.cached_tokens,
            weight_versions=result.weight_versions,
            kv_versions=result.kv_versions,
            temperature=sampling.temperature,
            is_truncated=sampling.has_cuts,
            is_adjusted=bool(
                sampling.has_penalties or sampling.logit_bias or sampling.min_new_tokens or sampling.grammar
            ),
        )
        tokens, logprobs = array("I", request.prompt + result.token_ids), array("f", result.logprobs)
        return NewTurn(turn, tokens.tobytes(), logprobs.tobytes(), self._reply_text(result), sample.node)

    def _reply_text(self, result: Result) -> ReplyText | None:
        if self._prompt_text is None:
            return None
        has_end_token = result.token_ids[-1] in self._end_tokens
        text = self._spelt(result.token_ids[:-1] if has_end_token else result.token_ids)
        message, answer_start = {"role": "assistant", "content": result.text}, 0
        if self._writers:
            message = self._writers.new(result.sample_index).whole(result)
            (parser := self._writers.new(result.sample_index).parser).read(text, "stop")  # this text is not trimmed
            answer_start = parser.answer_start
        (plain,) = plain_messages([message], knows_developer=False)
        calls_start = answer_start if "tool_calls" in plain else None
        return ReplyText(*self._prompt_text, text, has_end_token, message_digest(plain), calls_start, answer_start > 0)

    def _spelt(self, tokens: list[int]) -> str:
        return b"".join(map(self._vocabulary.bytes_of, tokens)).decode(errors="replace") if self._vocabulary else ""


def episode_of(request: Request) -> EpisodeCall | None:
    call: EpisodeCall | None = getattr(request.state, "episode", None)
    return call
