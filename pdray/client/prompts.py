"""Turns a caller's prompts into samples that are ready to submit."""

import contextlib
import secrets
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from pdray.client.grammars.checker import Checked, GrammarChecker
from pdray.client.intake import MustWaitError
from pdray.client.sample import Sample
from pdray.client.text.chat import ChatTemplate
from pdray.client.text.vocabulary import Vocabulary
from pdray.protocol.budget import PYTHON_BUDGET, Budget, cost_of_masks, cost_of_params, cost_of_prompt
from pdray.protocol.deployment import EngineInfo, TokenizerSpec
from pdray.protocol.errors import InvalidRequestError, quote
from pdray.protocol.options import Options
from pdray.protocol.params import SamplingParams
from pdray.protocol.validation import CheckedParams, Limits, Validator
from pdray.protocol.values import plain, valid_text

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]
Params = SamplingParams | Mapping[str, object]
CheckedGrammars = dict[tuple[str, str], Checked]  # by field and text

_MAX_CHARS_PER_TOKEN = 64  # above any real average, so a longer text can be refused without tokenising it
_MAX_TEXT_TOKENS = 1 << 19  # tokenising takes some 400 bytes a token, so a longer text is first counted in slices
_SLICE_CHARS = 1 << 15


class PromptReader:
    def __init__(self, info: EngineInfo, tokenizer: TokenizerSpec | None) -> None:
        spec = info.deployment.spec
        route_shape = (len(spec.expert_layers), spec.experts_per_token) if spec.expert_layers else None
        self.limits = Limits(spec.vocab_size, spec.context_length, info.pool_tokens, spec.eos_token_ids, route_shape)
        self.vocabulary = Vocabulary(tokenizer.json) if tokenizer else None
        self.grammars = GrammarChecker(self.vocabulary, self.limits)
        self._tokenizer = tokenizer

    def read(
        self,
        prompts: object,
        params: object,
        options: Options,
        *,
        stream: bool,
        budget: Budget = PYTHON_BUDGET,
        is_wanted: Callable[[], bool] = lambda: True,
        grammars: CheckedGrammars | None = None,
    ) -> list[Sample]:
        """Checks the whole call before any of it runs, and what is cheap to refuse before any text is tokenised.

        With `grammars`, it raises `MustWaitError` rather than wait for one's trial. Give it the same dict again.
        """
        batch = _as_batch(prompts)
        budget.spend(Budget(), Budget(samples=len(batch)))
        validator = Validator(options, self.limits, stream=stream, num_prompts=len(batch))
        rids = _for_each("rid", options.get("rid"), len(batch))
        salts = _for_each("cache_salt", options.get("cache_salt"), len(batch))
        all_params, spent = self._check_params(validator, _for_each("sampling_params", params, len(batch)), budget)
        checked = {} if grammars is None else grammars
        self._check_grammars(all_params, checked, budget, is_wanted, may_wait=grammars is None)

        firsts = []
        for index, (prompt, own_params, rid, salt) in enumerate(zip(batch, all_params, rids, salts, strict=True)):
            if not is_wanted():
                return []
            with _naming(index if len(batch) > 1 else None):
                special = validator.add_special_tokens
                request, rules = validator.request(
                    self.encode(prompt, add_special_tokens=special) if isinstance(prompt, str) else prompt,
                    own_params,
                    fresh_seed=secrets.randbits(64),
                    rid=uuid.uuid4().hex if rid is None else rid,
                    cache_salt="" if salt is None else salt,
                )
                cost = cost_of_prompt(request, own_params.n, rules.route_shape)
                if grammar := request.sampling.grammar:
                    grammar = replace(grammar, text=checked[grammar.field, grammar.text].lark)
                    request = replace(request, sampling=replace(request.sampling, grammar=grammar))
            spent = budget.spend(spent, cost)
            if options.get("return_sampling_mask"):
                spent = budget.spend(spent, cost_of_masks(request, own_params.n, self.limits.vocab_size))
                rules = replace(rules, max_mask_ids=budget.mask_ids // spent.samples)
            firsts.append((request, rules, own_params.n))
        return [
            Sample(replace(request, sample_index=sample_index), rules, index, self.vocabulary)
            for index, (request, rules, n) in enumerate(firsts)
            for sample_index in range(n)
        ]

    def _check_params(
        self, validator: Validator, given: list[object], budget: Budget
    ) -> tuple[list[CheckedParams], Budget]:
        """Parameters that several prompts share are checked once."""
        num_prompts, spent = Counter(map(id, given)), Budget()
        checked: dict[int, CheckedParams] = {}
        for index, params in enumerate(given):
            if id(params) not in checked:
                with _naming(index if len(num_prompts) > 1 else None):
                    own = checked[id(params)] = validator.params(params)
                    if own.rules.stop and self.vocabulary is None:
                        raise InvalidRequestError("stop needs a tokenizer, and this model has none; use stop_token_ids")
                spent = budget.spend(spent, cost_of_params(own, num_prompts[id(params)]))
        return [checked[id(params)] for params in given], spent

    def _check_grammars(
        self,
        all_params: list[CheckedParams],
        checked: CheckedGrammars,
        budget: Budget,
        is_wanted: Callable[[], bool],
        *,
        may_wait: bool,
    ) -> None:
        spent, counted = Budget(), set()
        for index, params in enumerate(all_params):
            if (grammar := params.sampling.grammar) and (key := (grammar.field, grammar.text)) not in counted:
                if not is_wanted():
                    return
                with _naming(index if len(all_params) > 1 else None):
                    found = checked.get(key) or (self.grammars.judge if may_wait else self.grammars.recall)(grammar)
                if found is None:
                    raise MustWaitError(
                        partial(self._check_grammars, all_params, checked, budget, is_wanted, may_wait=True)
                    )
                checked[key], spent = found, budget.spend(spent, Budget(compile_ms=found.compile_ms))
                counted.add(key)

    def require_vocabulary(self) -> Vocabulary:
        if self.vocabulary is None:
            raise InvalidRequestError("text needs a tokenizer, and this model has none; send token ids")
        return self.vocabulary

    @cached_property
    def chat_template(self) -> ChatTemplate:
        if not ((spec := self._tokenizer) and spec.chat_template):
            raise InvalidRequestError("messages need a chat template, and this model has none; send a prompt")
        return ChatTemplate(spec.chat_template, spec.special_tokens, spec.tool_chat_template, spec.tool_format)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self.check_text(text)
        return self.require_vocabulary().encode(text, add_special_tokens=add_special_tokens)

    def check_text(self, text: str) -> None:
        """Refuses what is not Unicode, or too long to be worth tokenising."""
        if len(text) > _MAX_CHARS_PER_TOKEN * self.limits.context_length:
            raise InvalidRequestError(
                f"text has {len(text):,} characters but the model takes {self.limits.context_length:,} tokens"
            )
        vocabulary, most = self.require_vocabulary(), max(_MAX_TEXT_TOKENS, 2 * self.limits.context_length)
        if len(valid_text("text", text).encode()) > most:  # no token is shorter than a byte
            slices = (text[start : start + _SLICE_CHARS] for start in range(0, len(text), _SLICE_CHARS))
            if any(count > most for count in accumulate(len(vocabulary.encode(part)) for part in slices)):
                raise InvalidRequestError(
                    f"text has over {most:,} tokens but the model takes {self.limits.context_length:,}"
                )


def is_batch(prompts: Sequence[Any]) -> bool:
    first = None if isinstance(prompts, str) or not prompts else prompts[0]
    return hasattr(first, "__len__") and getattr(first, "ndim", 1) > 0  # a tensor's scalar has `__len__` too


def _as_batch(given: object) -> Sequence[Any]:
    prompts = plain(given)
    if not isinstance(prompts, Sequence):
        raise InvalidRequestError(f"prompts must be text, token ids or a list of either, not {quote(prompts)}")
    if prompts and isinstance(prompts[0], Mapping):
        raise InvalidRequestError(
            "prompts must be text or token ids, not dicts; apply a chat template to messages first"
        )
    return prompts if is_batch(prompts) else [prompts]


@contextlib.contextmanager
def _naming(index: int | None) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error) if index is None else f"prompt {index}: {error}") from None


def _for_each(name: str, value: object, count: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts; give one, or one for each")
    return list(value)
