"""Both trainers in two processes, which launch one engine of two ranks on a Ray of its own."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest

from tests.integrations.trl.processes import CONTEXT
from tests.integrations.trl.training import TOLERANCE
from tests.pages import ROOT

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def seen(model, tmp_path_factory):
    """What each process saw. `--multi_gpu` only chooses torchrun over MPI: the trainers ask for the CPU."""
    folder = tmp_path_factory.mktemp("processes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    command += ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    command += ["-m", "tests.integrations.trl.processes", model, folder]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) as run:
        try:
            assert run.wait(280) == 0
        finally:
            run.terminate()  # which torchrun passes on, as it cannot a kill
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_each_process_trains_on_its_own_samples_from_the_latest_weights(seen):
    for each in seen:
        assert len(each["sleep"]["gaps"]) == 3
        assert max(each["sleep"]["gaps"]) < TOLERANCE
        assert min(each["sleep"]["grad_norms"]) > 0
    assert [each["sleep"]["asleep"] for each in seen] == [True, None]


def test_each_process_sends_its_shards_of_the_model_or_the_adapter(seen):
    assert [(run["gap"] < TOLERANCE, run["gathers"]) for each in seen for run in each["shards"]] == [(True, 0)] * 4


def test_they_are_gathered_for_an_engine_that_cannot_take_them(seen):
    assert all(run["gap"] < TOLERANCE and run["gathers"] for each in seen for run in each["gathered"])


def test_a_refused_update_raises_in_every_process(seen):
    for kind, prefix in ("shards", ""), ("gathered", "PdrayError: the main process failed with "):
        for main, other in zip(*(each[kind] for each in seen), strict=True):
            assert re.match(r"WeightUpdateError: .*'model.layers.0.stray'", main["refusal"])
            assert other["refusal"] == prefix + main["refusal"]


def test_tool_loops_of_unequal_lengths_end_within_the_engines_context(seen):
    main, other = (each["tools"]["lengths"] for each in seen)
    assert sorted(main) != sorted(other)
    assert CONTEXT / 4 < max(main + other) < CONTEXT
    assert seen[0]["tools"]["calls"][0] > 1


def test_the_async_trainer_updates_the_engine_after_each_step(seen):
    assert seen[0]["async"]["version"] == "4"
    for each in seen:
        assert len(each["async"]["gaps"]) == 3
        assert each["async"]["gaps"][0] < TOLERANCE
