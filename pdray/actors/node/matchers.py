"""Keeps a decode node's grammars up with their samples, and their slow work off its loop."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from llguidance import LLMatcher, LLTokenizer

from pdray.model.sampling.matcher import GrammarError, Matcher, compile_grammar, grammar_tokenizer
from pdray.policies.mask_pace import MaskPace
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.events import MatcherFailed, MatcherReady, StartMatcher
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.plan import StepPlan, StepResult

_REMEMBERED = 128  # compiled grammars
_MASKS_PER_THREAD = 16  # fewer are not worth waking one for
_MOST_THREADS = 4  # they share the GIL between masks


@dataclass(eq=False)
class _Followed:
    start: StartMatcher
    unread: list[int]  # the tokens that the matcher has yet to take in
    matcher: Matcher | None = None
    mask: bytes | None = None  # for the token after those that it has taken in
    pace: MaskPace = field(default_factory=MaskPace)
    has_ended: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Matchers:
    """Only the loop calls it. A step waits for quick masks; slow ones are made beside the steps, and then announced."""

    def __init__(
        self, tokenizer: TokenizerSpec | None, spec: ModelSpec, post: Callable[[MatcherReady | MatcherFailed], None]
    ) -> None:
        self._eos_token_ids, self._post = spec.eos_token_ids, post
        self._tokenizer: LLTokenizer | str = "this model has no tokenizer"
        if tokenizer and spec.eos_token_ids:
            try:  # now, as later it would hold up every running request
                self._tokenizer = grammar_tokenizer(tokenizer.json, spec.vocab_size, spec.eos_token_ids)
            except GrammarError as error:
                self._tokenizer = str(error)
        self._followed: dict[int, _Followed] = {}
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._compilers = ThreadPoolExecutor(2, "grammar-compile")
        self._starters = ThreadPoolExecutor(2, "grammar-start")
        self._background = ThreadPoolExecutor(2, "grammar-slow")
        self._helpers = ThreadPoolExecutor(_MOST_THREADS - 1, "grammar-masks")

    def start(self, start: StartMatcher) -> None:
        assert start.sampling.grammar is not None
        if isinstance(self._tokenizer, str):
            self._post(MatcherFailed(start.number, self._tokenizer))
            return
        lark = start.sampling.grammar.text
        if lark not in self._compiled:
            self._compiled[lark] = self._compilers.submit(compile_grammar, self._tokenizer, lark)
            if len(self._compiled) > _REMEMBERED:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(lark)
        followed = self._followed[start.number] = _Followed(start, list(start.output))
        self._compiled[lark].add_done_callback(lambda done: self._starters.submit(self._catch_up, followed, done))

    def drop(self, number: int) -> None:
        if followed := self._followed.pop(number, None):
            followed.has_ended = True

    def accept(self, plan: StepPlan, result: StepResult) -> None:
        """Takes a finished step's tokens."""
        for entry, number in plan.matchers.items():
            if followed := self._followed.get(number):
                with followed.lock:
                    followed.unread.append(token := result.token_ids[entry])
                    followed.has_ended |= token in followed.start.sampling.stop_token_ids
                if followed.pace.is_slow:
                    self._background.submit(self._catch_up, followed)

    def masks(self, plan: StepPlan, threads: int) -> Mapping[int, bytes]:
        """By entry of the plan's sampled rows. One whose sample has ended has none, as its token is never used."""
        wanted = {entry: self._followed[number] for entry, number in plan.matchers.items() if number in self._followed}
        rows = list(wanted.values())
        count = max(1, min(threads, _MOST_THREADS, len(rows) // _MASKS_PER_THREAD))
        others = [self._helpers.submit(self._catch_all_up, rows[first::count]) for first in range(1, count)]
        self._catch_all_up(rows[::count])
        for other in others:
            other.result()
        return {entry: followed.mask for entry, followed in wanted.items() if followed.mask and not followed.has_ended}

    def _catch_all_up(self, rows: Iterable[_Followed]) -> None:
        for followed in rows:
            self._catch_up(followed)

    def _catch_up(self, followed: _Followed, compiled: Future[LLMatcher] | None = None) -> None:
        """Makes the next mask, unless another thread has."""
        with followed.lock:
            if followed.has_ended or not (followed.unread or compiled):
                return
            try:
                self._make_mask(followed, compiled)
            except Exception as error:
                followed.has_ended = True
                self._post(MatcherFailed(followed.start.number, str(error)))

    def _make_mask(self, followed: _Followed, compiled: Future[LLMatcher] | None) -> None:
        if compiled:
            followed.matcher = Matcher(compiled.result(), followed.start.sampling, self._eos_token_ids)
        matcher, was_slow = followed.matcher, followed.pace.is_slow
        assert matcher is not None
        tokens, followed.unread = followed.unread, []
        matcher.accept(tokens[:-1])
        began = time.thread_time()
        matcher.accept(tokens[-1:])
        followed.mask = matcher.allowed()
        if problem := followed.pace.note(time.thread_time() - began):
            raise GrammarError(problem)
        if followed.pace.is_slow:
            self._post(MatcherReady(followed.start.number, num_masks=matcher.num_tokens + 1))
        elif was_slow or compiled:
            self._post(MatcherReady(followed.start.number))
