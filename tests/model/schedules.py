"""Serves the same requests alone, and under random schedules, keeping every bit of what comes back."""

import random
import struct
from dataclasses import dataclass, field
from itertools import takewhile

import torch

from pdray.protocol.biases import pack_biases
from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.plan import LogprobSpec, PageGrant, RouteRead, RowKind, Sampling, ScoreRun, SlotSetup, StepPlan
from tests.model.node import Node

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=0, logprob_spec=LogprobSpec(top=3)),
    Sampling(temperature=0.7, top_k=40, top_p=0.9, min_p=0.01),
    Sampling(logprob_spec=LogprobSpec(top=40, token_ids=(5, 9), with_rank=True)),
    Sampling(repetition_penalty=1.2, presence_penalty=0.3, logit_bias=pack_biases([(7, 2.0)])),
    Sampling(temperature=1.3, top_p=0.8, logprob_spec=LogprobSpec(top=1, truncated=True, with_mask=True)),
]
_PROMPT_SCORES = LogprobSpec(top=2)


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    new_tokens: int
    sample_index: int = 0


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[bytes] = field(default_factory=list)
    scores: list[bytes | None] = field(default_factory=list)
    prompt_scores: dict[int, bytes] = field(default_factory=dict)  # of the positions that it computed itself
    routes: bytes = b""


