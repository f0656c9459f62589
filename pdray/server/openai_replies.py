"""Writes results as OpenAI's choices. A whole result and a stream's piece are written alike."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from pdray.client.prompts import is_batch
from pdray.client.sample import Sample
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.plan import TokenScore
from pdray.protocol.results import Result
from pdray.server.openai_requests import ChatCompletion, Completion, GenerationBody


class Choices:
    """Remembers what each choice has been sent so far."""

    def __init__(self, body: GenerationBody, samples: list[Sample], vocabulary: Vocabulary | None) -> None:
        self._samples, self._vocabulary, self._with_ids = samples, vocabulary, body.return_token_ids
        self._offsets: dict[int, int] = {}  # of each choice that has begun
        self._prompts: dict[int, tuple[int, int]] = {}
        self._num_tokens = 0

    def write(self, index: int, piece: Result) -> dict[str, Any]:
        first, finish = index not in self._offsets, piece.finish_reason
        self._offsets.setdefault(index, 0)
        self._num_tokens += len(piece.token_ids)
        if piece.sample_index == 0:  # its siblings' hits are on what it computed
            self._prompts[piece.prompt_index] = piece.prompt_tokens, piece.cached_tokens
        choice = {
            "index": index,
            **self._content(index, piece, first),
            "finish_reason": finish.type if finish else None,
            "stop_reason": finish.matched if finish else None,
            "weight_version": piece.weight_version,
        }
        if finish and finish.message:
            choice["abort_message"] = finish.message
        if self._with_ids:
            choice |= {"token_ids": piece.token_ids, "prompt_token_ids": self._prompt(index) if first else None}
        return choice

    def usage(self) -> dict[str, Any]:
        prompt_tokens = sum(length for length, _ in self._prompts.values())
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._num_tokens,
            "total_tokens": prompt_tokens + self._num_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(cached for _, cached in self._prompts.values())},
        }

    def _content(self, index: int, piece: Result, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _prompt(self, index: int) -> list[int]:
        return self._samples[index].request.prompt

    def _spell(self, *token_ids: int) -> str:
        if self._vocabulary is None:
            return "".join(f"token_id:{token}" for token in token_ids)
        return self._vocabulary.decode(list(token_ids))


class CompletionChoices(Choices):
    def __init__(self, body: Completion, samples: list[Sample], vocabulary: Vocabulary | None) -> None:
        super().__init__(body, samples, vocabulary)
        self._body = body

    def _content(self, index: int, piece: Result, first: bool) -> dict[str, Any]:
        echo = self._echo(index, piece) if self._body.echo and first else ""
        logprobs = (
            None if self._body.logprobs is None else self._logprobs(index, [*piece.prompt_scores, *_scores(piece)])
        )
        return {"text": echo + piece.text, "logprobs": logprobs}

    def _echo(self, index: int, piece: Result) -> str:
        """Text comes back as it was sent, unless logprobs need it to line up with tokens that were added."""
        prompts = self._body.prompt
        sent = prompts[piece.prompt_index] if is_batch(prompts) else prompts
        return sent if isinstance(sent, str) and self._body.logprobs is None else self._spell(*self._prompt(index))

    def _logprobs(self, index: int, scores: list[TokenScore]) -> dict[str, Any]:
        tokens = [self._spell(score.token_id) for score in scores]
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "tokens": tokens,
            "token_logprobs": [score.logprob for score in scores],
            "text_offset": offsets,
            "top_logprobs": [
                None if score.logprob is None else self._by_spelling([*score.top, (score.logprob, score.token_id)])
                for score in scores
            ],
        }

    def _by_spelling(self, pairs: list[tuple[float, int]]) -> dict[str, float]:
        """Of tokens that are spelt alike, as parts of characters are, the likeliest stands."""
        spelt: dict[str, float] = {}
        for logprob, token in pairs:
            spelt.setdefault(self._spell(token), logprob)
        return spelt


class ChatChoices(Choices):
    def __init__(self, body: ChatCompletion, samples: list[Sample], vocabulary: Vocabulary | None) -> None:
        super().__init__(body, samples, vocabulary)
        self._body = body

    def _content(self, index: int, piece: Result, first: bool) -> dict[str, Any]:
        message = ({"role": "assistant"} if first else {}) | {"content": piece.text}
        content = [
            self._entry(score.logprob, score.token_id) | {"top_logprobs": [self._entry(*pair) for pair in score.top]}
            for score in (_scores(piece) if self._body.logprobs else ())
        ]
        logprobs = {"content": content} if self._body.logprobs else None
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _entry(self, logprob: float | None, token_id: int) -> dict[str, Any]:
        token = self._spell(token_id)
        return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}


def _scores(piece: Result) -> Iterable[TokenScore]:
    plain = (TokenScore(token, logprob, [], []) for token, logprob in zip(piece.token_ids, piece.logprobs, strict=True))
    return piece.output_scores or plain
