"""Sleep really gives memory back, and leaks nothing however often it comes."""

import psutil
import pytest

from tests.engines import Checkpoint, assert_matches, assert_sound, fresh_prompt, launch, params
from tests.faults import inside, rank_pids
from tests.models import save_random_model

pytestmark = pytest.mark.long

MIB = 1 << 20
_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}


def test_level_2_gives_back_the_weights_and_the_pool(shared_ray, tmp_path):
    checkpoint = Checkpoint(save_random_model(tmp_path, num_key_value_heads=8, **_LARGE))
    weight_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors().values())
    assert weight_bytes > 500e6
    with launch(checkpoint, kv_tokens=2048) as engine:
        engine.generate([fresh_prompt(250) for _ in range(10)], params(2))  # more than a pool holds
        nodes = {node["name"]: psutil.Process(node["pid"]) for node in engine.nodes()}
        for _ in range(2):  # as launched, and as woken
            pool_bytes = inside(engine, "decode-0", lambda actor: actor._driver.ranks.leader.runner.kv.fill_(0).nbytes)
            inside(engine, "prefill-0", lambda actor: actor._driver.ranks.leader.runner.kv.fill_(0).nbytes)
            before = {name: node.memory_info().rss for name, node in nodes.items()}
            engine.sleep(2)
            freed = {name: before[name] - node.memory_info().rss for name, node in nodes.items()}
            print(
                f"weights {weight_bytes // MIB} MiB, pool {pool_bytes // MIB}; freed",
                [n // MIB for n in freed.values()],
            )
            assert min(freed.values()) >= 0.9 * (weight_bytes + pool_bytes)
            engine.wake_up()
            engine.update_weights_from_disk(checkpoint.folder)
            assert_sound(engine, checkpoint)


def test_memory_and_descriptors_are_flat_over_200_cycles(shared_ray, checkpoints):
    with launch(checkpoints[0], kv_tokens=1 << 14) as engine:
        pids = [pid for node in engine.nodes() for pid in rank_pids(engine, node["name"])]
        controller = inside(engine, "controller", lambda actor: psutil.Process().pid)
        processes, readings = [psutil.Process(pid) for pid in (*pids, controller, None)], {}
        for cycle in range(1, 201):
            checkpoint, prompt = checkpoints[cycle % 3], fresh_prompt(100)
            engine.sleep(1 + cycle % 2)
            engine.wake_up(["weights"])
            engine.update_weights(checkpoint.tensors())
            engine.wake_up(["kv_cache"])
            assert_matches(checkpoint.oracle, prompt, *engine.generate(prompt, params(4)))
            if cycle in (40, 200):
                readings[cycle] = [(p.memory_info().rss // MIB, p.num_fds(), p.num_threads()) for p in processes]
        print("MiB, descriptors and threads:", readings)
        for (memory, *counts), (later_memory, *later_counts) in zip(readings[40], readings[200], strict=True):
            assert later_memory < memory + 16
            assert all(later <= count + 4 for count, later in zip(counts, later_counts, strict=True))
        assert [node["pid"] for node in engine.nodes()] == pids
