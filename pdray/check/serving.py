"""The lines that launch an engine on the random model and use it as an RL loop does."""

import contextlib
import functools
import itertools
import os
import random
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import ray
import torch
from msgspec.structs import replace
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pdray.check.findings import (
    PATIENCE,
    REPORT_IT,
    Finding,
    Findings,
    failed,
    in_background,
    passed,
    skipped,
    within,
)
from pdray.check.random_model import CONTEXT, VOCABULARY, RandomModel
from pdray.check.trainer import TrainerActor
from pdray.client.control import ControllerClient
from pdray.client.engine import Engine
from pdray.launcher.starting import start
from pdray.protocol.cluster import PAUSE_MODES, PauseMode
from pdray.protocol.deployment import Deployment
from pdray.protocol.geometry import Device
from pdray.protocol.params import SamplingParams
from pdray.protocol.results import Result, join
from pdray.protocol.settings import Settings
from pdray.runtime.controller_api import ControllerApi
from pdray.runtime.directory import find_actor
from pdray.runtime.environment import on_this_host, runtime_env
from pdray.runtime.remote import Remote, creator

Gpu = tuple[str, str]
"""A Ray node, and the value of CUDA_VISIBLE_DEVICES there."""

_START_PATIENCE = 300.0
_GROUP_PATIENCE = 100.0
_PROMPT_TOKENS = 150
_LONG_OUTPUT = {"cpu": 100, "cuda": 1000}  # enough to be under way still when a pause arrives
_QUIET_SECONDS = 0.3
_MOST_HELD_ASLEEP = 32 << 20
_LEAST_TOLERANCE = 2e-4

_LAUNCH_ADVICE = (
    "do as the message says; `ray status` shows what a cluster has free, and the nodes' logs are in /tmp/ray, "
    f"or in /tmp/pdray-{os.geteuid()}/ray if pdray started Ray"
)
_HANDOFF_ADVICE = "see the lines on links; serve with --prefill 0 until they pass"
_ACCURACY_ADVICE = f"do not train on these logprobs: see the lines on kernels, or try --dtype float32; {REPORT_IT}"
_WRITE_ADVICE = "a trainer must reach every node over UCX: see the lines on links, and give it the same UCX_NET_DEVICES"
_DISK_ADVICE = "every host must read the folder at the same path, and have memory for a second copy of the weights"
_GLOO_ADVICE = (
    "the trainer and the hosts must reach each other on every TCP port; set GLOO_SOCKET_IFNAME if several lead out"
)
_NCCL_ADVICE = (
    "run again with NCCL_DEBUG=INFO; check NCCL_SOCKET_IFNAME, and that /dev/shm is large enough in containers"
)
_SLEEP_ADVICE = "level 1 needs host memory for every rank's weights, and a wake needs the GPUs free of other programs"
_REPLACE_ADVICE = "a killed node's memory must come free, and Ray must be able to restart it; see `ray status`"


def trial_settings(settings: Settings, model: RandomModel) -> Settings:
    """Keeps the user's layout and tuning. What belongs to their model, or to an engine of theirs that runs, goes."""
    own = Settings(model=str(model.folder))
    return replace(
        settings,
        model=own.model,
        revision=None,
        context_length=None,
        name=None,
        port=None,
        host=own.host,
        gateways=own.gateways,
        weight_version=own.weight_version,
        max_queued_requests=own.max_queued_requests,
        start_asleep=False,
        load_weights=True,
        kv_tokens=2 * CONTEXT,
        host_cache_tokens=min(settings.host_cache_tokens, CONTEXT),
        recurrent_states=None,
        host_cache_states=None,
        min_handoff_tokens=min(settings.min_handoff_tokens, own.min_handoff_tokens),
    )


