"""A program that tries to compile grammars, a line of JSON at a time, and dies of any that is too much.

llguidance recurses on a grammar's rules without a bound, which overflows the stack, and its limits miss some grammars
that take minutes. Neither can be stopped within a process. This imports nothing of pdray's, so that it starts quickly.
"""

import json
import re
import resource
import signal
import sys
import threading
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

_STACK_BYTES = 1 << 20  # a fraction of a node's, so that what passes here cannot overflow there
_MEMORY_BYTES = 2 << 30
# Or only the tokenizer's own spelling of fixed text would be allowed, which fails where that has a special token.
_ANY_SPELLING = '\n%llguidance {"no_forcing": true}\n'

_IS_LARK = re.compile(r"(?m)^[ \t]*(%llguidance\b|start\s*:(?!:=))")
_STRING = r'"(?:\\.|[^"\\])*"'
# Each of these first matches the parts whose text means nothing to the syntax.
_LARK_PARAMETER = re.compile(rf"{_STRING}|(?:#|//)[^\n]*|/(?:\\.|[^/\\])+/|<[^<>\s]+>|(::)")
_GBNF_START = re.compile(rf"{_STRING}|#[^\n]*|\[(?:\\.|[^]\\])*]|(?<![\w-])((?i:start))(?![\w-])")


class _Outline:
    """A vocabulary that has the model's size and special tokens, and beside those only single bytes."""

    bos_token_id = None

    def __init__(self, vocab_size: int, special: dict[str, int], eos_token_id: int) -> None:
        self.eos_token_id, self.special_token_ids = eos_token_id, list(special.values())
        taken = {eos_token_id, *special.values()}
        self._byte_ids = [token for token in range(256 + len(taken)) if token not in taken][:256]
        spellings = {token: name.encode() for name, token in special.items()}
        spellings |= {token: bytes([byte]) for byte, token in enumerate(self._byte_ids)}
        self.tokens = [spellings.get(token, b"") for token in range(max(vocab_size, self._byte_ids[-1] + 1))]

    def __call__(self, text: bytes) -> list[int]:
        return [self._byte_ids[byte] for byte in text]


def _from_gbnf(text: str) -> str:
    """The converter needs the name `start` for the root."""
    suffix = "-rule"
    while suffix in text:
        suffix += "x"
    return gbnf_to_lark(_GBNF_START.sub(lambda part: part[0] + suffix if part[1] else part[0], text))


def _try(text: str, tokenizer: LLTokenizer) -> dict[str, str]:
    try:
        lark = (text if _IS_LARK.search(text) else _from_gbnf(text)) + _ANY_SPELLING
    except Exception as error:  # the converter raises bare ones
        return {"problem": f"{error} (read as GBNF, since it has no rule `start:` as Lark would)"}
    if any(_LARK_PARAMETER.findall(lark)):
        return {"problem": "parametric rules (name::parameter) are not supported, as one mask of theirs may never end"}
    matcher = LLMatcher(tokenizer, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    problem = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    return {"problem": problem} if problem else {"lark": lark}


def _serve(seconds: float, tokenizer: LLTokenizer) -> None:
    print("{}", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # of processor time, so a busy machine refuses nothing more
        began = time.thread_time()
        verdict = _try(json.loads(line), tokenizer)
        print(json.dumps(verdict | {"seconds": time.thread_time() - began}), flush=True)


def _main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MEMORY_BYTES):
        if not 0 <= resource.getrlimit(kind)[0] <= most:
            resource.setrlimit(kind, (most, most))
    seconds, *outline = json.loads(input())
    tokenizer = LLTokenizer(TokenizerWrapper(_Outline(*outline)), slices=[])
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(seconds, tokenizer)).start()


if __name__ == "__main__":
    _main()
