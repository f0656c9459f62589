"""A tied model from a gated repository on the Hub, from its launch through updates and restarts."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
import ray
from safetensors.torch import save_file

import pdray
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD
from tests.engines import Checkpoint, assert_sound, fresh_prompt, in_background, launch, params, wait_until
from tests.fake_hub import MODEL, FakeHub
from tests.faults import inside, wait_for_successor
from tests.http import get, post
from tests.models import save_random_model
from tests.serving import PDRAY
from tests.trained_tokenizers import save_tokenizer
from tests.trainer import Trainer, ok, refused

TOKEN = f"hf_{uuid.uuid4().hex}"
TEMPLATE = """{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
DIFFERS = f"'{LM_HEAD}' differs from '{EMBEDDING}'"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folders = [
        save_random_model(tmp_path_factory.mktemp("tied"), seed=seed, tie_word_embeddings=True) for seed in (0, 1)
    ]
    return [Checkpoint(save_tokenizer(folder, "sentencepiece", chat_template=TEMPLATE)) for folder in folders]


@pytest.fixture(scope="module")
def cache(shared_ray, tied, tmp_path_factory):
    """Ray starts first, so its workers learn of this Hub only from the launcher."""
    folder = tmp_path_factory.mktemp("cache")
    with FakeHub() as hub, pytest.MonkeyPatch.context() as patch:
        hub.token = TOKEN
        hub.stand_in(patch, folder, TOKEN)
        hub.push(tied[0].folder, "stable"), hub.push(tied[1].folder)
        yield folder


@pytest.fixture(scope="module")
def engine(cache):
    with launch(MODEL, revision="stable", context_length=128, weight_version=np.int64(7), prefill=0, port=0) as engine:
        yield engine


def restart(engine):
    (node,) = engine.nodes()
    os.kill(node["pid"], signal.SIGKILL)
    return node


def assert_token_is_kept(engine):
    logs = Path(inside(engine, "controller", lambda _: ray._private.worker._global_node.get_logs_dir_path()))
    texts = [path.read_text(errors="replace") for path in logs.rglob("*") if path.is_file()]
    assert any("HF_ENDPOINT" in text for text in texts)
    texts += [str(engine.status()), *(get(engine, path).text for path in ("/server_info", "/model_info", "/metrics"))]
    assert not any(TOKEN in text for text in texts)


def test_a_host_without_the_weights_downloads_the_launchers_commit_with_its_token(engine, cache, tied):
    (weights,) = cache.glob("*/snapshots/*/model.safetensors")
    weights.resolve().unlink(), weights.unlink()
    node = restart(engine)
    wait_for_successor(engine, node["name"], node["pid"])
    assert_sound(engine, tied[0])
    assert_token_is_kept(engine)


def test_status_and_results_have_the_launchs_version_type_and_pool(engine):
    status, (result,) = engine.status(), engine.generate([5], params(1))
    assert (status["weight_version"], status["dtype"], status["kv_tokens"]) == ("7", "float32", 128 * 256)
    assert result.weight_version == "7"


def test_context_length_holds_everywhere(engine):
    assert get(engine, "/v1/models").json()["data"][0]["max_model_len"] == 128
    assert get(engine, "/server_info").json()["max_total_num_tokens"] == 128 * 256
    (result,) = engine.generate(fresh_prompt(120), params(100))
    assert (len(result.token_ids), result.finish_reason.type) == (8, "length")
    with pytest.raises(pdray.InvalidRequestError, match="the model takes 128"):
        engine.generate(fresh_prompt(128))


def test_chat_and_its_text_give_one_prompt_on_every_route(engine):
    messages, text = (
        [{"role": "developer", "content": "say"}, {"role": "assistant", "content": "no"}],
        "<s>system: say</s>assistant: no",
    )
    tokens = post(engine, "/tokenize", prompt=text).json()["tokens"]
    assert tokens.count(1) == 1
    asks = {"max_tokens": 1, "return_token_ids": True}
    for continued in {"continue_final_message": True}, {"chat_template_kwargs": {"continue_final_message": True}}:
        assert post(engine, "/tokenize", messages=messages, **continued).json()["tokens"] == tokens
        reply = post(engine, "/v1/chat/completions", messages=messages, **asks, **continued)
        assert reply.json()["prompt_token_ids"] == tokens
    assert post(engine, "/v1/completions", prompt=text, **asks).json()["choices"][0]["prompt_token_ids"] == tokens
    reply = post(engine, "/generate", text=text, sampling_params={"max_new_tokens": 1})
    assert reply.json()["meta_info"]["prompt_tokens"] == len(tokens)


@pytest.mark.long
def test_launch_checkpoint_that_was_saved_over_never_serves(cache, tied, tmp_path):
    with launch(shutil.copytree(tied[0].folder, tmp_path / "model"), prefill=0) as engine:
        shutil.copy(tied[1].folder / "model.safetensors", tmp_path / "model")
        restart(engine)
        wait_until(lambda: any("it was saved over" in problem for problem in engine.status()["problems"]))
        assert not engine.status()["healthy"]
        engine.update_weights(tied[1].tensors(), "resumed")
        assert_sound(engine, tied[1])


@pytest.mark.long
def test_saving_over_a_file_during_updates_kills_no_node_and_splits_none(shared_ray, tied, tmp_path):
    target, rng, finished = tmp_path / "model.safetensors", random.Random(0), threading.Event()

    def keep_saving():
        while not finished.wait(rng.uniform(0, 0.06)):
            source = rng.choice(tied).folder / target.name
            os.replace(shutil.copy(source, rng.choice([target, tmp_path / "next"])), target)

    with launch(tied[0]) as engine:
        pids, wholes, outcomes = [node["pid"] for node in engine.nodes()], set(), []
        for checkpoint in tied:
            engine.update_weights_from_disk(checkpoint.folder)
            wholes |= set(engine.weights_checksums().values())
        saving = in_background(keep_saving)
        try:
            for version in map(str, range(100)):
                with contextlib.suppress(pdray.WeightUpdateError):
                    engine.update_weights_from_disk(tmp_path, version)
                outcomes.append(engine.weight_version == version)
                (checksum,) = set(engine.weights_checksums().values())
                assert checksum in wholes
        finally:
            finished.set()
        saving.result()
        assert set(outcomes) == {True, False}
        assert [node["pid"] for node in engine.nodes()] == pids


@pytest.mark.long
def test_a_detached_launch_has_the_commands_hub_settings(cache, tied, tmp_path):
    name, address = uuid.uuid4().hex, ray.get_runtime_context().gcs_address
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HF_HOME": str(tmp_path)}
    del environment["HF_HUB_CACHE"]
    options = ["--detach", "--address", address, "--name", name, "--prefill", "0", "--port", "0", "--dtype", "float32"]
    subprocess.run([*PDRAY, "serve", MODEL, *options], env=environment, check=True)
    try:
        assert list(tmp_path.glob("hub/*/snapshots/*/model.safetensors"))
        with pdray.connect(name) as engine:
            assert_sound(engine, tied[1])
            assert_token_is_kept(engine)
    finally:
        subprocess.run([*PDRAY, "stop", "--name", name, "--address", address], env=environment, check=True)


def test_a_head_must_equal_the_embedding_from_any_source_and_in_any_order(engine, tied, tmp_path):
    old, new = (checkpoint.tensors() for checkpoint in tied)
    equal, other = {LM_HEAD: new[EMBEDDING].double()}, {LM_HEAD: old[EMBEDDING]}
    save_file(new | other, tmp_path / "model.safetensors")
    with pytest.raises(pdray.WeightUpdateError, match=DIFFERS):
        engine.update_weights_from_disk(tmp_path)
    for buckets in [other | new], [new, other], [other, new]:
        for bucket in buckets:
            engine.stage_weights(bucket)
        with pytest.raises(pdray.WeightUpdateError, match=DIFFERS):
            engine.commit_weights()
    assert_sound(engine, tied[0])
    engine.update_weights(equal | new)
    with pytest.raises(pdray.WeightUpdateError, match=DIFFERS):
        engine.update_weights(other | {"model.norm.weight": new["model.norm.weight"]}, partial=True)
    assert_sound(engine, tied[1])


def test_a_broadcast_head_is_checked_whether_it_leads_or_trails_its_round(engine, tied):
    trainer, (old, new) = Trainer(engine), (list(checkpoint.tensors().items()) for checkpoint in tied)
    old_head, new_head = ([(LM_HEAD, dict(items)[EMBEDDING])] for items in (old, new))
    for bucket in old, old_head, new_head, new, old_head, old:
        ok(trainer.send(bucket))
    assert_sound(engine, tied[0])

    ok(trainer.send(old_head))
    assert DIFFERS in refused(trainer.send(new))
    post(engine, "/continue_generation")
    assert_sound(engine, tied[0])

    ok(trainer.send(new))
    assert f"have been committed, but {DIFFERS}" in refused(trainer.send(old_head))
