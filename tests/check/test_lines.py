"""Each kind of line, with the fault that it is there to find."""

import dataclasses
import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from pdray.check.findings import Findings, passed
from pdray.check.graphs import compare_graphs
from pdray.check.hosts import CheckedHost, HostChecks
from pdray.check.kernels import COMPARISONS, compare_kernel
from pdray.check.links import LinkSpeed, chosen_transport, judge_link
from pdray.check.memory import check_pools, local_spec
from pdray.check.probe import ProbeActor, small_runner_config
from pdray.check.random_model import RandomModel, config_for
from pdray.model.backend import Backend, backend_for, torch_kernels, triton_kernels
from pdray.model.description import read_spec
from pdray.protocol.cluster import NodeResources
from pdray.protocol.deployment import Deployment
from pdray.protocol.errors import LaunchError
from pdray.protocol.parallelism import require_fit
from pdray.protocol.settings import Settings
from tests.fp8 import dequantized, in_fp8
from tests.model.replay import replaying_backend
from tests.programs import interpreter_environment

NO_MODEL = Settings(model="")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return RandomModel(tmp_path_factory.mktemp("model"), config_for(NO_MODEL, None), 0, "bfloat16").folder


def kernel_findings(folder, dtype, **planted):
    """The lines as `pdray check` makes them, with the probe in this process."""
    kernels = dataclasses.replace(backend_for("cpu").kernels, **planted)
    findings, spec, actor = Findings(), read_spec(folder), ProbeActor("cpu", folder, True)
    host = CheckedHost({"NodeID": ""}, "here", [mock.Mock(ask=lambda method, *arguments: method(actor, *arguments))])
    checks = HostChecks(findings, NO_MODEL, "cpu", folder, loopback=True)
    host.facts, checks.hosts = True, [host]
    with mock.patch("pdray.check.probe.backend_for", return_value=Backend(kernels, None)):
        checks.check_kernels(spec, folder, spec, dtype)
    return findings


def a_fifth_too_large(gate_up):
    return torch_kernels().silu_mul(gate_up) * 1.2


def blind_to_one_page(batch, cache):
    attend = torch_kernels().plan_attention(batch, cache)

    def attention(queries, layer):
        kept = cache.pool.clone()
        cache.pool[cache.page_table[:, 0]] = 0
        outputs = attend(queries, layer)
        cache.pool.copy_(kept)
        return outputs

    return attention


def forgetful(batch, spec, pool):
    """It reads the states, but leaves them as they were."""
    return torch_kernels().plan_delta_rule(batch, spec, pool.clone())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ({}, []),
        ({"silu_mul": a_fifth_too_large}, ["silu_mul"]),
        ({"add_rms_norm": lambda update, *_: (update * torch.nan, update)}, ["add_rms_norm"]),
        ({"rotate_and_store": mock.Mock(side_effect=RuntimeError("illegal access"))}, ["rotate_and_store"]),
        ({"plan_attention": blind_to_one_page}, ["prefill attention", "decode attention", "shared-prefix attention"]),
        ({"plan_delta_rule": forgetful}, ["chunked delta rule", "recurrent delta rule"]),
    ],
    ids=["none", "scaled", "nan", "raises", "blind", "forgetful"],
)
def test_a_wrong_kernel_fails_its_own_line_and_no_other(folder, dtype, planted, expected):
    findings = kernel_findings(folder, dtype, **planted)
    failures = [finding for finding in findings.all if finding.outcome == "failed"]
    assert [finding.name for finding in failures] == [f"kernel {name}" for name in expected]
    assert all("set CXX to another compiler" in finding.advice for finding in failures)
    assert sum(finding.outcome == "passed" for finding in findings.all) == 11 - len(expected)
    assert findings.passed == (not expected)


def test_the_random_model_for_fp8_loses_nothing_by_being_quantised(tmp_path):
    RandomModel(tmp_path, config_for(Settings(model="", dp_attention=2), None), 0, "float16", for_fp8=True)
    tensors = load_file(tmp_path / "model.safetensors")
    restored = dequantized(quantized := in_fp8(tensors))
    assert len(quantized) == len(tensors) + 2 * (4 + 4 * 3)
    assert all(torch.equal(restored[name].float(), tensor.float()) for name, tensor in tensors.items())


def compare_triton_kernels(folder):
    config = small_runner_config(read_spec(Path(folder)), "cpu", "float16")
    for name, comparison in COMPARISONS["cuda"].items():
        finding = compare_kernel(comparison, config, triton_kernels())
        assert finding.outcome == "passed", (name, finding)


@pytest.mark.long
def test_the_lines_for_a_gpus_kernels_pass_in_tritons_interpreter(folder):
    call = f"from tests.check.test_lines import compare_triton_kernels as compare; compare({str(folder)!r})"
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", call], cwd=root, env=os.environ | interpreter_environment(), check=True)


