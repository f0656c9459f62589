"""verl's own entry point trains through the plug-in, which it finds by itself."""

import pytest

from tests.engines import launch
from tests.integrations.verl.training import HERE, ROLLOUT, train

pytestmark = [pytest.mark.clients, pytest.mark.timeout(900)]

STEPS = ["0", "1", "2", "3"]


def trainers_checksums(model, folder):
    """By step, from the checkpoints that verl saved."""
    saved = [model, *(folder / f"checkpoints/global_step_{step}/actor/huggingface" for step in STEPS[1:])]
    checksums = {}
    with launch(model, prefill=0, kv_tokens=256) as engine:
        for step, checkpoint in zip(STEPS, saved, strict=True):
            engine.update_weights_from_disk(checkpoint)
            (checksums[step],) = engine.weights_checksums().values()
    assert len(set(checksums.values())) == len(STEPS)
    return checksums


def calls(seen, call, replica):
    return [each for each in seen if (each["call"], each["replica"]) == (call, replica)]


def assert_followed(updates, checksums, steps=STEPS):
    assert [each["weight_version"] for each in updates] == steps
    for each in updates:
        assert set(each["checksums"]) == {checksums[each["weight_version"]]}
        assert not each["asleep"]


def test_two_ranks_share_their_gpus_with_a_tensor_parallel_engine(shared_ray, dense, tmp_path):
    metrics, seen = train(tmp_path, dense, "trainer.n_gpus_per_node=2", f"{ROLLOUT}.temperature=0.8")

    assert len(metrics) == 3
    assert max(step["training/rollout_probs_diff_max"] for step in metrics) < 1e-4
    assert_followed(calls(seen, "update_weights", 0), trainers_checksums(dense, tmp_path))
    sleeps = calls(seen, "sleep_replicas", 0)
    assert [(each["asleep"], each["weights_dropped"]) for each in sleeps] == [(["kv_cache", "weights"], True)] * 4


def test_an_moe_model_trains_asynchronously_with_an_engine_on_separate_gpus(shared_ray, moe, tmp_path):
    metrics, seen = train(
        tmp_path,
        moe,
        "trainer.n_gpus_per_node=1",
        "trainer.v1.trainer_mode=separate_async",
        "trainer.v1.separate_async.parameter_sync_step=1",
        f"{ROLLOUT}.nnodes=1",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.checkpoint_engine.backend=queue",
        f"{ROLLOUT}.checkpoint_engine.custom_backend_module={HERE}.queue_transfer",
        f"{ROLLOUT}.enable_rollout_routing_replay=True",
        f"{ROLLOUT}.moe_load_balance_metrics_interval=1",
    )

    assert len(metrics) == 3
    assert all(step["rollout/moe/routed_experts_found"] for step in metrics)
    checksums = trainers_checksums(moe, tmp_path)
    assert_followed(calls(seen, "update_weights", 1), checksums)
    assert_followed(calls(seen, "update_weights", 0), checksums, ["0"])  # the trainer's GPU is lent only at the start
    assert calls(seen, "sleep_replicas", 0)[-1]["weights_dropped"]
