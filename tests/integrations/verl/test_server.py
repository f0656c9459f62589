"""The server and the adapter on a real engine, with verl's own client."""

import asyncio
import os
from unittest import mock

import numpy as np
import pytest
import ray
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient
from verl.workers.rollout.router import get_router_handle

import pdray
from pdray.integrations.verl.launching import launch_settings
from pdray.integrations.verl.server import PdrayServer, server_name
from tests.engines import TOLERANCE, Checkpoint, fresh_prompt, queued, wait_until
from tests.integrations.verl.training import ROLLOUT, configured
from tests.models import save_random_model

pytestmark = pytest.mark.clients

LENGTH = 1500


@pytest.fixture(scope="module")
def config(moe):
    return configured(
        moe,
        f"data.max_response_length={LENGTH}",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.enable_rollout_routing_replay=True",
        f"{ROLLOUT}.enable_prefix_caching=False",
        f"{ROLLOUT}.ignore_eos=True",
        f"{ROLLOUT}.load_format=safetensors",
        f"{ROLLOUT}.disable_log_stats=False",
        f"+{ROLLOUT}.engine_kwargs.pdray.port=0",
    )


@pytest.fixture(scope="module")
def versions(moe, tmp_path_factory):
    return [Checkpoint(moe), Checkpoint(save_random_model(tmp_path_factory.mktemp("later"), "qwen3_moe", seed=1))]


@pytest.fixture(scope="module")
def launched(shared_ray, config):
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    server = ray.remote(PdrayServer).options(name=server_name(0), num_cpus=0).remote(rollout, 0, is_shared=True)
    settings = launch_settings(rollout, "cpu", [], is_shared=True)
    address = ray.get(server.launch.remote(config.actor_rollout_ref.model, settings))
    with ray.get(server.engine.remote()) as engine:
        assert engine.url == f"http://{address}"
        assert engine.is_sleeping and not engine.status()["weights_dropped"]  # it has read the checkpoint
        yield server, engine
    ray.kill(server)


@pytest.fixture
def engine(launched):
    return launched[1]


@pytest.fixture
def server(launched, config, versions):
    server = launched[0]
    asyncio.run(update(adapter(config), versions[0], 0))
    ray.get(server.resume_generation.remote())
    return server


def adapter(config, rank=0):
    with mock.patch.dict(os.environ, RANK=str(rank)):
        return get_rollout_class("pdray")(config.actor_rollout_ref.rollout, config.actor_rollout_ref.model, None)


async def update(adapter, checkpoint, step):
    await adapter.resume(["weights"])
    await adapter.update_weights(iter(checkpoint.tensors().items()), global_steps=step)
    await adapter.resume(["kv_cache"])


def ask(server, prompt=None, **params):
    return server.generate.remote("id", prompt or fresh_prompt(20), params)


def wait_for_tokens(engine):
    wait_until(lambda: engine.nodes()[0]["pages_in_use"] > 3)  # the prompt takes two


def test_verls_client_resumes_an_aborted_rollout_on_the_new_weights(server, engine, config, versions):
    client = FullyAsyncLLMServerClient(config, get_router_handle({"only": server}, router_config_path=None))
    prompt, sender = fresh_prompt(20), adapter(config)

    async def interrupted():
        rollout = asyncio.create_task(client.generate("id", prompt_ids=prompt, sampling_params={"logprobs": True}))
        await asyncio.to_thread(wait_for_tokens, engine)
        await server.abort_all_requests.remote()
        await sender.release()
        await update(sender, versions[1], 1)
        await server.resume_generation.remote()
        return await rollout

    output = asyncio.run(interrupted())

    assert len(output.token_ids) == LENGTH
    assert (output.extra_fields["min_global_steps"], output.extra_fields["max_global_steps"]) == (0, 1)
    old, new = (np.subtract(each.oracle.logprobs(prompt, output.token_ids), output.log_probs) for each in versions)
    cut = int(np.argmax(abs(old) > TOLERANCE))
    assert cut > 0 and abs(new[cut:]).max() < TOLERANCE
    old, new = (np.sort(each.oracle.routes([*prompt, *output.token_ids[:-1]])) for each in versions)
    first_new = len(prompt) + cut - 1
    assert np.array_equal(np.sort(output.routed_experts), np.concatenate([old[:first_new], new[first_new:]]))


def test_a_request_after_an_abort_waits_unless_verl_wants_it_back(server, engine):
    ray.get(server.abort_all_requests.remote())
    waiting = ask(server, max_tokens=2)
    assert not ray.wait([waiting], timeout=0.5)[0]
    ray.get(server.resume_generation.remote())
    assert (ray.get(waiting).stop_reason, len(ray.get(waiting).token_ids)) == ("completed", 2)

    ray.get(server.abort_all_requests.remote())
    waiting = ask(server)
    ray.get(server.abort_all_requests.remote(reject_request=True))
    for output in ray.get([waiting, ask(server)]):
        assert (output.stop_reason, output.token_ids, output.extra_fields) == ("aborted", [], {"global_steps": 0})


def test_an_abort_that_verl_did_not_ask_for_is_an_error(server, engine):
    rollout = ask(server)
    wait_until(lambda: queued(engine, "running"))
    engine.abort_all()
    with pytest.raises(pdray.EngineUnavailableError, match="aborted, but not by verl"):
        ray.get(rollout)


def test_sampling_follows_the_request(server):
    prompt = fresh_prompt(40)
    first, second = (ray.get(ask(server, prompt, max_tokens=8)) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert first.log_probs is None and second.extra_fields["num_cached_tokens"] == 0

    greedy = ray.get(ask(server, prompt, max_new_tokens=8, temperature=0)).token_ids
    assert ray.get(ask(server, prompt, temperature=0, stop_token_ids=greedy[:1])).token_ids == greedy[:1]
    assert len(ray.get(ask(server, fresh_prompt(512 + LENGTH - 3))).token_ids) == 3  # what verl's tensors have left


def test_what_a_request_cannot_have_is_named(server):
    for name, value in ("n", 2), ("structured_outputs", {}):
        with pytest.raises(pdray.InvalidRequestError, match=rf"\b{name}\b"):
            ray.get(ask(server, **{name: value}))
    with pytest.raises(pdray.InvalidRequestError, match="image_data"):
        ray.get(server.generate.remote("id", [5, 6], {}, image_data=["a picture"]))


def test_a_failed_update_still_takes_every_tensor(server, engine, config, versions):
    tensors = list(versions[1].tensors().items())
    weights = iter([("no.such.weight", tensors[0][1]), *tensors])
    with pytest.raises(pdray.WeightUpdateError, match=r"no\.such\.weight"):
        asyncio.run(adapter(config).update_weights(weights, global_steps=1))
    assert next(weights, None) is None
    assert engine.weight_version == "0"