def requests(count: int, stem: int, new_tokens: int = 6) -> list[Request]:
    """Prompts that leave one stem at several places, some of them equal, and two that are very short."""
    rng = random.Random(0)

    def tokens(length):
        return [rng.randrange(3, 500) for _ in range(length)]

    common = tokens(stem)
    prompts = [common, common, [*common[: stem * 3 // 5], *tokens(9)], tokens(1), [*common, *tokens(20)], tokens(14)]
    return [Request(prompts[i % 6], SAMPLINGS[(i + i // 6) % len(SAMPLINGS)], new_tokens, i) for i in range(count)]


def alone(node: Node, requests: list[Request]) -> list[Answer]:
    """One at a time, each prompt in one chunk."""
    return _Schedule(node, requests, None).play()


def shuffled(node: Node, requests: list[Request], seed: int) -> list[Answer]:
    """With random company, chunks, kinds of row, pages, slots, ranks and threads; shared pages; and preemptions."""
    threads = torch.get_num_threads()
    try:
        return _Schedule(node, requests, random.Random(seed)).play()
    finally:
        torch.set_num_threads(threads)


def differences(answers: list[Answer], expected: list[Answer]) -> list[tuple[int, str]]:
    found = []
    for index, (answer, wanted) in enumerate(zip(answers, expected, strict=True)):
        names = [
            name for name in ("token_ids", "logprobs", "scores", "routes") if vars(answer)[name] != vars(wanted)[name]
        ]
        names += [] if answer.prompt_scores.items() <= wanted.prompt_scores.items() else ["prompt_scores"]
        found += [(index, name) for name in names]
    return found


@dataclass
class _Running:
    index: int
    rank: int
    slot: int
    pages: list[int]
    computed: int
    has_grant: bool = False


class _Schedule:
    def __init__(self, node: Node, requests: list[Request], rng: random.Random | None) -> None:
        self._node, self._requests, self._rng = node, requests, rng
        self._config, self._geometry = node.runners[0].config, node.runners[0].geometry
        self._ranks = range(len(node.runners) if node.data_parallel else 1)
        self._answers = [Answer() for _ in requests]
        self._waiting, self._running = list(range(len(requests))), list[_Running]()

    def play(self) -> list[Answer]:
        rng, preemptions = self._rng, len(self._requests) // 2
        while self._waiting or self._running:
            if rng:
                torch.set_num_threads(rng.choice([1, 1, 1, 1, 2, 3]))
                rng.shuffle(self._waiting)
                if self._running and preemptions and rng.random() < 0.15:
                    preemptions -= 1
                    self._waiting.append(self._running.pop(rng.randrange(len(self._running))).index)
            most = self._config.max_sequences if rng else 1
            while self._waiting and len(self._running) < most and not (self._running and rng.random() < 0.4):
                self._admit(self._waiting.pop(0))
            chosen = [each for each in self._running if not rng or rng.random() < 0.85]
            steps = [self._plan([each for each in chosen if each.rank == rank]) for rank in self._ranks]
            results = self._node.step(*(plan for plan, _ in steps))
            for (plan, rows), result in zip(steps, results, strict=False):
                self._record(plan, rows, result)
        return self._answers

    def _tokens(self, index: int) -> list[int]:
        return self._requests[index].prompt + self._answers[index].token_ids

    def _admit(self, index: int) -> None:
        choose = self._rng or random.Random(0)
        rank, tokens, request = choose.choice(self._ranks), self._tokens(index), self._requests[index]
        others = [each for each in self._running if each.rank == rank]
        shared: list[int] = []
        for other in [] if self._geometry.num_states else others:
            pairs = zip(tokens[:-1], self._tokens(other.index)[: other.computed], strict=False)
            common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            shared = max(shared, other.pages[: common // PAGE_TOKENS], key=len)
        free = sorted(set(range(self._geometry.num_pages)).difference(*(other.pages for other in others)))
        own = choose.sample(free, pages_for(len(request.prompt) + request.new_tokens) - len(shared))
        slot = choose.choice(sorted(set(range(self._config.max_sequences)) - {other.slot for other in others}))
        self._running.append(_Running(index, rank, slot, shared + own, len(shared) * PAGE_TOKENS))

    def _plan(self, chosen: list[_Running]) -> tuple[StepPlan, list[_Running]]:
        rng, plan, rows = self._rng, StepPlan(), []
        for each in chosen:
            missing = len(self._tokens(each.index)) - each.computed
            is_decode = missing == 1 and not (rng and rng.random() < 0.2)
            count = min(missing, rng.choice([1, 2, 5, 17, 50, 200, 200])) if rng else missing
            rows.append((RowKind.DECODE if is_decode else RowKind.PREFILL, count, each))
        rows.sort(key=lambda row: row[0])
        for row, (kind, count, each) in enumerate(rows):
            request, tokens, start = self._requests[each.index], self._tokens(each.index), each.computed
            if not each.has_grant:
                each.has_grant = True
                plan.grants.append(PageGrant(each.slot, 0, each.pages))
            if targets := request.prompt[start + 1 : start + count + 1]:
                plan.score_runs.append(ScoreRun(len(plan.token_ids), targets, _PROMPT_SCORES))
            plan.slots.append(each.slot)
            plan.kinds.append(kind)
            plan.starts.append(start)
            plan.counts.append(count)
            plan.token_ids += tokens[start : start + count]
            if start + count == len(tokens):
                plan.sampled_rows.append(row)
                history = tokens if request.sampling.has_penalties else []
                setup = SlotSetup(each.slot, request.sampling, request.sample_index, len(request.prompt), history)
                plan.setups.append(setup)
                if self._config.spec.expert_layers:
                    plan.route_reads.append(RouteRead(each.slot, 0, len(tokens)))
        if self._geometry.num_states:
            plan.states = plan.slots
        return plan, [each for *_, each in rows]

    def _record(self, plan: StepPlan, rows: list[_Running], result) -> None:
        prompt_scores = iter(result.prompt_scores)
        for each, count in zip(rows, plan.counts, strict=True):
            if each.computed + 1 < len(self._requests[each.index].prompt):
                self._answers[each.index].prompt_scores.update(enumerate(next(prompt_scores), each.computed))
            each.computed += count
        for entry, row in enumerate(plan.sampled_rows):
            answer = self._answers[rows[row].index]
            answer.token_ids.append(result.token_ids[entry])
            answer.logprobs.append(struct.pack("d", result.logprobs[entry]))
            answer.scores.append(result.output_scores.get(entry))
            answer.routes = result.routes[entry] if result.routes else b""
            if len(answer.token_ids) == self._requests[rows[row].index].new_tokens:
                self._running.remove(rows[row])
