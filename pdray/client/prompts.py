"""Turns a caller's prompts into samples that are ready to submit."""

import secrets
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypedDict

from pdray.client.sample import Sample
from pdray.client.text.chat import ChatTemplate
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.budget import Budget
from pdray.protocol.deployment import EngineInfo, TokenizerSpec
from pdray.protocol.errors import InvalidRequestError, quote, unknown_name
from pdray.protocol.params import SamplingParams
from pdray.protocol.validation import Limits, valid_text, validate

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Mapping[str, object]

_AMPLE = Budget(samples=1 << 20, prompt_tokens=1 << 40, entries=1 << 40, expert_ids=1 << 50)
_MAX_CHARS_PER_TOKEN = 64  # above any real average, so a longer text can be refused without tokenising it


class Options(TypedDict, total=False):
    """Like the sampling parameters, `rid` and `cache_salt` may be one for all prompts or a list of one for each."""

    rid: str | Sequence[str | None] | None  # a handle for `abort`
    cache_salt: str | Sequence[str | None] | None  # a namespace in the prefix cache
    add_special_tokens: bool  # to text, as the tokenizer does by default
    timeout: float | None  # seconds, not counting pauses, after which a sample is aborted
    wait_for_room: bool  # rather than raise QueueFullError; by default, only a batch waits
    logprob_start_len: int | None  # score the prompt from this position
    top_logprobs_num: int | None  # with each score, this many of the likeliest tokens
    token_ids_logprob: Sequence[int] | None  # and these
    return_routed_experts: bool  # fill `Result.routed_experts`
    routed_experts_start_len: int | None  # from this position of the prompt
    routed_dp_rank: int | None  # the data-parallel rank to prefer


class PromptReader:
    def __init__(self, info: EngineInfo, tokenizer: TokenizerSpec | None) -> None:
        spec = info.deployment.spec
        route_shape = (len(spec.expert_layers), spec.experts_per_token) if spec.expert_layers else None
        self.limits = Limits(spec.vocab_size, spec.context_length, info.pool_tokens, spec.eos_token_ids, route_shape)
        self.vocabulary = Vocabulary(tokenizer.json) if tokenizer else None
        self._tokenizer = tokenizer

    def read(
        self,
        prompts: object,
        params: object,
        options: Options,
        *,
        stream: bool,
        budget: Budget = _AMPLE,
    ) -> list[Sample]:
        """Checks the whole call before any of it runs."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidRequestError(unknown_name("option", unknown.pop(), Options.__annotations__))
        batch = _as_batch(prompts)
        budget.require(Budget(samples=len(batch)))
        spent = Budget()
        varying = {"sampling_params": params, "rid": options.get("rid"), "cache_salt": options.get("cache_salt")}
        columns = [_for_each(name, value, len(batch)) for name, value in varying.items()]
        special = options.get("add_special_tokens", True)
        samples: list[Sample] = []
        for index, (prompt, own_params, own_rid, salt) in enumerate(zip(batch, *columns, strict=True)):
            try:
                requests, rules = validate(
                    self.encode(prompt, add_special_tokens=special) if isinstance(prompt, str) else prompt,
                    SamplingParams() if own_params is None else own_params,
                    self.limits,
                    fresh_seed=secrets.randbits(64),
                    rid=uuid.uuid4().hex if own_rid is None else own_rid,
                    cache_salt="" if salt is None else salt,
                    stream=stream,
                    wait_for_room=bool(options.get("wait_for_room", len(batch) > 1)),
                    timeout=options.get("timeout"),
                    logprob_start_len=options.get("logprob_start_len"),
                    top_logprobs_num=options.get("top_logprobs_num"),
                    token_ids_logprob=options.get("token_ids_logprob"),
                    return_routed_experts=options.get("return_routed_experts"),
                    routed_experts_start_len=options.get("routed_experts_start_len"),
                    routed_dp_rank=options.get("routed_dp_rank"),
                )
                if rules.stop and self.vocabulary is None:
                    raise InvalidRequestError("stop needs a tokenizer, and this model has none; use stop_token_ids")
                spent = spent.plus(requests, rules.route_shape)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"prompt {index}: {error}" if len(batch) > 1 else str(error)) from None
            budget.require(spent)
            samples += [Sample(request, rules, index, self.vocabulary) for request in requests]
        return samples

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise InvalidRequestError("text needs a tokenizer, and this model has none; send token ids")
        return self.vocabulary

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        return self.encode(self._chat_template.render(messages, variables), add_special_tokens=False)

    @cached_property
    def _chat_template(self) -> ChatTemplate:
        if not (self._tokenizer and self._tokenizer.chat_template):
            raise InvalidRequestError("messages need a chat template, and this model has none; send a prompt")
        return ChatTemplate(self._tokenizer.chat_template, self._tokenizer.special_tokens)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _MAX_CHARS_PER_TOKEN * self.limits.context_length:
            raise InvalidRequestError(
                f"text has {len(text):,} characters but the model takes {self.limits.context_length:,} tokens"
            )
        return self.require_vocabulary().encode(valid_text("text", text), add_special_tokens=add_special_tokens)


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
