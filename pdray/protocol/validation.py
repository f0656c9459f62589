"""The one validator, which turns what a caller asked for into requests that the engine can trust."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

from msgspec import Struct

from pdray.protocol.errors import InvalidRequestError, quote, unknown_name
from pdray.protocol.params import SamplingParams
from pdray.protocol.plan import LogprobSpec, Sampling, ScoreRun
from pdray.protocol.requests import Request

MAX_SAMPLES = 4096
MAX_STOP_STRINGS = 256
MAX_TOP_LOGPROBS = 256
MAX_CHOSEN_LOGPROBS = 1024
MAX_TEXT_FIELD_CHARS = 1024
_GREEDY_BELOW = 1e-6
_DEFAULTS = {field.name: field.default for field in fields(SamplingParams)}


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


def validate(
    prompt: object,
    params: SamplingParams | Mapping[str, object],
    limits: Limits,
    *,
    fresh_seed: int,
    rid: str,
    cache_salt: str,
    stream: bool,
    wait_for_room: bool = False,
    timeout: float | None = None,
    logprob_start_len: int | None = None,
    top_logprobs_num: int | None = None,
    token_ids_logprob: object = None,
    return_routed_experts: object = None,
    routed_experts_start_len: object = None,
    routed_dp_rank: object = None,
) -> tuple[list[Request], TextRules]:
    """Returns one request for each of the prompt's samples."""
    values = _with_defaults(params)
    token_ids = _prompt(prompt, limits)
    max_new_tokens = integer("max_new_tokens", values["max_new_tokens"], 0, 2**63 - 1)
    logprob_spec = _logprob_spec(top_logprobs_num, token_ids_logprob, limits)
    scoring = _scoring(token_ids, logprob_start_len, logprob_spec)
    sampling = _sampling(values, limits, max_new_tokens, fresh_seed, logprob_spec)
    routes_from = _routes_from(token_ids, return_routed_experts, routed_experts_start_len, limits)
    rules = _text_rules(
        values,
        # A prompt is scored and routed on the way to its first token, so that token is made even if it is not wanted.
        prompt_only=max_new_tokens == 0 and (scoring is not None or routes_from is not None),
        scores_from_start=logprob_start_len == 0,
        route_shape=None if routes_from is None else limits.route_shape,
    )
    max_new_tokens += rules.prompt_only
    requests = [
        Request(
            prompt=token_ids,
            sampling=sampling,
            max_new_tokens=min(max_new_tokens, limits.max_tokens - len(token_ids)),
            sample_index=index,
            rid=short_text("rid", rid),
            cache_salt=short_text("cache_salt", cache_salt),
            stream=stream or bool(rules.stop),
            scoring=scoring,
            wait_for_room=wait_for_room,
            timeout=None if timeout is None else _number("timeout", timeout, 0, 1e9, above_low=True),
            routes_from=routes_from,
            rank_hint=None if routed_dp_rank is None else integer("routed_dp_rank", routed_dp_rank, 0, 2**63 - 1),
        )
        for index in range(integer("n", values["n"], 1, MAX_SAMPLES))
    ]
    return requests, rules


