"""A node's ranks as threads, joined over real gloo."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path

import numpy as np

from pdray.model.backend import Backend
from pdray.model.description import describe
from pdray.model.ranks import join
from pdray.model.runner import Runner
from pdray.protocol.plan import RouteRead, Sampling, StepPlan, StepResult
from pdray.protocol.shard import Shard
from tests.model.driver import Output, plans, runner_config, spoil


def at_once(function, *arguments) -> list:
    with ThreadPoolExecutor(len(arguments[0])) as threads:
        return list(threads.map(function, *arguments))


class Node:
    def __init__(self, folder: Path, num_ranks=1, data_parallel=False, backend: Backend | None = None, **overrides):
        self.spec, self.data_parallel = describe(str(folder)).spec, data_parallel
        store = str(folder / uuid.uuid4().hex)

        def build(shard):
            group = join(shard, store, "cpu", 60, overrides.get("deterministic", False)) if num_ranks > 1 else None
            runner = Runner(runner_config(self.spec, shard=shard, **overrides), backend, group)
            runner.weights.load(folder, lambda fraction: None)
            spoil(runner)
            return runner

        self.runners = at_once(build, [Shard(rank, num_ranks, data_parallel) for rank in range(num_ranks)])

    def step(self, *own_plans: StepPlan) -> list[StepResult]:
        """Takes a plan for each data-parallel rank, or else one for all."""
        if self.data_parallel:
            for plan in own_plans:
                plan.most_tokens = max(len(each.token_ids) for each in own_plans)
        else:
            own_plans *= len(self.runners)
        return at_once(lambda runner, plan: (runner.launch(plan), runner.collect())[1], self.runners, own_plans)

    def generate(self, *prompts: list[list[int]], new_tokens=4, chunk=16) -> list[Output]:
        """Takes a list of prompts for each data-parallel rank, or else one for all."""
        outputs = [[Output(prompt) for prompt in own] for own in prompts]
        geometry = self.runners[0].geometry
        for step in zip_longest(*(plans(own, new_tokens, chunk, geometry, Sampling()) for own in prompts)):
            own_plans = [plan or StepPlan() for plan in step]
            results = self.step(*own_plans)
            assert self.data_parallel or all(result.token_ids == results[0].token_ids for result in results)
            for own, plan, result in zip(outputs, own_plans, results, strict=False):
                for row, token, logprob in zip(plan.sampled_rows, result.token_ids, result.logprobs, strict=True):
                    own[plan.slots[row]].token_ids.append(token)
                    own[plan.slots[row]].logprobs.append(logprob)
        return [output for own in outputs for output in own]

    def routes(self, *reads: list[RouteRead]) -> list[list]:
        results = self.step(*(StepPlan(route_reads=own) for own in reads))[: len(reads)]
        shape = (-1, len(self.spec.expert_layers), self.spec.experts_per_token)
        return [np.frombuffer(each, np.int32).reshape(shape).tolist() for result in results for each in result.routes]
