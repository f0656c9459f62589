"""Keeps a decode node's grammars up with their samples, and their slow work off its loop."""

import contextlib
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from llguidance import LLMatcher, LLTokenizer

from pdray.actors.node.watched_pool import Abandoned, WatchedPool
from pdray.model.sampling.matcher import GrammarError, Matcher, compile_grammar, grammar_tokenizer
from pdray.policies.mask_pace import LONGEST_SECONDS, MaskPace, share_step
from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.events import MatcherFailed, MatcherReady, StartMatcher
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.plan import StepPlan, StepResult

_REMEMBERED = 128  # compiled grammars
_MASKS_PER_THREAD = 16  # fewer are not worth waking one for
_MOST_THREADS = 4  # they share the GIL between masks
_TOKENS_AT_ONCE = 256  # llguidance holds the GIL while it takes tokens in
_LONGEST_COMPILE = 10.0  # the client's trial had a smaller vocabulary
_TOO_LONG = f"one token's mask took over {LONGEST_SECONDS:g} s"


@dataclass(eq=False)
class _Compiled:
    """The copies of an `LLMatcher` share its lexer's mutex, and one that takes a token in waits for that with the GIL.

    So its samples take turns here instead, where waiting stops no other thread.
    """

    start: Future[LLMatcher]
    turn: threading.Lock = field(default_factory=threading.Lock)
    is_stuck: bool = False  # a call that was given up still has the mutex


@dataclass(eq=False)
class _Followed:
    """One thread at a time advances it, as no step ends before its masks are made or given up."""

    start: StartMatcher
    compiled: _Compiled
    unread: list[int]  # the tokens that the matcher has yet to take in
    matcher: Matcher | None = None
    mask: bytes = b""  # for the token after those that it has taken in
    pace: MaskPace = field(default_factory=MaskPace)
    has_ended: bool = False
    is_waited_for: bool = False  # as last announced
    making: Future[None] | None = None  # its next mask, beside the steps


