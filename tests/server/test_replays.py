"""The calls that slime and miles make, in their order and with their fields, replayed without their code.

Written from slime at commit 624b824a8 and miles at commit 31f1ca961.
"""

import contextlib
import uuid
from urllib.parse import urlsplit

import httpx
import pytest
import torch
import torch.distributed as dist

from tests.engines import TOLERANCE, assert_sound, fresh_prompt, in_background, wait_until
from tests.faults import slow_steps
from tests.http import events, get, post
from tests.trainer import Trainer, ok, send_all

SETTINGS = {"port": 0, "kv_tokens": 4096}

TEMPERATURE = 0.8
GROUP_SIZE = 4
NO_KEY = {"Authorization": "Bearer None"}  # what both send to an engine that has no key


def rollout_body(tokens, max_new_tokens, **sampling):
    """Both frameworks send these fields. `ignore_eos` is ours: a random model would stop at random."""
    return {
        "input_ids": tokens,
        "return_logprob": True,
        "sampling_params": {
            "temperature": TEMPERATURE,
            "top_p": 1.0,
            "top_k": -1,
            "max_new_tokens": max_new_tokens,
            "stop": None,
            "stop_token_ids": None,
            "skip_special_tokens": False,
            "no_stop_trim": True,
            "spaces_between_special_tokens": False,
            "ignore_eos": True,
        }
        | sampling,
    }


def scoring_body(tokens, start, temperature=0, **more):
    sampling = {"temperature": temperature, "max_new_tokens": 0, "skip_special_tokens": False}
    return {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, "logprob_start_len": start} | more


