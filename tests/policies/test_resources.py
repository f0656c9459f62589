"""How nodes divide their hardware."""

import pytest

from pdray.policies.resources import default_dtype, divide, redivide_cores, useful_threads
from pdray.protocol.deployment import Survey


def survey(host="a", gpu=None, memory=1000, native_bfloat16=False, followers=()):
    return Survey(host, gpu, 8, memory, host_memory_bytes=3000, native_bfloat16=native_bfloat16, followers=followers)


@pytest.mark.parametrize(
    ("surveys", "threads_and_memory"),
    [
        ([survey()], [(8, 900)]),
        ([survey(), survey(memory=800)], [(4, 360)] * 2),
        ([survey(), survey(host="b")], [(8, 900)] * 2),
        ([survey(gpu="0"), survey(gpu="0"), survey(gpu="1")], [(1, 450), (1, 450), (1, 900)]),
        ([survey(followers=(survey(),) * 2), survey()], [(2, 225)] * 2),
        ([survey(gpu="0", followers=(survey(gpu="1", memory=500),)), survey(gpu="2")], [(1, 450), (1, 900)]),
        ([survey()] * 9, [(1, 100)] * 9),
    ],
)
def test_nodes_divide_only_what_they_share(surveys, threads_and_memory):
    named = {str(index): survey for index, survey in enumerate(surveys)}
    node_resources = divide(dict.fromkeys(named, "decode"), named)
    assert [(resources.threads, resources.memory_bytes) for resources in node_resources.values()] == threads_and_memory


def test_ranks_on_different_gpus_divide_their_hosts_memory():
    surveys = {"wide": survey(gpu="0", followers=(survey(gpu="1"),)), "beside": survey(gpu="2"), "far": survey("b")}
    node_resources = divide(dict.fromkeys(surveys, "decode"), surveys)
    assert [resources.host_memory_bytes for resources in node_resources.values()] == [900, 900, 2700]


def test_node_that_leaves_gives_back_its_cores_but_not_its_memory():
    surveys = {"stays": survey(), "leaves": survey()}
    node_resources = divide(dict.fromkeys(surveys, "decode"), surveys)
    resources = redivide_cores({"stays": node_resources["stays"]}, surveys)["stays"]
    assert (resources.threads, resources.memory_bytes) == (8, 450)


@pytest.mark.parametrize(
    ("device", "checkpoint", "native", "dtype"),
    [
        ("cuda", "float32", [False], "bfloat16"),
        ("cuda", "float16", [False], "float16"),
        ("cpu", "bfloat16", [True, True], "bfloat16"),
        ("cpu", "bfloat16", [True, False], "float32"),
        ("cpu", "float16", [True], "float32"),
    ],
)
def test_default_dtype_is_one_that_every_node_runs_fast(device, checkpoint, native, dtype):
    assert default_dtype(device, checkpoint, [survey(native_bfloat16=flag) for flag in native]) == dtype


def test_only_a_tiny_model_is_held_to_fewer_threads_than_a_host_has():
    assert [useful_threads(weights) for weights in (6_000, 5_000_000, 135_000_000)] == [1, 4, 128]
