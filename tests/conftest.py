import pytest
import torch

from pdray.runtime.ray_cluster import ray_cluster
from tests import programs
from tests.engines import SMOL, Checkpoint, assert_sound, launch, seed_prompts, wait_until
from tests.models import save_random_model


def pytest_configure():
    programs.put_on_path()
    torch.set_num_threads(1)  # the oracle shares its cores with the nodes


def pytest_runtest_setup(item):
    seed_prompts(item.nodeid)  # so that a test has the same prompts alone as in the suite
    gpu = item.get_closest_marker("gpu")
    if gpu and not (torch.cuda.is_available() or gpu.kwargs.get("rehearsed")):
        pytest.skip("needs a GPU")
    for marker in item.iter_markers("programs"):
        programs.require(*marker.args)


@pytest.fixture(scope="session")
def shared_ray():
    """One private Ray for all the engines that tests launch in this process."""
    with ray_cluster(None):
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Three sets of weights for one small model."""
    return [Checkpoint(save_random_model(tmp_path_factory.mktemp("model"), seed=seed)) for seed in range(3)]


@pytest.fixture(scope="session")
def smol(shared_ray):
    """A real model with its tokenizer, behind HTTP."""
    with launch(SMOL, port=0, kv_tokens=4096) as engine:
        yield engine


@pytest.fixture(scope="module")
def cluster(request, shared_ray, checkpoints):
    """An engine with the module's `SETTINGS`, shared by its tests."""
    settings = request.module.SETTINGS | getattr(request, "param", {})
    with launch(checkpoints[0], **settings) as engine:
        yield engine


@pytest.fixture
def engine(cluster, checkpoints):
    """The module's engine, on the first checkpoint. Whatever the test does, it must leave it sound."""
    cluster.update_weights(checkpoints[0].tensors(), "start")
    yield cluster
    if (gate := cluster.status()["gate"]) != "open":
        cluster.continue_generation()  # or every later test would hang
        pytest.fail(f"the test left the gate at {gate}")
    wait_until(lambda: not cluster.status()["problems"])
    cluster.update_weights(checkpoints[0].tensors(), "end")
    assert_sound(cluster, checkpoints[0])
