"""Puts the check's lines in their order."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import ray
import torch
from msgspec.structs import replace
from safetensors import SafetensorError

from pdray.check.files import copied_to
from pdray.check.findings import Finding, Findings, describe_error, failed, passed, skipped
from pdray.check.hosts import CheckedHost, HostChecks
from pdray.check.memory import check_pools, local_spec
from pdray.check.random_model import RandomModel, config_for
from pdray.check.serving import ServingChecks
from pdray.launcher.starting import device_for
from pdray.model.description import read_spec
from pdray.policies.resources import default_dtype
from pdray.protocol.errors import LaunchError
from pdray.protocol.geometry import Device
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.settings import Settings
from pdray.runtime.environment import is_one_host
from pdray.runtime.ray_cluster import ray_cluster

_RAY_ADVICE = "do as the message says; for a cluster, check --address, and that `ray status` works from here"
_FILES_ADVICE = "install pdray on every host, and set TMPDIR here to a path that each of them can write"


def run_check(findings: Findings, settings: Settings) -> list[CheckedHost]:
    """The model of `settings` may be empty."""
    torch.set_num_threads(1)  # the oracle shares its cores with the nodes
    spec = _read_model(findings, settings) if settings.model else None
    if spec and spec.quantization:  # so that the random model is served as the user's would be
        settings = replace(settings, quantization="fp8")
    with contextlib.ExitStack() as stack:
        try:
            loopback = stack.enter_context(ray_cluster(settings.address)) or is_one_host()
        except (LaunchError, OSError) as error:
            findings.add("Ray", failed(describe_error(error), _RAY_ADVICE))
            findings.add("everything else", skipped("it all runs on Ray"))
            return []
        nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
        device = device_for(settings)
        findings.add("Ray", _judge_cluster(nodes, device, settings))

        config, stored_as = config_for(settings, spec), spec.checkpoint_dtype if spec else "bfloat16"
        try:
            scratch = tempfile.TemporaryDirectory(prefix="pdray-check-", ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(scratch))
            models = [
                RandomModel(folder / str(seed), config, seed, stored_as, bool(settings.quantization))
                for seed in range(2)
            ]
        except (OSError, SafetensorError) as error:
            findings.add("random model", failed(describe_error(error), "set TMPDIR to a folder that has room"))
            findings.add("everything else", skipped("it all needs the random model"))
            return []
        own_spec = read_spec(models[0].folder, quantization=settings.quantization)
        lacking = stack.enter_context(copied_to(nodes, folder))
        why = "; ".join(f"it did not reach {host}: {error}" for host, error in lacking.items())
        findings.add("random model", failed(why, _FILES_ADVICE) if lacking else passed("every host has a copy"))

        hosts = HostChecks(findings, settings, device, folder, loopback=loopback)
        with hosts.probing([node for node in nodes if device == "cpu" or node["Resources"].get("GPU")]):
            hosts.check_hosts()
            hosts.check_links()
            surveys = [host.facts.survey for host in hosts.hosts if host.facts]
            dtype = default_dtype(device, stored_as, surveys) if settings.dtype == "auto" else settings.dtype
            hosts.check_kernels(spec or own_spec, models[0].folder, own_spec, dtype)

        gpus = [(host.id, gpu) for host in hosts.hosts for gpu in host.gpus]
        serving = stack.enter_context(contextlib.closing(ServingChecks(findings, settings, models, gpus)))
        if deployment := serving.launch():
            named = settings if spec else replace(settings, model="the random model")
            wanted = replace(deployment, settings=named, spec=spec or own_spec)
            findings.run("memory", lambda: check_pools(wanted), "use a smaller model, or more GPUs for each node")
        else:
            findings.add("memory", skipped("no engine could be launched, so no node's share is known"))
        serving.check_all()
    return hosts.hosts


def _read_model(findings: Findings, settings: Settings) -> ModelSpec | None:
    specs = []

    def read() -> Finding:
        if (spec := local_spec(settings)) is None:
            return skipped("it is neither a folder nor in this host's cache, and the check downloads nothing")
        specs.append(spec)
        return passed(f"{spec.architecture} is supported; its shapes are used for the kernels and for memory")

    findings.run("model", read, "change the model or the setting that the message names")
    return specs[0] if specs else None


def _judge_cluster(nodes: list[dict[str, Any]], device: Device, settings: Settings) -> Finding:
    gpus = sum(node["Resources"].get("GPU", 0) for node in nodes)
    why = f"{len(nodes)} host{'s' * (len(nodes) > 1)} with {gpus:g} GPU{'s' * (gpus != 1)}"
    advice = "see that `nvidia-smi` works, that CUDA_VISIBLE_DEVICES hides nothing, and that `ray start` was given them"
    if device == "cuda" and not gpus:
        return failed(f"{why}, but the device is cuda", advice)
    if settings.device == "auto" and not gpus and Path("/dev/nvidiactl").exists():
        return Finding("passed", f"{why}, though this host has NVIDIA's driver", advice)
    return passed(why)
