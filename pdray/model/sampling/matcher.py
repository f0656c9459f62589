"""Follows one sample through its grammar, and says which tokens may come next."""

from collections.abc import Sequence, Set

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from pdray.protocol.grammar import describe_problem
from pdray.protocol.plan import Sampling


class GrammarError(Exception):
    """It ends only the sample whose grammar it is."""


def grammar_tokenizer(tokenizer_json: str, vocab_size: int, eos_token_ids: Sequence[int]) -> LLTokenizer:
    """This holds the GIL for as long as it takes, which may be a second or two."""
    try:
        return LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=list(eos_token_ids))
    except ValueError as error:
        raise GrammarError(f"llguidance cannot use this model's tokenizer: {error}") from None


def compile_grammar(tokenizer: LLTokenizer, lark: str) -> LLMatcher:
    """Only for a grammar that a client has checked, as another could overflow the stack."""
    start = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    start.compute_bitmask()  # its copies then share what this has worked out
    return start


class Matcher:
    """A stop token may come wherever the text is complete, and must come where nothing else can."""

    def __init__(self, start: LLMatcher, sampling: Sampling, eos_token_ids: Sequence[int]) -> None:
        assert sampling.grammar is not None
        self._matcher, self._min_new_tokens = start.deep_copy(), sampling.min_new_tokens
        self._stops, self._last_resorts = sampling.stop_token_ids, sampling.grammar.last_resorts
        self._has_own_stops = bool(self._last_resorts) or self._stops != set(eos_token_ids)
        self.num_tokens = 0

    def accept(self, tokens: Sequence[int]) -> None:
        """None of them may be a stop token."""
        if tokens:
            self._matcher.consume_tokens(list(tokens))
        self.num_tokens += len(tokens)

    def allowed(self) -> bytes:
        """A bit for each token, with the lowest token in the lowest bit."""
        bits = self._matcher.compute_bitmask()
        if error := self._matcher.get_error():
            raise GrammarError(describe_problem(error))
        is_early = self.num_tokens < self._min_new_tokens
        if is_early or (self._has_own_stops and self._matcher.is_accepting()):
            return self._with_stops(bits, is_early=is_early)
        return bits

    def _with_stops(self, bits: bytes, *, is_early: bool) -> bytes:
        mask, stops = np.frombuffer(bits, np.uint8), _bits_of(self._stops, len(bits))
        possible = mask | stops if self._matcher.is_accepting() else mask
        preferred = possible & ~(stops if is_early else _bits_of(self._last_resorts, len(bits)))
        return (preferred if preferred.any() else possible).tobytes()


def _bits_of(tokens: Set[int], num_bytes: int) -> NDArray[np.uint8]:
    bits, ids = np.zeros(num_bytes, np.uint8), np.fromiter(tokens, np.int64, len(tokens))
    np.bitwise_or.at(bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))
    return bits
