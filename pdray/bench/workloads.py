"""The named workloads."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from pdray.bench.timings import Run, TimedReply
from pdray.protocol.errors import PdrayError

_TOKEN_IDS = range(100, 500)  # in every vocabulary, and above the special tokens that some put first
_LONGEST = 120
_random = random.Random()  # its own, so that a caller's seed cannot make two runs alike


class Server(Protocol):
    async def complete(self, prompt: list[int], new_tokens: int, begun: asyncio.Event | None = None) -> TimedReply:
        """Sets `begun` at the first token."""

    async def update_weights(self) -> None: ...


@dataclass(frozen=True)
class Workload:
    play: Callable[..., Awaitable[Run]]
    sizes: dict[str, int]
    is_seeded: bool = False  # by the repeat's number, so that every server gets the same work

    def resized(self, **sizes: int) -> Self:
        """Takes those of the sizes that this workload has."""
        return replace(self, sizes={name: sizes.get(name, size) for name, size in self.sizes.items()})

    async def repeat(self, server: Server, *, warm_ups: int, repeats: int) -> list[Run]:
        seeds = [{"seed": seed} if self.is_seeded else {} for seed in [*range(warm_ups), *range(repeats)]]
        return [await self.play(server, **self.sizes, **seed) for seed in seeds][warm_ups:]


def fresh_prompt(length: int) -> list[int]:
    """Never the same twice, or the prefix cache would be what is measured."""
    return _random.choices(_TOKEN_IDS, k=length)


def heavy_tailed_lengths(seed: int, prompts: int = 32, copies: int = 8, longest: int = _LONGEST) -> list[list[int]]:
    """Each prompt has a typical length, about which its samples vary. A larger `longest` stretches them all."""
    draw = random.Random(seed).lognormvariate
    typical = [draw(2.8, 0.9) * longest / _LONGEST for _ in range(prompts)]
    return [[min(longest, max(2, round(length * draw(0, 0.3)))) for _ in range(copies)] for length in typical]


async def _rollouts(server: Server, prompts: int, prompt_tokens: int, new_tokens: int, copies: int, seed: int) -> Run:
    batch = [(fresh_prompt(prompt_tokens), group) for group in heavy_tailed_lengths(seed, prompts, copies, new_tokens)]
    began = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        sent = [tasks.create_task(server.complete(prompt, length)) for prompt, group in batch for length in group]
    replies = [task.result() for task in sent]
    return Run(began, replies, {"last_sample": [max(reply.ended for reply in replies) - began]})


async def _at_once(server: Server, prompts: int, prompt_tokens: int, new_tokens: int, copies: int = 1) -> Run:
    batch = [fresh_prompt(prompt_tokens) for _ in range(prompts)]
    began = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        sent = [tasks.create_task(server.complete(prompt, new_tokens)) for prompt in batch for _ in range(copies)]
    return Run(began, [task.result() for task in sent])


async def _single(server: Server, prompt_tokens: int, new_tokens: int) -> Run:
    return await _at_once(server, 1, prompt_tokens, new_tokens)


async def _conversations(
    server: Server, prompts: int, prompt_tokens: int, new_tokens: int, turns: int, turn_tokens: int
) -> Run:
    run = Run(time.perf_counter(), [])

    async def converse() -> None:
        history = fresh_prompt(prompt_tokens)
        for _ in range(turns):
            run.replies.append(reply := await server.complete(history, new_tokens))
            if not reply.token_ids:
                raise PdrayError("the server ignores return_token_ids, which is needed to continue a conversation")
            history = history + reply.token_ids + fresh_prompt(turn_tokens)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(prompts):
            tasks.create_task(converse())
    return run


async def _streams_beside_long_prompts(
    server: Server, prompts: int, prompt_tokens: int, new_tokens: int, long_tokens: int
) -> Run:
    began, waits = time.perf_counter(), list[float]()
    starts = [asyncio.Event() for _ in range(prompts)]
    async with asyncio.TaskGroup() as tasks:
        streams = [tasks.create_task(server.complete(fresh_prompt(prompt_tokens), new_tokens, s)) for s in starts]
        for start in starts:
            await start.wait()
        # The last long prompt is left to finish, so that the next repeat finds the server idle.
        while not waits or not all(stream.done() for stream in streams):
            reply = await server.complete(fresh_prompt(long_tokens), 1)
            waits.append(reply.ended - reply.sent)
    return Run(began, [stream.result() for stream in streams], {"long_prompt": waits})


async def _rl_cycle(server: Server, prompts: int, prompt_tokens: int, new_tokens: int, copies: int) -> Run:
    began = time.perf_counter()
    await server.update_weights()
    rollouts = await _at_once(server, prompts, prompt_tokens, new_tokens, copies)
    return Run(began, rollouts.replies, {"update": [rollouts.began - began]})


_GROUPS = {"prompts": 4, "prompt_tokens": 512, "new_tokens": 64, "copies": 8}

WORKLOADS = {
    "single": Workload(_single, {"prompt_tokens": 128, "new_tokens": 64}),
    "batch": Workload(_at_once, {"prompts": 32, "prompt_tokens": 256, "new_tokens": 64}),
    "groups": Workload(_at_once, _GROUPS),
    "tail": Workload(
        _rollouts, {"prompts": 32, "prompt_tokens": 32, "new_tokens": _LONGEST, "copies": 8}, is_seeded=True
    ),
    "multi-turn": Workload(
        _conversations, {"prompts": 8, "prompt_tokens": 256, "new_tokens": 32, "turns": 8, "turn_tokens": 32}
    ),
    "long-prompts": Workload(
        _streams_beside_long_prompts, {"prompts": 8, "prompt_tokens": 32, "new_tokens": 64, "long_tokens": 2000}
    ),
    "rl": Workload(_rl_cycle, _GROUPS),
}
