"""Serves the same requests alone, and under random schedules, keeping every bit of what comes back."""

import random
import struct
from collections import Counter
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


def shuffled(node: Node, requests: list[Request], seed: int, foreseen: list[Answer] | None = None) -> list[Answer]:
    """With random company, chunks, kinds of row, pages, slots, ranks and threads; shared pages; and preemptions.

    With `foreseen` answers, decode rows have drafts of those, some of which are wrong.
    """
    threads = torch.get_num_threads()
    try:
        answers = (schedule := _Schedule(node, requests, random.Random(seed), foreseen)).play()
        assert not foreseen or len(schedule.outcomes) == 2, "drafts must both hold and fail"
        return answers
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
    has_sampler: bool = False


class _Schedule:
    def __init__(self, node: Node, requests: list[Request], rng: random.Random | None, foreseen=None) -> None:
        self._foreseen, self.outcomes = foreseen, Counter()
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
        rng, plan, rows, owners = self._rng, StepPlan(), [], []
        for each in chosen:
            missing = len(self._tokens(each.index)) - each.computed
            is_decode = missing == 1 and not (rng and rng.random() < 0.2)
            count = min(missing, rng.choice([1, 2, 5, 17, 50, 200, 200])) if rng else missing
            rows.append((RowKind.DECODE if is_decode else RowKind.PREFILL, count, each))
        rows.sort(key=lambda row: row[0])
        spare_rows = self._config.draft_limits.rows - len(rows)
        for kind, count, each in rows:
            request, tokens, start = self._requests[each.index], self._tokens(each.index), each.computed
            if not each.has_grant:
                each.has_grant = True
                plan.grants.append(PageGrant(each.slot, 0, each.pages))
            if targets := request.prompt[start + 1 : start + count + 1]:
                plan.score_runs.append(ScoreRun(len(plan.token_ids), targets, _PROMPT_SCORES))
            samples = start + count == len(tokens)
            if samples and not each.has_sampler:
                each.has_sampler, history = True, tokens if request.sampling.has_penalties else []
                setup = SlotSetup(each.slot, request.sampling, request.sample_index, len(request.prompt), history)
                plan.setups.append(setup)
            drafts = self._drafts(each)[: max(0, spare_rows)] if kind is RowKind.DECODE else []
            spare_rows -= len(drafts)
            self._add_row(plan, each, kind, start, tokens[start : start + count], samples)
            for position, draft in enumerate(drafts, start + 1):
                self._add_row(plan, each, RowKind.DRAFT, position, [draft], True)
            owners += [each] * (1 + len(drafts))
        if self._geometry.num_states:
            plan.states = plan.slots
        return plan, owners

    def _drafts(self, each: _Running) -> list[int]:
        if not self._foreseen:
            return []
        rng, made = self._rng, len(self._answers[each.index].token_ids)
        coming = self._foreseen[each.index].token_ids[made:-1][: rng.choice([0, 1, 3, 20])]
        return [token if rng.random() < 0.7 else rng.choice([7, token ^ 1]) for token in coming]

    def _add_row(self, plan: StepPlan, each: _Running, kind: RowKind, start: int, tokens: list[int], samples: bool):
        if samples:
            plan.sampled_rows.append(len(plan.slots))
            if self._config.spec.expert_layers:
                plan.route_reads.append(RouteRead(each.slot, 0, start + len(tokens)))
        plan.slots.append(each.slot)
        plan.kinds.append(kind)
        plan.starts.append(start)
        plan.counts.append(len(tokens))
        plan.token_ids += tokens

    def _record(self, plan: StepPlan, rows: list[_Running], result) -> None:
        prompt_scores, entries = iter(result.prompt_scores), {row: at for at, row in enumerate(plan.sampled_rows)}
        for row, each in enumerate(rows):
            answer, request = self._answers[each.index], self._requests[each.index]
            if plan.kinds[row] is RowKind.DRAFT:
                has_held = plan.starts[row] == each.computed and plan.token_ids[row] == answer.token_ids[-1]
                self.outcomes[has_held] += 1
                if not has_held:
                    continue
            if each.computed + 1 < len(request.prompt):
                answer.prompt_scores.update(enumerate(next(prompt_scores), each.computed))
            each.computed += plan.counts[row]
            if (entry := entries.get(row)) is not None:
                answer.token_ids.append(result.token_ids[entry])
                answer.logprobs.append(struct.pack("d", result.logprobs[entry]))
                answer.scores.append(result.output_scores.get(entry))
                answer.routes = result.routes[entry] if result.routes else b""
                if len(answer.token_ids) == request.new_tokens:
                    self._running.remove(each)
