"""The one validator, which turns what a caller asked for into requests that the engine can trust."""

import math
from collections.abc import Collection, Mapping, Set
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from pdray.protocol.biases import pack_biases
from pdray.protocol.errors import InvalidRequestError, quote, unknown_name
from pdray.protocol.foreign_names import OPTION_HINTS, SAMPLING_EQUIVALENTS
from pdray.protocol.grammar import read_grammar
from pdray.protocol.options import Options
from pdray.protocol.params import SamplingParams, require_known
from pdray.protocol.plan import LogprobSpec, Sampling, ScoreRun
from pdray.protocol.requests import Request
from pdray.protocol.values import flag, integer, number, plain, short_text

MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 256
MAX_TOP_LOGPROBS = 256
MAX_CHOSEN_LOGPROBS = 1024
_GREEDY_BELOW = 1e-6
_DEFAULTS = vars(SamplingParams())
_MISPLACED = {
    name: f"give the sampling parameter {ours!r} in params, as in generate(prompts, SamplingParams({ours}=...))"
    for name, ours in ({name: name for name in _DEFAULTS} | SAMPLING_EQUIVALENTS).items()
}


class Limits(Struct, frozen=True):
    vocab_size: int
    context_length: int
    pool_tokens: int  # of the smallest pool
    eos_token_ids: tuple[int, ...]
    route_shape: tuple[int, int] | None = None  # expert layers, and experts for each token; None in a dense model

    @property
    def max_tokens(self) -> int:
        return min(self.context_length, self.pool_tokens)


class TextRules(Struct, frozen=True):
    """The part of a request that only the client needs."""

    stop: tuple[str, ...]
    keep_stop: bool
    skip_special_tokens: bool
    prompt_only: bool = False  # the one output token is not wanted
    scores_from_start: bool = False
    route_shape: tuple[int, int] | None = None  # if routes are wanted
    max_mask_ids: int = 1 << 62  # the sample's share of its call's budget


class CheckedParams(NamedTuple):
    """Sampling parameters that any number of prompts can now share at no cost."""

    n: int
    max_new_tokens: int
    sampling: Sampling
    is_seeded: bool
    rules: TextRules


class Validator:
    """Checks one call. Its options become the record of which every request is a copy."""

    def __init__(self, options: Options, limits: Limits, *, stream: bool, num_prompts: int = 1) -> None:
        for name in options:
            if name not in Options.__annotations__:
                raise InvalidRequestError(
                    unknown_name("option", name, Options.__annotations__, _MISPLACED | OPTION_HINTS)
                )
        given = {name: value for name, value in options.items() if value is not None}
        timeout, rank = given.get("timeout"), given.get("routed_dp_rank")
        self._limits = limits
        self.add_special_tokens = flag("add_special_tokens", given.get("add_special_tokens", True))
        logprob_spec = _logprob_spec(given.get("top_logprobs_num", 0), given.get("token_ids_logprob"), limits)
        with_mask = flag("return_sampling_mask", given.get("return_sampling_mask", False))
        truncated = flag("truncated_logprobs", given.get("truncated_logprobs", with_mask))
        self._logprob_spec = replace(logprob_spec, truncated=truncated, with_mask=with_mask)
        self._prompt_spec = _prompt_spec(given, logprob_spec, limits)
        self._scores_from = given.get("logprob_start_len", -1)
        self._routes_from = _routes_from(given, limits)
        self._record = Request(
            prompt=[],
            sampling=Sampling(),
            max_new_tokens=0,
            stream=stream,
            wait_for_room=flag("wait_for_room", given.get("wait_for_room", num_prompts > 1)),
            timeout=None if timeout is None else number("timeout", timeout, 0, 1e9, above_low=True),
            adapter=short_text("lora_path", given.get("lora_path", "")) or None,
            priority=integer("priority", given.get("priority", 0), -(2**63), 2**63 - 1),
            rank_hint=None if rank is None else integer("routed_dp_rank", rank, 0, 2**63 - 1),
        )

    def params(self, params: object) -> CheckedParams:
        values = _with_defaults({} if params is None else params)
        n = integer("n", values["n"], 1, MAX_SAMPLES)
        max_new_tokens = integer("max_new_tokens", values["max_new_tokens"], 0, 2**63 - 1)
        sampling = _sampling(values, self._limits, max_new_tokens, self._logprob_spec)
        rules = _text_rules(values, None if self._routes_from is None else self._limits.route_shape)
        return CheckedParams(n, max_new_tokens, sampling, values["sampling_seed"] is not None, rules)

    def request(
        self, prompt: object, params: CheckedParams, *, fresh_seed: int, rid: object = "", cache_salt: object = ""
    ) -> tuple[Request, TextRules]:
        """The prompt's first sample. The others differ only in their `sample_index`."""
        token_ids = _prompt(prompt, self._limits)
        scores_from = integer("logprob_start_len", self._scores_from, -1, len(token_ids))
        scoring = _scoring(token_ids, scores_from, self._prompt_spec)
        routes_from = None
        if self._routes_from is not None:
            routes_from = integer("routed_experts_start_len", self._routes_from, 0, len(token_ids))
        # A prompt is scored and routed on the way to its first token, so that token is made even if it is not wanted.
        prompt_only = params.max_new_tokens == 0 and (scoring is not None or routes_from is not None)
        request = replace(
            self._record,
            prompt=token_ids,
            sampling=params.sampling if params.is_seeded else replace(params.sampling, seed=fresh_seed),
            max_new_tokens=min(params.max_new_tokens + prompt_only, self._limits.max_tokens - len(token_ids)),
            rid=short_text("rid", rid),
            cache_salt=short_text("cache_salt", cache_salt),
            stream=self._record.stream or bool(params.rules.stop),
            scoring=scoring,
            routes_from=routes_from,
        )
        return request, replace(params.rules, prompt_only=prompt_only, scores_from_start=scores_from == 0)