class Matchers:
    """Only the loop calls it. A step waits for quick masks; slow ones are made beside the steps, and then announced.

    The loop itself makes none, so a mask that never returns ends only its grammar's samples.
    """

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
        self._compiled: OrderedDict[str, _Compiled] = OrderedDict()
        self._compilers = WatchedPool(2, "grammar-compile")
        self._starters = WatchedPool(2, "grammar-start")
        self._background = WatchedPool(2, "grammar-slow")
        self._helpers = WatchedPool(_MOST_THREADS, "grammar-masks")
        self._between_steps = threading.Event()
        self._between_steps.set()

    def start(self, start: StartMatcher) -> None:
        assert start.sampling.grammar is not None
        if isinstance(self._tokenizer, str):
            self._post(MatcherFailed(start.number, self._tokenizer))
            return
        lark = start.sampling.grammar.text
        if lark not in self._compiled:
            self._compiled[lark] = _Compiled(self._compilers.submit(self._compile, self._tokenizer, lark))
            if len(self._compiled) > _REMEMBERED:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(lark)
        followed = self._followed[start.number] = _Followed(start, self._compiled[lark], list(start.output))
        followed.compiled.start.add_done_callback(
            partial(self._starters.submit, self._catch_up, self._starters, followed)
        )

    def drop(self, number: int) -> None:
        if followed := self._followed.pop(number, None):
            followed.has_ended = True

    def accept(self, plan: StepPlan, result: StepResult) -> None:
        """Takes a finished step's tokens."""
        for entry, number in plan.matchers.items():
            if (followed := self._followed.get(number)) and not followed.has_ended:
                followed.unread.append(token := result.token_ids[entry])
                followed.has_ended = token in followed.start.sampling.stop_token_ids
                if not followed.is_waited_for:
                    followed.making = self._background.submit(self._catch_up, self._background, followed)

    def masks(self, plan: StepPlan, threads: int) -> Mapping[int, bytes]:
        """By entry of the plan's sampled rows. One whose sample has ended has none, as its token is never used."""
        wanted = {entry: self._followed[number] for entry, number in plan.matchers.items() if number in self._followed}
        for followed in wanted.values():
            if followed.making and not followed.making.cancel():
                followed.making.exception()
            followed.making = None
        rows = deque(followed for followed in wanted.values() if followed.unread and not followed.has_ended)
        count = max(1, min(threads, _MOST_THREADS, len(rows) // _MASKS_PER_THREAD))
        self._between_steps.clear()
        while rows:  # again only if every thread was given up
            for job in [self._helpers.submit(self._catch_all_up, rows) for _ in range(count)]:
                with contextlib.suppress(TimeoutError):
                    job.result()
        self._between_steps.set()
        share_step([followed.pace for followed in self._followed.values() if not followed.has_ended], count)
        live = {entry: followed for entry, followed in wanted.items() if not followed.has_ended}
        for followed in live.values():
            if followed.is_waited_for and followed.pace.is_slow:
                self._announce(followed)
        return {entry: followed.mask for entry, followed in live.items()}

    def _compile(self, tokenizer: LLTokenizer, lark: str) -> LLMatcher:
        return self._compilers.limited(partial(compile_grammar, tokenizer, lark), _LONGEST_COMPILE, lambda: None)[0]

    def _catch_all_up(self, rows: deque[_Followed]) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._catch_up(self._helpers, rows.popleft())

    def _catch_up(self, pool: WatchedPool, followed: _Followed, compiled: Future[LLMatcher] | None = None) -> None:
        """Makes the next mask, on a thread of that pool."""
        if followed.has_ended:
            return
        try:
            if compiled:
                followed.matcher = Matcher(compiled.result(), followed.start.sampling, self._eos_token_ids)
            self._make_mask(pool, followed)
        except Exception as error:
            self._fail(followed, str(error))

    def _make_mask(self, pool: WatchedPool, followed: _Followed) -> None:
        matcher, tokens, followed.unread = followed.matcher, followed.unread, []
        assert matcher is not None
        earlier = tokens[:-1]
        for first in range(0, len(earlier), _TOKENS_AT_ONCE):
            self._in_turn(pool, followed, partial(matcher.accept, earlier[first : first + _TOKENS_AT_ONCE]))
            time.sleep(0)

        def advance() -> None:
            matcher.accept(tokens[-1:])
            followed.mask = matcher.allowed()

        followed.pace.note(self._in_turn(pool, followed, advance, LONGEST_SECONDS))
        if followed.pace.is_slow or not followed.is_waited_for:
            self._announce(followed)

    def _in_turn(
        self, pool: WatchedPool, followed: _Followed, call: Callable[[], None], limit: float = _LONGEST_COMPILE
    ) -> float:
        """Returns the call's processor time."""
        compiled = followed.compiled

        def give_up() -> None:
            compiled.is_stuck = True
            self._fail(followed, _TOO_LONG)
            compiled.turn.release()

        if pool is not self._helpers:
            self._between_steps.wait()  # or a step would queue behind the masks that it is not to wait for
        compiled.turn.acquire()
        try:
            if compiled.is_stuck:
                raise GrammarError(f"{_TOO_LONG} in another sample with this grammar")
            _, seconds = pool.limited(call, limit, give_up)
        except Abandoned:
            compiled.is_stuck = False
            raise
        except BaseException:
            compiled.turn.release()
            raise
        compiled.turn.release()
        return seconds

    def _announce(self, followed: _Followed) -> None:
        assert followed.matcher is not None
        followed.is_waited_for = not followed.pace.is_slow
        num_masks = None if followed.is_waited_for else followed.matcher.num_tokens + 1
        self._post(MatcherReady(followed.start.number, num_masks))

    def _fail(self, followed: _Followed, problem: str) -> None:
        followed.has_ended = True
        self._post(MatcherFailed(followed.start.number, problem))
