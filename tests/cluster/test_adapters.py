"""A real engine serves the policy of a PEFT model or of an adapter's folder."""

import os
import shutil
import signal
from unittest import mock

import pytest
import ray
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard

from pdray import WeightUpdateError
from tests.adapters import oracle_of, retrain, saved, watching_writes, with_adapter
from tests.engines import (
    TOLERANCE,
    Checkpoint,
    assert_matches,
    assert_sound,
    fresh_prompt,
    launch,
    node_named,
    params,
    wait_until,
)
from tests.http import get, post
from tests.models import HYBRID, Oracle, save_random_model
from tests.sharded_trainer import sharded_trainer

SETTINGS = {"prefill": 1, "decode_tp": 2, "kv_tokens": 2048, "port": 0, "enable_lora": True}


@pytest.fixture
def model(checkpoints):
    return with_adapter(checkpoints[0].folder)


def base_sent(engine, model):
    with watching_writes() as names:
        engine.update_weights(model)
    assert_serves(engine, model)
    return names


def assert_serves(engine, model):
    prompt = fresh_prompt(90)
    assert_matches(oracle_of(model), prompt, *engine.generate(prompt, params(4)))
    assert len(set(engine.weights_checksums().values())) == 1


def restart(engine, name):
    os.kill(pid := node_named(engine, name)["pid"], signal.SIGKILL)
    wait_until(lambda: (node := node_named(engine, name)) and node["pid"] != pid and not engine.status()["problems"])


def test_after_50_adapters_the_logprobs_are_those_of_the_last(engine, model):
    engine.update_weights(retrain(model, 50))
    expected = engine.weights_checksums()
    with watching_writes() as names:
        for seed in range(1, 51):
            engine.update_weights(retrain(model, seed), seed)
    assert not names
    assert_serves(engine, model)
    assert engine.weights_checksums() == expected


def test_a_folder_replaces_an_adapter_with_other_targets(engine, model, checkpoints, tmp_path):
    engine.update_weights(model)
    other = with_adapter(checkpoints[0].folder, 1, target_modules=["v_proj", "embed_tokens"], modules_to_save=["norm"])
    engine.stage_weights(saved(other, tmp_path / "adapter"))
    shutil.rmtree(tmp_path / "adapter")
    assert_serves(engine, model)
    engine.commit_weights()
    assert_serves(engine, other)
    assert base_sent(engine, model) == set()


def test_what_is_staged_is_the_adapter_as_it_was(engine, model, checkpoints):
    engine.stage_weights(retrain(model, 7))
    engine.stage_weights(retrain(model, 0))
    retrain(model, 1)
    assert_sound(engine, checkpoints[0])
    engine.commit_weights()
    assert_serves(engine, retrain(model, 0))


def test_a_base_that_differs_is_sent_once(engine, checkpoints):
    other = with_adapter(checkpoints[1].folder)
    assert base_sent(engine, other) == checkpoints[1].tensors().keys()
    assert base_sent(engine, retrain(other, 1)) == set()
    other.merge_adapter()
    assert all("proj.weight" in name for name in base_sent(engine, other))


def test_pissa_and_trained_biases_change_the_base(engine, checkpoints):
    model = with_adapter(checkpoints[0].folder, target_modules=["q_proj"], init_lora_weights="pissa", bias="lora_only")
    modules = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(2)]
    assert base_sent(engine, model) == {f"{each}.{kind}" for each in modules for kind in ("weight", "bias")}
    assert base_sent(engine, retrain(model, 1)) == {f"{each}.bias" for each in modules}


def test_only_a_full_update_follows_an_adapter_and_it_is_the_next_base(engine, model, checkpoints, tmp_path):
    engine.update_weights(model)
    with pytest.raises(WeightUpdateError, match="partial update cannot follow an adapter"):
        engine.update_weights({"model.norm.weight": torch.ones(64)}, partial=True)
    assert_serves(engine, model)
    engine.update_weights(checkpoints[1].tensors())
    assert_sound(engine, checkpoints[1])
    engine.update_weights_from_disk(saved(model, tmp_path))
    assert_serves(engine, with_adapter(checkpoints[1].folder))


def test_plain_weights_are_not_staged_after_an_adapter(engine, model, checkpoints, tmp_path):
    for adapter, weights in (model, checkpoints[1].tensors()), (saved(model, tmp_path), checkpoints[1].folder):
        engine.stage_weights(adapter)
        with pytest.raises(WeightUpdateError, match="staged after an adapter"):
            engine.stage_weights(weights)
        assert_sound(engine, checkpoints[0])


def test_a_refused_adapter_leaves_the_last_one_and_its_base(engine, model):
    engine.update_weights(model)
    model.base_model.model.model.layers[1].mlp.down_proj.lora_B.default.weight.data[0, 0] = torch.inf
    with pytest.raises(WeightUpdateError, match=r"down_proj.*not finite"):
        engine.update_weights(model)
    assert_serves(engine, retrain(model, 0))
    assert base_sent(engine, retrain(model, 1)) == set()


def test_level_1_keeps_the_base_and_level_2_drops_it(engine, model, checkpoints, tmp_path):
    engine.update_weights(model)
    engine.sleep(1)
    engine.update_weights_from_disk(saved(retrain(model, 1), tmp_path))
    engine.wake_up()
    assert_serves(engine, model)
    for tags in ["weights"], ["kv_cache"]:
        engine.sleep(2)
        engine.wake_up(tags)
        with pytest.raises(WeightUpdateError, match=r"needs its base.*level 2"):
            engine.update_weights_from_disk(tmp_path)
        with watching_writes() as names:
            engine.update_weights(retrain(model, 2))
        engine.wake_up()
        assert names == checkpoints[0].tensors().keys()
        assert_serves(engine, model)
        assert base_sent(engine, retrain(model, 3)) == set()