def generate(engine, body):
    reply = post(engine, "/generate", **body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def tokens_of(triples):
    return [token for _, token, _ in triples]


def sampled(output):
    return output["meta_info"]["output_token_logprobs"]


def finish_of(output):
    return output["meta_info"]["finish_reason"]["type"]


def assert_exact(checkpoint, context, triples, temperature=TEMPERATURE):
    expected = checkpoint.oracle.logprobs(context, tokens_of(triples), temperature)
    assert [logprob for logprob, _, _ in triples] == pytest.approx(expected, abs=TOLERANCE)


def num_requests(url):
    loads = httpx.get(f"{url}/v1/loads?include=core").json()["loads"]
    return sum(load["num_running_reqs"] + load["num_waiting_reqs"] for load in loads)


@contextlib.contextmanager
def group_under_way(engine, prompt, max_new_tokens):
    """Yields the requests for one prompt's samples, each with some tokens made and most still to come."""
    with slow_steps(engine, "decode-0", 0.05):
        bodies = [rollout_body(prompt, max_new_tokens, sampling_seed=seed) for seed in range(GROUP_SIZE)]
        requests = [in_background(generate, engine, body) for body in bodies]
        wait_until(lambda: sum(node["queues"].get("running", 0) for node in decoders(engine)) == GROUP_SIZE)
        (before,) = decoders(engine)
        wait_until(lambda: decoders(engine)[0]["steps"] > before["steps"] + 3)
        yield requests


def decoders(engine):
    return [node for node in engine.nodes() if node["role"] == "decode"]


@pytest.fixture(scope="module")
def trainer(cluster):
    trainer = Trainer(cluster)
    yield trainer
    left = trainer.post("/destroy_weights_update_group")
    dist.destroy_process_group(trainer.group)
    ok(left.result())


def test_slime_takes_the_cluster_for_one_regular_engine_with_one_rank(engine):
    info = get(engine, "/server_info").json()
    assert (info["tp_size"], info["pp_size"], info["disaggregation_mode"]) == (1, 1, "null")
    assert not {"num_gpus", "num_gpus_per_engine", "encoder_only"} & set(info)  # each would override the above
    assert info["enable_memory_saver"] is False
    assert get(engine, "/health_generate", headers=NO_KEY).status_code == 200


def test_slime_finishes_aborted_rollouts_under_the_next_weights(engine, trainer, checkpoints):
    prompt, length = fresh_prompt(80), 120
    with group_under_way(engine, prompt, length) as requests:
        (url,) = [worker["url"] for worker in get(engine, "/workers").json()["workers"]]
        assert num_requests(url) == GROUP_SIZE
        assert httpx.post(f"{url}/abort_request", json={"abort_all": True}).status_code == 200
        wait_until(lambda: num_requests(url) == 0, timeout=3)  # slime's interval between aborts
    partial = [request.result() for request in requests]

    ok(post(engine, "/pause_generation"))
    ok(get(engine, "/flush_cache"))
    send_all([trainer], checkpoints[1], weight_version="1", flush_cache=False)
    ok(post(engine, "/continue_generation"))
    assert get(engine, "/get_weight_version").json()["weight_version"] == "1"

    for first in partial:
        assert (finish_of(first), first["meta_info"]["weight_version"]) == ("abort", "start")
        assert 0 < len(sampled(first)) < length
        assert_exact(checkpoints[0], prompt, sampled(first))

        context = prompt + tokens_of(sampled(first))
        rest = generate(engine, rollout_body(context, length - len(sampled(first))))
        assert (finish_of(rest), rest["meta_info"]["weight_version"]) == ("length", "1")
        assert len(sampled(first) + sampled(rest)) == length
        assert_exact(checkpoints[1], context, sampled(rest))


def test_slime_updates_from_disk_and_reads_the_version_while_paused(engine, checkpoints):
    ok(post(engine, "/pause_generation"))
    ok(get(engine, "/flush_cache"))
    ok(post(engine, "/update_weights_from_disk", model_path=str(checkpoints[2].folder), weight_version="2"))
    assert get(engine, "/get_weight_version").json()["weight_version"] == "2"
    ok(post(engine, "/continue_generation"))
    assert_sound(engine, checkpoints[2])


def test_slime_can_rebuild_a_sample_from_any_streamed_event(engine, checkpoints):
    prompt = fresh_prompt(20)
    with slow_steps(engine, "decode-0", 0.02):
        *earlier, last = events(post(engine, "/generate", **rollout_body(prompt, 12), stream=True))
    assert earlier
    for event in earlier:
        assert event["meta_info"]["finish_reason"] is None
        assert sampled(event) == sampled(last)[: len(sampled(event))]
    assert (finish_of(last), len(sampled(last))) == ("length", 12)
    assert_exact(checkpoints[0], prompt, sampled(last))


def test_slimes_agent_turns_reuse_the_cache_of_earlier_turns(engine, checkpoints):
    context, headers = fresh_prompt(70), {"X-SMG-Routing-Key": "conversation"}
    for turn in range(3):
        body = rollout_body(context, 8) | {"rid": uuid.uuid4().hex}
        output = httpx.post(f"{engine.url}/generate", json=body, headers=headers, timeout=60).json()
        assert (output["meta_info"]["id"], output["meta_info"]["prompt_tokens"]) == (body["rid"], len(context))
        assert output["meta_info"]["cached_tokens"] >= 64 * bool(turn)
        assert_exact(checkpoints[0], context, sampled(output))
        context = context + tokens_of(sampled(output)) + fresh_prompt(10)
    ok(post(engine, "/abort_request", rid=body["rid"]))  # a cancelled turn may have finished meanwhile


def test_slimes_teacher_scores_a_whole_sample(engine, checkpoints):
    tokens = fresh_prompt(90)
    output = generate(engine, scoring_body(tokens, 0, temperature=1.0))
    first, *rest = output["meta_info"]["input_token_logprobs"]
    assert (first, tokens_of(rest), sampled(output)) == ([None, tokens[0], None], tokens[1:], [])
    assert_exact(checkpoints[0], tokens[:1], rest, temperature=1.0)


def test_miles_finds_the_settings_that_it_demands_of_an_external_engine(engine):
    assert get(engine, "/health_generate", headers=NO_KEY).status_code == 200
    ok(get(engine, "/flush_cache", headers=NO_KEY))
    address = urlsplit(engine.url)
    expected = {"host": address.hostname, "port": address.port, "enable_memory_saver": False}
    expected |= {"nnodes": 1, "node_rank": 0, "base_gpu_id": 0, "gpu_id_step": 1}
    expected |= {"tp_size": 1, "dp_size": 1, "pp_size": 1, "ep_size": 1}
    info = get(engine, "/get_server_info").json()
    assert {name: info.get(name) for name in expected} == expected


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_miles_keeps_its_rollouts_through_an_update(engine, trainer, checkpoints, mode):
    prompt, length = fresh_prompt(80), 120
    with group_under_way(engine, prompt, length) as requests:
        ok(post(engine, "/pause_generation", mode=mode))
    if mode != "in_place":
        ok(get(engine, "/flush_cache"))
    ok(post(engine, "/begin_weight_update", selector="all"))
    send_all([trainer], checkpoints[1], weight_version="1", flush_cache=False, selector="all")
    ok(post(engine, "/update_weight_version", new_version="1", abort_all_requests=False))
    ok(post(engine, "/end_weight_update"))
    ok(post(engine, "/continue_generation"))
    assert get(engine, "/model_info").json()["weight_version"] == "1"

    for request in requests:
        output = request.result()
        assert (finish_of(output), len(sampled(output))) == ("length", length)
        old, new = output["meta_info"]["weight_versions"]
        assert (old["version"], new["version"], output["meta_info"]["weight_version"]) == ("start", "1", "1")
        assert output["meta_info"]["num_retractions"] == (mode == "retract")
        before, after = sampled(output)[: old["end"]], sampled(output)[new["start"] :]
        assert_exact(checkpoints[0], prompt, before)
        if mode == "retract":
            assert_exact(checkpoints[1], prompt + tokens_of(before), after)
    assert_sound(engine, checkpoints[1])


def test_miles_can_audit_the_weights_by_checksum(engine, checkpoints):
    def checksums():
        body = {"action": "checksum", "allow_quant_error": False, "selector": "all"}
        (rank,) = ok(post(engine, "/weights_checker", **body))["ranks"]
        assert [role["rank"] for role in rank["parallelism_info"]] == [0]
        return rank["checksums"]

    seen = [checksums()]
    for checkpoint in (checkpoints[1], checkpoints[0]):
        ok(post(engine, "/update_weights_from_disk", model_path=str(checkpoint.folder), weight_version="pinned"))
        seen.append(checksums())
    assert seen[0] == seen[2] != seen[1]


def test_miles_recomputes_a_batch_of_responses_by_prefill(engine, checkpoints):
    prompt = fresh_prompt(70)
    responses = [tokens_of(sampled(generate(engine, rollout_body(prompt, length)))) for length in (5, 20)]
    ok(post(engine, "/flush_cache"))
    body = rollout_body([prompt + response for response in responses], 0, temperature=0)
    outputs = generate(engine, body | {"logprob_start_len": len(prompt) - 1})
    for response, output in zip(responses, outputs, strict=True):
        scored = output["meta_info"]["input_token_logprobs"]
        assert tokens_of(scored) == prompt[-1:] + response
        assert_exact(checkpoints[0], prompt, scored[1:], temperature=0)


def test_miless_teacher_scores_the_students_top_tokens(engine, checkpoints):
    prompt, top = fresh_prompt(30), 3
    student = generate(engine, rollout_body(prompt, 6, temperature=1.0) | {"top_logprobs_num": top})
    tokens, student_top = prompt + tokens_of(sampled(student)), student["meta_info"]["output_top_logprobs"]
    candidates = sorted({token for position in student_top for token in tokens_of(position)})
    teacher = generate(engine, scoring_body(tokens, 0, top_logprobs_num=top, token_ids_logprob=candidates))["meta_info"]

    with torch.inference_mode():
        expected = checkpoints[0].oracle.model(torch.tensor([tokens])).logits[0, -7:-1].log_softmax(-1)
    teacher_top, chosen = (teacher[field][1:][-6:] for field in ("input_top_logprobs", "input_token_ids_logprobs"))
    for row, *answers in zip(expected, student_top, teacher_top, chosen, strict=True):
        best = row.topk(top).indices.tolist()
        assert list(map(tokens_of, answers)) == [best, best, candidates]
        for triples in answers:
            logprobs = [logprob for logprob, _, _ in triples]
            assert logprobs == pytest.approx(row[tokens_of(triples)].tolist(), abs=TOLERANCE)