def token_list(field: str, value: object, limits: Limits, most: int = 1 << 20) -> list[int]:
    tokens = _collection(field, value)
    if len(tokens) > most:
        raise InvalidRequestError(f"{field} has {len(tokens):,} tokens; the limit is {most:,}")
    return _token_ids(field, tokens, limits)


def _with_defaults(params: object) -> dict[str, Any]:
    given = vars(params) if isinstance(params, SamplingParams) else params
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"sampling_params must be a pdray.SamplingParams or a dict, not {quote(params)}")
    require_known(given)
    if custom := given.get("custom_params"):
        raise InvalidRequestError(f"custom_params cannot hold {quote(custom)}; leave it empty")
    return _DEFAULTS | {name: value for name, value in given.items() if value is not None}


def _prompt(prompt: object, limits: Limits) -> list[int]:
    tokens = _collection("input_ids", prompt)
    if not tokens:
        raise InvalidRequestError("prompt is empty; text or input_ids must hold at least 1 token")
    if len(tokens) >= limits.context_length:
        raise InvalidRequestError(
            f"prompt has {len(tokens):,} tokens but the model takes {limits.context_length:,}, output "
            "included; shorten it or serve a model with a longer context"
        )
    if len(tokens) >= limits.pool_tokens:
        raise InvalidRequestError(
            f"prompt has {len(tokens):,} tokens but a node's KV pool holds {limits.pool_tokens:,}, output "
            "included; shorten it or raise kv_tokens"
        )
    return _token_ids("input_ids", tokens, limits)


def read_cuts(params: Mapping[str, Any], limits: Limits) -> Sampling:
    """Only the temperature, `top_k`, `top_p` and `min_p`, as a node would get them."""

    def given(name: str) -> object:
        return _DEFAULTS[name] if params.get(name) is None else params[name]

    temperature, top_k = (
        number("temperature", given("temperature"), 0, 1e6),
        integer("top_k", given("top_k"), -1, math.inf),
    )
    return Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_p=number("top_p", given("top_p"), 0, 1, above_low=True),
        top_k=top_k if 0 < top_k < limits.vocab_size else 0,
        min_p=number("min_p", given("min_p"), 0, 1),
    )


def _sampling(values: dict[str, Any], limits: Limits, max_new_tokens: int, logprob_spec: LogprobSpec) -> Sampling:
    def within(name: str, low: float, high: float, *, above_low: bool = False) -> float:
        return number(name, values[name], low, high, above_low=above_low)

    seed = 0 if values["sampling_seed"] is None else values["sampling_seed"]
    stop_ids = token_list("stop_token_ids", _in_any_order(values["stop_token_ids"]), limits)
    ignore_eos, grammar = flag("ignore_eos", values["ignore_eos"]), read_grammar(values)
    if grammar and ignore_eos:  # a text that its grammar cannot continue must still end
        grammar = replace(grammar, last_resorts=frozenset(limits.eos_token_ids).difference(stop_ids))
    if grammar or not ignore_eos:
        stop_ids += limits.eos_token_ids
    sampling = replace(
        read_cuts(values, limits),
        seed=integer("sampling_seed", seed, -(2**63), 2**64 - 1) % 2**64,
        frequency_penalty=within("frequency_penalty", -2, 2),
        presence_penalty=within("presence_penalty", -2, 2),
        repetition_penalty=within("repetition_penalty", 0, 2, above_low=True),
        logit_bias=_logit_bias(values["logit_bias"], limits),
        min_new_tokens=integer("min_new_tokens", values["min_new_tokens"], 0, max_new_tokens),
        stop_token_ids=frozenset(stop_ids),
        grammar=grammar,
    )
    if sampling.temperature and not sampling.has_cuts:  # it would change nothing, and keep the head from its graph
        logprob_spec = replace(logprob_spec, truncated=False)
    return sampling if logprob_spec == LogprobSpec() else replace(sampling, logprob_spec=logprob_spec)


