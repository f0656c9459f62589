"""Writes results as OpenAI's choices. A whole result and a stream's piece are written alike."""

from functools import cache
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from pdray.client.prompts import is_batch
from pdray.client.sample import Sample
from pdray.client.text.spelling import IdSpelling, TextLayout, label
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.results import Result
from pdray.protocol.scores import NO_SCORES, TokenScore, TokenScores
from pdray.server.chat_messages import MessageWriter, MessageWriters
from pdray.server.json_parts import LazyArray
from pdray.server.openai_requests import ChatCompletion, Completion, GenerationBody
from pdray.server.version_json import spans_json


class Choice(Struct):
    """A field that is UNSET is left out of the JSON."""

    index: int
    text: str | UnsetType = UNSET
    message: dict[str, Any] | UnsetType = UNSET
    delta: dict[str, Any] | UnsetType = UNSET
    logprobs: dict[str, Any] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_version: str = ""
    weight_versions: list[dict[str, Any]] | UnsetType = UNSET
    abort_message: str | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType | None = UNSET
    prompt_logprobs: LazyArray[int] | UnsetType | None = UNSET


class Reply(Struct, kw_only=True):
    """A whole reply, or one event of a stream."""

    id: str | UnsetType = UNSET
    object: str | UnsetType = UNSET
    request_id: str | UnsetType = UNSET
    output_mode: str | UnsetType = UNSET
    created: int
    model: str
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: LazyArray[int] | UnsetType | None = UNSET
    choices: list[Choice] | LazyArray[int] = []
    usage: dict[str, Any] | None = None


class Usage:
    def __init__(self) -> None:
        self._prompts: dict[int, tuple[int, int]] = {}
        self._num_tokens = 0

    def add(self, piece: Result) -> None:
        self._num_tokens += len(piece.token_ids)
        if piece.sample_index == 0:  # its siblings' hits are on what it computed
            self._prompts[piece.prompt_index] = piece.prompt_tokens, piece.cached_tokens

    def write(self) -> dict[str, Any]:
        prompt_tokens = sum(length for length, _ in self._prompts.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": prompt_tokens + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(cached for _, cached in self._prompts.values())},
        }


class Choices:
    """Remembers what each choice has been sent so far."""

    share_a_prompt = True  # so that the reply describes it, once

    def __init__(self, body: GenerationBody, samples: list[Sample], vocabulary: Vocabulary | None) -> None:
        self._samples, self._spelling, self._with_ids = samples, vocabulary or IdSpelling(), body.return_token_ids
        self._as_ids = body.return_tokens_as_token_ids
        self._begun: set[int] = set()
        bytes_of = self._spelling.bytes_of
        self._text_of = cache(lambda token: bytes_of(token).decode(errors="replace"))

    def write(self, index: int, piece: Result) -> Choice:
        if first := index not in self._begun:
            self._begun.add(index)
        choice = self._with_content(index, piece, first)
        choice.weight_version = piece.weight_version
        if finish := piece.finish_reason:
            choice.finish_reason, choice.stop_reason = finish.type, finish.matched
            choice.weight_versions = spans_json(piece.weight_versions)
            choice.abort_message = finish.message or UNSET
        if self._with_ids:
            choice.token_ids, choice.prompt_token_ids = piece.token_ids, self._prompt(index) if first else None
        return choice

    def prompt_logprobs(self, scores: TokenScores) -> LazyArray[int] | None:
        """vLLM's shape: for each position, entries by token id. prime-rl takes the first for the prompt's own."""
        ranks = scores.ranks()

        def position(index: int) -> dict[int, object] | None:
            if (score := scores[index]).logprob is None:
                return None
            return {
                token: {"logprob": logprob, "rank": rank, "decoded_token": self._text_of(token)}
                for token, (logprob, rank) in ranked(score, ranks[index]).items()
            }

        return LazyArray(range(len(scores)), position, 3 * scores.width) if scores else None

    def _with_content(self, index: int, piece: Result, first: bool) -> Choice:
        raise NotImplementedError

    def _prompt(self, index: int) -> list[int]:
        return self._samples[index].request.prompt


