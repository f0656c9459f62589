"""Building the C++ kernels, and doing without them."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from pdray.model.backend import backend_for, native_kernels, torch_kernels
from pdray.model.kernels import native_library
from tests.model.driver import assert_matches_transformers, generate, load_runner, random_prompts
from tests.models import save_random_model


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    native_library.tables.cache_clear()
    yield
    native_library.tables.cache_clear()


def test_a_cpu_runs_the_compiled_kernels():
    assert backend_for("cpu").kernels == native_kernels()


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("CXX", "no-such-compiler", "no-such-compiler"),
        ("CXX", "c++ -nostdinc++", "cstdint"),
        ("XDG_CACHE_HOME", "/dev/null", "Not a directory"),
    ],
)
def test_the_twins_serve_when_the_build_fails(unbuilt, tmp_path, monkeypatch, caplog, variable, value, cause):
    monkeypatch.setenv(variable, value)
    folder = save_random_model(tmp_path / "model", "qwen3")
    for dtype, tolerance in ("float32", 2e-3), ("bfloat16", 0.25):
        outputs = generate(load_runner(folder, dtype=dtype), random_prompts(1, 17, 70), chunk=32)
        assert_matches_transformers(outputs, folder, tolerance)
    assert backend_for("cpu").kernels == torch_kernels()
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("pdray")]
    assert cause in line and "\n" not in line


def test_nodes_that_start_together_build_once_for_each_source_and_cpu(unbuilt, tmp_path, monkeypatch):
    sources, log = tmp_path / "sources", tmp_path / "log"
    sources.mkdir()
    (sources / "library.cpp").write_text("int answer = 1;")
    monkeypatch.setattr(native_library, "_SOURCES", sources)
    logged = ["sh", "-c", 'echo "$@" >> "$0"; exec c++ $CPU "$@"', str(log)]

    with ThreadPoolExecutor(4) as nodes:
        (first,) = set(nodes.map(native_library.build, [logged] * 4))
    assert log.read_text().count("library.cpp") == 1

    monkeypatch.setenv("CPU", "-D__ANOTHER_FEATURE__")
    second = native_library.build(logged)
    (sources / "library.cpp").write_text("int answer = 2;")
    assert len({first, second, native_library.build(logged)}) == 3


def test_kernels_run_on_the_threads_of_torch_which_then_sleep():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    def cpu_seconds(ids):
        return sum(thread.user_time + thread.system_time for thread in psutil.Process().threads() if thread.id in ids)

    def node():
        torch.set_num_threads(2)
        others = thread_ids()
        gate_up = torch.ones(512, 4096)
        team = thread_ids() - others
        native_kernels().silu_mul(gate_up)
        assert team and thread_ids() - others == team
        before = cpu_seconds(team)
        time.sleep(0.5)
        assert cpu_seconds(team) - before < 0.05

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as loop:
            loop.submit(node).result()
    finally:
        torch.set_num_threads(threads)