def valid_text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidRequestError(f"{field} must be a string, not {quote(value)}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"{field} is not valid Unicode at character {error.start}") from None
    return value


def short_text(field: str, value: object) -> str:
    text = valid_text(field, value)
    if len(text) > MAX_TEXT_FIELD_CHARS:
        raise InvalidRequestError(f"{field} has {len(text):,} characters; the limit is {MAX_TEXT_FIELD_CHARS:,}")
    return text


def token_list(field: str, value: object, limits: Limits, most: int = 1 << 20) -> list[int]:
    tokens = _collection(field, value)
    if len(tokens) > most:
        raise InvalidRequestError(f"{field} has {len(tokens):,} tokens; the limit is {most:,}")
    return _token_ids(field, tokens, limits)


def _with_defaults(params: object) -> dict[str, Any]:
    given = vars(params) if isinstance(params, SamplingParams) else params
    if not isinstance(given, Mapping):
        raise InvalidRequestError(f"sampling_params must hold names and values, not {quote(params)}")
    for name in given:
        if name not in _DEFAULTS:
            raise InvalidRequestError(unknown_name("sampling parameter", name, _DEFAULTS))
    if given.get("custom_params"):
        raise InvalidRequestError("custom_params is not supported; leave it empty")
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


def _sampling(
    values: dict[str, Any], limits: Limits, max_new_tokens: int, fresh_seed: int, logprob_spec: LogprobSpec
) -> Sampling:
    def number(name: str, low: float, high: float, *, above_low: bool = False) -> float:
        return _number(name, values[name], low, high, above_low=above_low)

    temperature = number("temperature", 0, 1e6)
    top_k = integer("top_k", values["top_k"], -1, math.inf)
    seed = fresh_seed if values["sampling_seed"] is None else values["sampling_seed"]
    stop_ids = token_list("stop_token_ids", values["stop_token_ids"], limits)
    if not _flag("ignore_eos", values["ignore_eos"]):
        stop_ids += limits.eos_token_ids
    return Sampling(
        seed=integer("sampling_seed", seed, -(2**63), 2**64 - 1) % 2**64,
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_p=number("top_p", 0, 1, above_low=True),
        top_k=top_k if 0 < top_k < limits.vocab_size else 0,
        min_p=number("min_p", 0, 1),
        frequency_penalty=number("frequency_penalty", -2, 2),
        presence_penalty=number("presence_penalty", -2, 2),
        repetition_penalty=number("repetition_penalty", 0, 2, above_low=True),
        logit_bias=_logit_bias(values["logit_bias"], limits),
        min_new_tokens=integer("min_new_tokens", values["min_new_tokens"], 0, max_new_tokens),
        stop_token_ids=frozenset(stop_ids),
        logprob_spec=logprob_spec if logprob_spec != LogprobSpec() else None,
    )


def _logprob_spec(top: object, chosen: object, limits: Limits) -> LogprobSpec:
    token_ids = token_list("token_ids_logprob", chosen, limits, MAX_CHOSEN_LOGPROBS)
    most = min(MAX_TOP_LOGPROBS, limits.vocab_size)
    return LogprobSpec(0 if top is None else integer("top_logprobs_num", top, 0, most), tuple(token_ids))


def _scoring(prompt: list[int], start_len: object, logprob_spec: LogprobSpec) -> ScoreRun | None:
    start = integer("logprob_start_len", -1 if start_len is None else start_len, -1, len(prompt))
    if start in (-1, len(prompt)):
        return None
    first = max(start, 1)  # nothing predicts the token at 0
    return ScoreRun(first - 1, prompt[first:], logprob_spec)


def _routes_from(prompt: list[int], wanted: object, start_len: object, limits: Limits) -> int | None:
    if wanted is None or not _flag("return_routed_experts", wanted):
        return None
    if limits.route_shape is None:
        raise InvalidRequestError("return_routed_experts needs a mixture-of-experts model, and this one is dense")
    return integer("routed_experts_start_len", 0 if start_len is None else start_len, 0, len(prompt))


def _text_rules(
    values: dict[str, Any], *, prompt_only: bool, scores_from_start: bool, route_shape: tuple[int, int] | None
) -> TextRules:
    stop = values["stop"]
    stops = _collection("stop", [stop] if isinstance(stop, str) else stop)
    if len(stops) > MAX_STOP_STRINGS:
        raise InvalidRequestError(f"stop has {len(stops):,} strings; the limit is {MAX_STOP_STRINGS}")
    if not all(short_text("stop", text) for text in stops):
        raise InvalidRequestError("stop holds an empty string; each needs at least 1 character")
    _flag("spaces_between_special_tokens", values["spaces_between_special_tokens"])
    return TextRules(
        tuple(stops),
        _flag("no_stop_trim", values["no_stop_trim"]),
        _flag("skip_special_tokens", values["skip_special_tokens"]),
        prompt_only,
        scores_from_start,
        route_shape,
    )


def _logit_bias(bias: object, limits: Limits) -> tuple[tuple[int, float], ...]:
    if bias is None:
        return ()
    if not isinstance(bias, Mapping):
        raise InvalidRequestError(f"logit_bias must map token ids to numbers, not {quote(bias)}")
    # JSON has only strings for keys.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 30 else key for key in bias]
    amounts = [_number("logit_bias", amount, -1e9, 1e9) for amount in bias.values()]
    return tuple(dict(zip(_token_ids("logit_bias", keys, limits), amounts, strict=True)).items())


def _token_ids(field: str, tokens: list[Any], limits: Limits) -> list[int]:
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < limits.vocab_size:
        return tokens
    return [integer(f"a token id in {field}", token, 0, limits.vocab_size - 1) for token in tokens]


def _collection(field: str, value: object) -> list[Any]:
    items = value.tolist() if hasattr(value, "tolist") else value
    if items is None:
        return []
    if not isinstance(items, Collection) or isinstance(items, str | bytes | Mapping):
        raise InvalidRequestError(f"{field} must be a list, not {quote(value)}")
    return list(items)


def integer(field: str, value: object, low: int, high: float) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if whole and not isinstance(value, bool) and low <= (number := int(value)) <= high:  # type: ignore[call-overload]
        return int(number)
    limit = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
    raise InvalidRequestError(f"{field} must be an integer {limit}, not {quote(value)}")


def _number(field: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool)
    # Written so that NaN, which fails every comparison, is refused.
    if real and low <= value <= high and not (above_low and value == low):
        return float(value)
    interval = f"{'(' if above_low else '['}{low:g}, {high:g}]"
    raise InvalidRequestError(f"{field} must be a number in {interval}, not {quote(value)}")


def _flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{field} must be true or false, not {quote(value)}")
    return value
