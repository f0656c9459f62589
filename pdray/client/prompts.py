"""Turns a caller's prompts into samples that are ready to submit."""

import secrets
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from pdray.client.sample import Sample
from pdray.client.text import Vocabulary
from pdray.protocol.deployment import EngineInfo
from pdray.protocol.errors import InvalidRequestError, quote, unknown_name
from pdray.protocol.params import SamplingParams
from pdray.protocol.validation import Limits, valid_text, validate

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Mapping[str, object]

MAX_SAMPLES_PER_CALL = 1 << 20
_MAX_CHARS_PER_TOKEN = 64  # above any real average, so a longer text can be refused without tokenising it


class Options(TypedDict, total=False):
    """Like the sampling parameters, `rid` and `cache_salt` may be one for all prompts or a list of one for each."""

    rid: str | Sequence[str | None] | None  # a handle for `abort`
    cache_salt: str | Sequence[str | None] | None  # a namespace in the prefix cache
    timeout: float | None  # seconds, not counting pauses, after which a sample is aborted
    wait_for_room: bool  # rather than raise QueueFullError; by default, only a batch waits


class PromptReader:
    def __init__(self, info: EngineInfo, tokenizer_json: str | None) -> None:
        spec = info.deployment.spec
        self.limits = Limits(spec.vocab_size, spec.context_length, info.pool_tokens, spec.eos_token_ids)
        self._vocabulary = Vocabulary(tokenizer_json) if tokenizer_json else None

    def read(self, prompts: object, params: object, options: Options, *, stream: bool) -> list[Sample]:
        """Checks the whole call before any of it runs."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidRequestError(unknown_name("option", unknown.pop(), Options.__annotations__))
        batch = _as_batch(prompts)
        varying = {"sampling_params": params, "rid": options.get("rid"), "cache_salt": options.get("cache_salt")}
        columns = [_for_each(name, value, len(batch)) for name, value in varying.items()]
        samples: list[Sample] = []
        for index, (prompt, own_params, own_rid, salt) in enumerate(zip(batch, *columns, strict=True)):
            try:
                requests, rules = validate(
                    self._encode(prompt) if isinstance(prompt, str) else prompt,
                    SamplingParams() if own_params is None else own_params,
                    self.limits,
                    fresh_seed=secrets.randbits(64),
                    rid=uuid.uuid4().hex if own_rid is None else own_rid,
                    cache_salt="" if salt is None else salt,
                    stream=stream,
                    wait_for_room=bool(options.get("wait_for_room", len(batch) > 1)),
                    timeout=options.get("timeout"),
                )
                if rules.stop and self._vocabulary is None:
                    raise InvalidRequestError("stop needs a tokenizer, and this model has none; use stop_token_ids")
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {index}: {error}" if len(batch) > 1 else str(error)) from None
            samples += [Sample(request, rules, index, self._vocabulary) for request in requests]
            if len(samples) > MAX_SAMPLES_PER_CALL:
                raise InvalidRequestError(f"prompts times n is over {MAX_SAMPLES_PER_CALL:,}, the limit for one call")
        return samples

    def _encode(self, text: str) -> list[int]:
        if self._vocabulary is None:
            raise InvalidRequestError("text needs a tokenizer, and this model has none; send token ids")
        if len(text) > _MAX_CHARS_PER_TOKEN * self.limits.context_length:
            raise InvalidRequestError(
                f"text has {len(text):,} characters but the model takes {self.limits.context_length:,} tokens"
            )
        return self._vocabulary.encode(valid_text("text", text))


def is_batch(prompts: Sequence[Any]) -> bool:
    return not isinstance(prompts, str) and len(prompts) > 0 and hasattr(prompts[0], "__len__")


def _as_batch(prompts: Any) -> list[Any]:
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if not isinstance(prompts, Sequence):
        raise InvalidRequestError(f"prompts must be text, token ids or a list of either, not {quote(prompts)}")
    return list(prompts) if is_batch(prompts) else [prompts]


def _for_each(name: str, value: object, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts; give one, or one for each")
    return list(value)