class CompletionChoices(Choices):
    share_a_prompt = False

    def __init__(self, body: Completion, samples: list[Sample], vocabulary: Vocabulary | None) -> None:
        super().__init__(body, samples, vocabulary)
        self._body = body
        self._layouts: dict[int, TextLayout] = {}

    def _with_content(self, index: int, piece: Result, first: bool) -> Choice:
        echo = self._echo(index, piece) if first and self._body.echo else ""
        logprobs = None if self._body.logprobs is None else self._logprobs(index, piece, first)
        choice = Choice(index, echo + piece.text, logprobs=logprobs)
        if self._body.prompt_logprobs is not None:
            choice.prompt_logprobs = self.prompt_logprobs(piece.prompt_scores)
        return choice

    def _echo(self, index: int, piece: Result) -> str:
        """Text comes back as it was sent, unless logprobs need it to line up with tokens that were added."""
        prompts = self._body.prompt
        sent = prompts[piece.prompt_index] if is_batch(prompts) else prompts
        if isinstance(sent, str) and self._body.logprobs is None:
            return sent
        return b"".join(self._spelling.text_bytes(self._prompt(index))).decode(errors="replace")

    def _logprobs(self, index: int, piece: Result, first: bool) -> dict[str, Any]:
        if first:
            skips = self._samples[index].rules.skip_special_tokens
            self._layouts[index] = TextLayout(self._spelling, skip_special_tokens=skips)
        layout, echoed = self._layouts[index], piece.prompt_scores if self._body.echo else NO_SCORES
        num_echoed = len(echoed)
        placed = layout.prompt(self._prompt(index)) if num_echoed else []
        placed += layout.output(piece.token_ids, final=piece.finish_reason is not None)
        if self._as_ids:
            tokens = [*map(by_id, (self._prompt(index) if num_echoed else []) + piece.token_ids)]
        else:
            tokens = [text for text, _ in placed]

        def top_logprobs(position: int) -> dict[str, float] | None:
            score = echoed[position] if position < num_echoed else output_score(piece, position - num_echoed)
            return self._by_spelling(score, tokens[position])

        return {
            "tokens": tokens,
            "token_logprobs": echoed.logprobs() + (piece.output_scores.logprobs() or piece.logprobs),
            "text_offset": [offset for _, offset in placed],
            "top_logprobs": LazyArray(range(len(placed)), top_logprobs, max(echoed.width, piece.output_scores.width)),
        }

    def _by_spelling(self, score: TokenScore, own_text: str) -> dict[str, float] | None:
        """The token that was taken is spelt as in `tokens`. Of others that are spelt alike, none is lost."""
        if score.logprob is None:
            return None
        spelt: dict[str, float] = {}
        for logprob, token in score.top[: int(self._body.logprobs)]:  # prompt_logprobs may have asked for more
            if token == score.token_id:
                text = own_text
            elif self._as_ids or (text := label(self._spelling.bytes_of(token))) == own_text or text in spelt:
                text = by_id(token)
            spelt[text] = logprob
        spelt[own_text] = score.logprob
        return spelt


class ChatChoices(Choices):
    def __init__(
        self,
        body: ChatCompletion,
        samples: list[Sample],
        vocabulary: Vocabulary | None,
        writers: MessageWriters | None = None,
    ) -> None:
        """Without `writers`, a reply's whole text is its content."""
        super().__init__(body, samples, vocabulary)
        self._body = body
        self._writers: list[MessageWriter] = [*map(writers.new, range(len(samples)))] if writers else []
        name_of, bytes_of = by_id if self._as_ids else self._text_of, self._spelling.bytes_of
        self._spell = cache(lambda token: (name_of(token), list(bytes_of(token))))

    def write(self, index: int, piece: Result) -> Choice:
        choice = super().write(index, piece)
        if choice.finish_reason == "stop" and self._writers and self._writers[index].parser.num_calls:
            choice.finish_reason = "tool_calls"
        return choice

    def _with_content(self, index: int, piece: Result, first: bool) -> Choice:
        message: dict[str, Any] = {"role": "assistant"} if first else {}
        if not self._writers:
            message["content"] = piece.text
        else:
            message |= self._writers[index].delta(piece) if self._body.stream else self._writers[index].whole(piece)
        logprobs = self._logprobs(piece) if self._body.logprobs else None
        if self._body.stream:
            return Choice(index, delta=message, logprobs=logprobs)
        return Choice(index, message=message, logprobs=logprobs)

    def _logprobs(self, piece: Result) -> dict[str, Any]:
        def position(index: int) -> dict[str, Any]:
            score = output_score(piece, index)
            top = [self._entry(*pair) for pair in score.top]
            return self._entry(score.logprob, score.token_id) | {"top_logprobs": top}

        return {"content": LazyArray(range(len(piece.token_ids)), position, piece.output_scores.width)}

    def _entry(self, logprob: float | None, token_id: int) -> dict[str, Any]:
        token, data = self._spell(token_id)
        return {"token": token, "logprob": logprob, "bytes": data}


def by_id(token: int) -> str:
    return f"token_id:{token}"


def ranked(score: TokenScore, own_rank: int | None) -> dict[int, tuple[Any, int | None]]:
    """Each token's logprob and rank, in vLLM's order: the position's own token, and then the rest of the likeliest."""
    top = {token: (logprob, rank) for rank, (logprob, token) in enumerate(score.top, start=1)}
    return {score.token_id: (score.logprob, own_rank), **top}


def output_score(piece: Result, index: int) -> TokenScore:
    if piece.output_scores:
        return piece.output_scores[index]
    return TokenScore(piece.token_ids[index], piece.logprobs[index], [], [])