def test_a_graph_that_replays_stale_work_is_found(folder, monkeypatch):
    compare = partial(compare_graphs, folder, small_runner_config(read_spec(folder), "cpu", "float32"))
    backend = replaying_backend(monkeypatch, replayed := [])
    assert compare(backend).outcome == "passed" and replayed
    assert compare(Backend(backend.kernels, lambda run: run() or (lambda: None))).outcome == "failed"


@pytest.mark.parametrize(
    ("device", "same_host", "transport", "rate", "outcome", "advice"),
    [
        ("cuda", True, "cuda_ipc/cuda", 150e9, "passed", None),
        ("cuda", False, "50% on rc_mlx5/mlx5_0:1 and 50% on rc_mlx5/mlx5_1:1", 40e9, "passed", None),
        ("cuda", True, "tcp/lo", 0.43e9, "failed", "UCX should take cuda_ipc here"),
        ("cuda", False, "tcp/eth0", 0.43e9, "failed", "give the hosts RDMA"),
        ("cuda", False, "tcp/eth0", 2e9, "passed", "give the hosts RDMA"),
        ("cpu", True, "tcp/lo", 2e9, "passed", "UCX should take cma here"),
        ("cpu", False, "tcp/eth0", 1e9, "passed", None),
        ("cpu", False, "tcp/eth0", 0.01e9, "failed", "the hosts' fastest interface"),
    ],
)
def test_a_link_is_judged_by_its_speed_and_its_transport(device, same_host, transport, rate, outcome, advice):
    finding = judge_link(LinkSpeed(transport, rate), device, same_host=same_host)
    assert finding.outcome == outcome and transport in finding.why
    assert advice in finding.advice if advice else not finding.advice


def test_the_transport_is_that_of_the_largest_writes():
    log = """
        | remote memory write by ucp_put* from host memory to host |
        | 0..inf | zero-copy   | cma/memory |
        | remote memory write by ucp_put*(multi) from cuda/GPU0 to cuda |
        |      0..64 | short     | tcp/lo        |
        |    65..inf | zero-copy | cuda_ipc/cuda |
        | active message by ucp_am_send* from host memory |
        | 0..inf | copy-in   | tcp/lo |
    """
    assert chosen_transport(log) == "cuda_ipc/cuda"


@pytest.mark.parametrize(
    ("settings", "gibibytes", "advice"),
    [({}, 4, None), ({"kv_tokens": 1 << 30}, 4, "lower kv_tokens"), ({}, 0.1, "use a smaller model")],
)
def test_a_pool_that_does_not_fit_names_the_setting_to_lower(folder, settings, gibibytes, advice):
    memory = {"memory_bytes": int(gibibytes * (1 << 30)), "host_memory_bytes": 8 << 30}
    deployment = Deployment(
        name="engine",
        settings=Settings(model=str(folder), **settings),
        spec=read_spec(folder),
        checkpoint=str(folder),
        device="cpu",
        dtype="float32",
        loopback=True,
        node_resources={"decode-0": NodeResources("decode", **memory)},
        url=None,
    )
    finding = check_pools(deployment)
    assert finding.outcome == ("failed" if advice else "passed")
    assert advice in finding.advice and "decode-0" in finding.why if advice else not finding.advice


def test_a_model_is_read_from_its_config_alone_and_never_downloaded(folder, tmp_path):
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    assert local_spec(Settings(model=str(tmp_path), context_length=100)).context_length == 100
    assert local_spec(Settings(model="nobody/has-this-cached")) is None
    with pytest.raises(LaunchError, match="tp cannot be 3"):
        local_spec(Settings(model=str(tmp_path), tp=3))
    with pytest.raises(LaunchError, match="is not a folder"):
        local_spec(Settings(model="/no/such/folder"))


@pytest.mark.parametrize("layout", [{"tp": 8}, {"prefill_tp": 3, "decode_tp": 4}, {"dp_attention": 6}])
def test_the_random_model_suits_any_layout(layout, tmp_path):
    settings = Settings(model="", **layout)
    config_for(settings, None).save_pretrained(tmp_path)
    spec = read_spec(tmp_path)
    require_fit(spec, settings)
    assert bool(spec.num_experts) == ("dp_attention" in layout)


def test_a_line_that_hangs_or_raises_hides_no_other():
    findings, released = Findings(), threading.Event()
    findings.run("hangs", released.wait, "restart it", patience=0.05)
    findings.run("raises", lambda: {}["key"], "report it")
    findings.run("works", lambda: passed("it does"), "unused")
    released.set()
    assert [(finding.outcome, finding.why, finding.advice) for finding in findings.all] == [
        ("failed", "it did not end within 0.05 s", "restart it"),
        ("failed", "KeyError: 'key'", "report it"),
        ("passed", "it does", ""),
    ]