@pytest.mark.long
def test_an_adapter_whose_process_has_died_changes_nothing(engine, model, checkpoints):
    @ray.remote(num_cpus=0)
    class Owner:
        def put(self):
            return [ray.put(bytes(1 << 20))]

    engine.update_weights(model)
    owner = Owner.remote()
    (orphan,) = ray.get(owner.put.remote())
    with mock.patch("pdray.client.peft_update.ray", put=lambda _: orphan):
        engine.stage_weights(with_adapter(checkpoints[0].folder, 1))
    ray.kill(owner)
    wait_until(lambda: orphan.future().exception())
    with pytest.raises(WeightUpdateError, match="could not be fetched from its trainer"):
        engine.commit_weights()
    assert_serves(engine, model)


@pytest.mark.parametrize("root", ["/v1", pytest.param("", marks=pytest.mark.long)])
def test_the_routes_load_replace_and_unload_one_adapter(engine, model, checkpoints, tmp_path, root):
    def load(name, folder):
        return post(engine, f"{root}/load_lora_adapter", lora_name=name, lora_path=str(folder), load_inplace=True)

    def generate(name):
        sampling = {"max_new_tokens": 4, "ignore_eos": True}
        return post(
            engine, "/generate", input_ids=prompt, sampling_params=sampling, lora_path=name, return_logprob=True
        )

    prompt, untouched = fresh_prompt(40), engine.weights_checksums()
    assert "holds a whole model" in load("policy", checkpoints[1].folder).json()["message"]
    assert "lora_name is empty" in load("", tmp_path).json()["message"]
    for seed in 1, 2:  # from one path, whose earlier KV must not serve
        assert load("policy", saved(retrain(model, seed), tmp_path)).json()["success"]
        logprobs, token_ids, _ = zip(*generate("policy").json()["meta_info"]["output_token_logprobs"], strict=True)
        assert logprobs == pytest.approx(oracle_of(model).logprobs(prompt, token_ids), abs=TOLERANCE)
    assert "policy" in [each["id"] for each in get(engine, "/v1/models").json()["data"]]
    assert "while the adapter 'policy' is loaded" in generate(None).text
    base = str(checkpoints[0].folder)
    replies = [
        post(engine, "/v1/completions", model=name, prompt=prompt) for name in ("policy", f"{base}:policy", base, "x")
    ]
    assert [(each.status_code, each.json().get("model")) for each in replies] == [(200, "policy")] * 2 + [
        (400, None),
        (404, None),
    ]
    assert get(engine, "/health_generate").status_code == 200
    assert "name of the base" in load(base, tmp_path).json()["message"]
    assert "one at a time" in load("second", tmp_path).json()["message"]
    assert post(engine, f"{root}/unload_lora_adapter", lora_name="second").status_code == 400
    assert post(engine, f"{root}/unload_lora_adapter", lora_name="policy").json()["success"]
    assert (generate(None).status_code, generate("policy").is_client_error) == (200, True)
    assert engine.weights_checksums() == untouched
    engine.update_weights({"model.norm.weight": torch.ones(64)}, partial=True)


@pytest.mark.parametrize("name", ["prefill-0", pytest.param("decode-0", marks=pytest.mark.long)])
def test_a_restarted_node_has_the_base(engine, model, name):
    engine.update_weights(model)
    restart(engine, name)
    assert_serves(engine, model)
    assert base_sent(engine, retrain(model, 1)) == set()


@pytest.mark.long
def test_the_ranks_of_a_sharded_model_send_only_the_adapter(engine, checkpoints):
    def update(folder, seed):
        def on_rank(rank):
            rank.model = with_adapter(folder, seed, modules_to_save=["norm"])
            for module in (*rank.model.base_model.model.model.layers, rank.model):
                fully_shard(module, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (3,)))
            with torch.no_grad():
                rank.model(torch.tensor([[1, 2]]))
            return rank.watched_update()

        counts, collectives = zip(*trainer.run(on_rank), strict=True)
        assert collectives == ([], [], [])
        assert_serves(engine, with_adapter(folder, seed, modules_to_save=["norm"]))
        return sum(counts)

    def replicated(rank):
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(with_adapter(trained, 4)))
        if rank.number == 2:
            rank.call_in_its_own_way("update_weights", wrapped)

    trained = checkpoints[1].folder
    with sharded_trainer(engine, 3) as trainer:
        assert update(checkpoints[0].folder, 1) == 0
        assert update(checkpoints[1].folder, 2) == checkpoints[1].oracle.model.num_parameters()
        assert update(checkpoints[1].folder, 3) == 0
        trainer.run(replicated)
        assert_serves(engine, with_adapter(checkpoints[1].folder, 4))


@pytest.mark.long
def test_experts_a_recurrent_state_a_tied_head_and_relays(shared_ray, tmp_path):
    base = Checkpoint(save_random_model(tmp_path / "base", HYBRID, tie_word_embeddings=True))
    options = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "ensure_weight_tying": True}
    model = with_adapter(base.folder, target_modules=["q_proj", "in_proj_qkv", "embed_tokens"], **options)
    with launch(base, prefill=2, dp_attention=2, kv_tokens=2048, load_weights=False) as engine:
        assert base_sent(engine, model)
        assert base_sent(engine, retrain(model, 1)) == set()
        engine.update_weights_from_disk(saved(retrain(model, 2), tmp_path / "adapter"))
        assert_serves(engine, model)
        untied = Oracle(base.folder).model
        untied.lm_head.weight = torch.nn.Parameter(untied.lm_head.weight + 1)
        with pytest.raises(WeightUpdateError, match="ties them"):
            engine.update_weights(get_peft_model(untied, LoraConfig(target_modules=["q_proj"])))