class ServingChecks:
    """`models` are two sets of weights for one model. `gpus` are those that a trainer may borrow."""

    def __init__(self, findings: Findings, settings: Settings, models: Sequence[RandomModel], gpus: list[Gpu]) -> None:
        self._findings, self._settings = findings, trial_settings(settings, models[0])
        self._models, self._gpus = models, gpus
        self._rng, self._versions = random.Random(0), itertools.count(1)
        self._engine: Engine | None = None
        self._trainer: tuple[Remote[TrainerActor], Gpu | None] | None = None
        self._tolerance = 0.0
        self._is_suspect = False
        self._may_relaunch = True  # once only, or a fault that stays would cost a launch for every line

    def launch(self, name: str = "launch") -> Deployment | None:
        self.close()
        self._findings.run(name, self._launch, _LAUNCH_ADVICE, _START_PATIENCE)
        return self._deployment if self._engine else None

    def check_all(self) -> None:
        self._run("handoff", self._handoff, _HANDOFF_ADVICE)
        self._run("logprobs", self._logprobs, _ACCURACY_ADVICE)
        for mode in PAUSE_MODES:
            self._run(f"pause: {mode}", partial(self._pause, mode), REPORT_IT)
        # A lone node that dies after an update takes the only copy of the weights with it.
        is_lone = self._settings.prefill + self._settings.decode == 1
        if is_lone:
            self._run("killed node", self._replacement, _REPLACE_ADVICE, _START_PATIENCE)
        self._run("update from disk", self._from_disk, _DISK_ADVICE)
        self._run("update from host memory", partial(self._from_tensors, "cpu"), _WRITE_ADVICE)
        self._run("update from GPU memory", partial(self._from_tensors, "cuda"), _WRITE_ADVICE)
        self._run("update over gloo", partial(self._from_group, "gloo"), _GLOO_ADVICE, _GROUP_PATIENCE)
        self._run("update over NCCL", partial(self._from_group, "nccl"), _NCCL_ADVICE, _GROUP_PATIENCE)
        for level in 1, 2:
            self._run(f"sleep: level {level}", partial(self._sleep, level), _SLEEP_ADVICE)
        if not is_lone:
            self._run("killed node", self._replacement, _REPLACE_ADVICE, _START_PATIENCE)

    def close(self) -> None:
        self._dismiss_trainer()
        engine, self._engine = self._engine, None
        if engine:
            with contextlib.suppress(TimeoutError):
                within(PATIENCE, engine.close)

    def _run(self, name: str, line: Callable[[Engine], Finding], advice: str, patience: float = PATIENCE) -> None:
        if self._is_suspect:
            self._recover()
        if self._engine is None:
            self._findings.add(name, skipped("no engine could be launched"))
        else:
            finding = self._findings.run(name, partial(line, self._engine), advice, patience)
            self._is_suspect = finding.outcome == "failed"

    def _recover(self) -> None:
        """So that the next line is not blamed for what the last one left behind."""

        def restore(engine: Engine) -> None:
            engine.abort_all()
            engine.wake_up()
            engine.continue_generation()
            if engine.weight_version != self._settings.weight_version or engine.status()["weights_dropped"]:
                engine.update_weights_from_disk(self._serving.folder)
            self._generate(engine, [self._prompt()], 1)

        self._is_suspect = False
        self._dismiss_trainer()
        try:
            assert self._engine is not None
            within(PATIENCE / 3, partial(restore, self._engine))
        except Exception:
            if self._may_relaunch:
                self._may_relaunch = False
                self.launch("launch after a failure")

    # The lines

    def _launch(self) -> Finding:
        engine = start(self._settings)
        self._deployment: Deployment = ControllerClient(engine.name).get(ControllerApi.info).deployment
        self._engine, self._serving = engine, self._models[0]
        self._hire_trainer()  # now, so that it starts while other lines run
        deployment, settings = self._deployment, self._settings
        hosts = ", ".join(sorted({node["host"] for node in engine.nodes()}))
        why = f"{settings.prefill} prefill and {settings.decode} decode, in {deployment.dtype} on {deployment.device}"
        return Finding("passed", f"{why}, at {hosts}", "; ".join(deployment.warnings))

    def _handoff(self, engine: Engine) -> Finding:
        if not self._settings.prefill:
            return skipped("there are no prefill nodes")
        self._generate(engine, [self._prompt() for _ in range(2 * len(engine.nodes()))], 2)
        num_bytes, failures = _total(engine, "kv_bytes_received"), _total(engine, "failed_handoffs")
        why = f"{num_bytes:,} bytes of KV reached decode nodes, and {failures} handoffs failed"
        return passed(why) if num_bytes and not failures else failed(why)

    def _logprobs(self, engine: Engine) -> Finding:
        """Short prompts stay on the decode node, and long ones are handed off."""
        prompts = [self._prompt(length) for length in (1, 17, _PROMPT_TOKENS, 2 * _PROMPT_TOKENS)]
        pairs, dtype = list(zip(prompts, self._generate(engine, prompts, 24), strict=True)), self._deployment.dtype
        errors = [self._error(prompt, result.token_ids, result.logprobs) for prompt, result in pairs]
        own = [
            self._error(prompt, result.token_ids, self._serving.logprobs(prompt, result.token_ids, dtype).tolist())
            for prompt, result in pairs
        ]
        limit = max(3 * max(own), _LEAST_TOLERANCE)
        self._tolerance = 2 * max(limit, *errors)  # so that one fault does not fail every later line
        why = f"they are {max(errors):.2g} from transformers' in float32 on average, and may be {limit:.2g} in {dtype}"
        return passed(why) if max(errors) <= limit else failed(why)

    def _pause(self, mode: PauseMode, engine: Engine) -> Finding:
        prompt, length = self._prompt(), _LONG_OUTPUT[self._deployment.device]
        with contextlib.closing(engine.stream(prompt, _params(length))) as stream:
            first = next(stream)
            engine.pause_generation(mode)
            steps, waiting = _total(engine, "steps"), in_background(partial(self._generate, engine, [prompt[:5]], 1))
            time.sleep(_QUIET_SECONDS)
            if _total(engine, "steps") != steps or waiting.done():
                return failed("steps ran during the pause")
            engine.continue_generation()
            result = _joined(first, stream)
            waiting.result()
        ending, count = result.finish_reason and result.finish_reason.type, len(result.token_ids)
        why = f"no step ran, and the request under way ended by {ending} after {count} tokens"
        is_right = ending == "abort" if mode == "abort" and count < length else count == length
        return self._judged(why, prompt, result) if is_right else failed(why)

    def _from_disk(self, engine: Engine) -> Finding:
        return self._update(engine, lambda model, version: engine.update_weights_from_disk(model.folder, version))

    def _from_tensors(self, device: Device, engine: Engine) -> Finding:
        trainer, gpu = self._hire_trainer()
        if device == "cuda" and gpu is None:
            return skipped("the engine runs on no GPU that a trainer could use")
        send = partial(trainer.send, TrainerActor.send_tensors, engine)
        return self._update(engine, lambda model, version: ray.get(send(model.folder, version, device)))

    def _from_group(self, backend: str, engine: Engine) -> Finding:
        trainer, gpu = self._hire_trainer()
        if backend == "nccl" and gpu in (None, _receivers_gpu(self._deployment)):
            return skipped("NCCL needs two GPUs")
        send, loopback = partial(trainer.send, TrainerActor.broadcast, engine), self._deployment.loopback
        return self._update(engine, lambda model, version: ray.get(send(model.folder, version, backend, loopback)))

    def _sleep(self, level: int, engine: Engine) -> Finding:
        prompt, lost = self._prompt(), _total(engine, "failed_handoffs")
        began = time.monotonic()
        engine.sleep(level)
        slept, held = time.monotonic() - began, _gpu_bytes_held(engine) if self._deployment.device == "cuda" else 0
        waiting = in_background(partial(self._generate, engine, [prompt], 24))
        engine.wake_up(["weights"])
        if level == 2:
            engine.update_weights_from_disk(self._serving.folder)
        time.sleep(_QUIET_SECONDS)
        ran_early = waiting.done()
        engine.wake_up()
        (result,) = waiting.result()
        if held > _MOST_HELD_ASLEEP:
            return failed(f"torch still holds {held / 2**20:.0f} MiB of a sleeping node's GPU", REPORT_IT)
        if ran_early or _total(engine, "failed_handoffs") != lost:
            return failed("a request ran during sleep" if ran_early else "a handoff failed after the wake", REPORT_IT)
        return self._judged(
            f"it slept in {slept:.2f} s, and served the request that waited for the wake", prompt, result
        )

    def _replacement(self, engine: Engine) -> Finding:
        prompt, length = self._prompt(), _LONG_OUTPUT[self._deployment.device]
        checksums = engine.weights_checksums()
        with contextlib.closing(engine.stream(prompt, _params(length))) as stream:
            first = next(stream)
            engine.pause_generation("in_place")  # so that the request cannot end before its node does
            victim = max((node for node in engine.nodes() if node["role"] == "decode"), key=lambda node: node["load"])
            ray.kill(find_actor(engine.name, victim["name"]), no_restart=False)
            began = time.monotonic()
            engine.continue_generation()
            result = _joined(first, stream)
        while not any(_has_replaced(node, victim) for node in engine.nodes()):
            time.sleep(0.2)
        why = f"{victim['name']} served again after {time.monotonic() - began:.0f} s"
        if engine.weights_checksums() != checksums:
            return failed(f"{why}, but with other weights", REPORT_IT)
        if len(result.token_ids) != length:
            return failed(f"{why}, but its request was lost: {result.finish_reason}")
        return self._judged(f"{why}, and its request lost no token", prompt, result)

    # What they share

    def _update(self, engine: Engine, send: Callable[[RandomModel, str], object]) -> Finding:
        model, version = next(each for each in self._models if each is not self._serving), str(next(self._versions))
        before = set(engine.weights_checksums().values())
        send(model, version)
        self._serving, prompt, after = model, self._prompt(), set(engine.weights_checksums().values())
        (result,) = self._generate(engine, [prompt], 24)
        if len(after) > 1 or after == before or result.weight_version != version:
            return failed("the update returned, but not every node serves the new weights", REPORT_IT)
        return self._judged("every node serves the new weights", prompt, result)

    def _judged(self, why: str, prompt: list[int], result: Result) -> Finding:
        error = self._error(prompt, result.token_ids, result.logprobs)
        if self._tolerance and error > self._tolerance:
            return failed(f"{why}, but logprobs are {error:.2g} from transformers' on average", REPORT_IT)
        return passed(why)

    def _error(self, prompt: list[int], output: list[int], logprobs: list[float]) -> float:
        errors = (torch.tensor(logprobs) - self._serving.logprobs(prompt, output)).abs()
        return errors.nan_to_num(torch.inf).mean().item()

    def _generate(self, engine: Engine, prompts: list[list[int]], num_tokens: int) -> list[Result]:
        results = engine.generate(prompts, _params(num_tokens))
        if short := [result for result in results if len(result.token_ids) != num_tokens]:
            raise RuntimeError(f"a request ended early: {short[0].finish_reason}")
        return results

    def _prompt(self, length: int = _PROMPT_TOKENS) -> list[int]:
        return self._rng.choices(range(VOCABULARY), k=length)

    def _hire_trainer(self) -> tuple[Remote[TrainerActor], Gpu | None]:
        if self._trainer is None:
            taken = _receivers_gpu(self._deployment)
            gpu = min(self._gpus, key=lambda each: each == taken, default=None)
            there = NodeAffinitySchedulingStrategy(gpu[0], soft=False) if gpu else on_this_host()
            environment = runtime_env(loopback=self._deployment.loopback)
            create = creator(TrainerActor, num_cpus=0, scheduling_strategy=there, runtime_env=environment)
            self._trainer = create(gpu[1] if gpu else None), gpu
        return self._trainer

    def _dismiss_trainer(self) -> None:
        if self._trainer:
            ray.kill(self._trainer[0].handle)
        self._trainer = None


def _receivers_gpu(deployment: Deployment) -> Gpu:
    """The engine joins a trainer's group from the GPU of the node whose name comes first."""
    resources = deployment.node_resources[min(deployment.node_resources)]
    return resources.ray_node, resources.gpu or ""


def _gpu_bytes_held(engine: Engine) -> int:
    """The most that torch has reserved in any node's first rank."""
    nodes = [find_actor(engine.name, node["name"]) for node in engine.nodes()]
    held: list[int] = ray.get([node.__ray_call__.remote(lambda _: torch.cuda.memory_reserved()) for node in nodes])
    return max(held)


def _params(num_tokens: int) -> SamplingParams:
    return SamplingParams(max_new_tokens=num_tokens, ignore_eos=True, sampling_seed=0)


def _total(engine: Engine, counter: str) -> int:
    return sum(node[counter] for node in engine.nodes())


def _joined(result: Result, pieces: Iterable[Result]) -> Result:
    return functools.reduce(join, pieces, result)


def _has_replaced(node: dict[str, Any], victim: dict[str, Any]) -> bool:
    is_new = (node["host"], node["pid"]) != (victim["host"], victim["pid"])
    return node["name"] == victim["name"] and node["state"] == "serving" and is_new