def _logprob_spec(top: object, chosen: object, limits: Limits) -> LogprobSpec:
    token_ids = token_list("token_ids_logprob", chosen, limits, MAX_CHOSEN_LOGPROBS)
    return LogprobSpec(_num_top("top_logprobs_num", top, limits), tuple(token_ids))


def _prompt_spec(options: Mapping[str, object], output_spec: LogprobSpec, limits: Limits) -> LogprobSpec:
    if (top := options.get("prompt_top_logprobs_num")) is None:
        return output_spec
    if plain(options.get("logprob_start_len", -1)) == -1:
        raise InvalidRequestError("prompt_top_logprobs_num does nothing without logprob_start_len; give both")
    return replace(output_spec, top=_num_top("prompt_top_logprobs_num", top, limits), with_rank=True)


def _num_top(field: str, value: object, limits: Limits) -> int:
    return integer(field, value, 0, min(MAX_TOP_LOGPROBS, limits.vocab_size))


def _scoring(prompt: list[int], start: int, logprob_spec: LogprobSpec) -> ScoreRun | None:
    if start in (-1, len(prompt)):
        return None
    first = max(start, 1)  # nothing predicts the token at 0
    return ScoreRun(first - 1, prompt[first:], logprob_spec)


def _routes_from(options: Mapping[str, object], limits: Limits) -> object:
    """None if no routes are wanted. Each prompt's length bounds it, so it is not checked here."""
    if plain(options.get("routed_experts_start_len")) and "return_routed_experts" not in options:
        raise InvalidRequestError("routed_experts_start_len does nothing without return_routed_experts; give both")
    if not flag("return_routed_experts", options.get("return_routed_experts", False)):
        return None
    if limits.route_shape is None:
        raise InvalidRequestError("return_routed_experts needs a mixture-of-experts model, and this one is dense")
    return options.get("routed_experts_start_len", 0)


def _text_rules(values: dict[str, Any], route_shape: tuple[int, int] | None) -> TextRules:
    stop = values["stop"]
    given = _collection("stop", [stop] if isinstance(stop, str) else _in_any_order(stop))
    if len(given) > MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop has {len(given):,} strings; the limit is {MAX_STOP_STRINGS}")
    stops = tuple(short_text("stop", text) for text in given)
    if not all(stops):
        raise InvalidRequestError("stop holds an empty string; each needs at least 1 character")
    flag("spaces_between_special_tokens", values["spaces_between_special_tokens"])
    keep_stop, skip_special_tokens = (flag(name, values[name]) for name in ("no_stop_trim", "skip_special_tokens"))
    return TextRules(stops, keep_stop, skip_special_tokens, route_shape=route_shape)


def _logit_bias(bias: object, limits: Limits) -> bytes:
    if bias is None:
        return b""
    if not isinstance(bias, Mapping):
        raise InvalidRequestError(f"logit_bias must map token ids to numbers, not {quote(bias)}")
    if len(bias) > limits.vocab_size:
        raise InvalidRequestError(f"logit_bias has {len(bias):,} tokens, but the model has {limits.vocab_size:,}")
    # JSON has only strings for keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 30 else key for key in bias]
    tokens = _token_ids("logit_bias", keys, limits)
    if len(set(tokens)) < len(tokens):
        raise InvalidRequestError("logit_bias has two entries for one token; give each token one")
    return pack_biases(zip(tokens, [number("logit_bias", amount, -1e9, 1e9) for amount in bias.values()], strict=True))


def _token_ids(field: str, tokens: Collection[Any], limits: Limits) -> list[int]:
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < limits.vocab_size:
        return list(tokens)
    return [integer(f"a token id in {field}", token, 0, limits.vocab_size - 1) for token in tokens]


def _collection(field: str, value: object) -> Collection[Any]:
    """Not yet copied, so that its length can be refused first."""
    if (items := plain(value)) is None:
        return []
    if not isinstance(items, Collection) or isinstance(items, str | bytes | Mapping | Set):
        raise InvalidRequestError(f"{field} must be a list, not {quote(value)}")
    return items


def _in_any_order(value: object) -> object:
    return list(value) if isinstance(value, Set) else value
