"""A trainer's side of SGLang's and vLLM's control routes, with a real gloo group."""

import signal

import pytest
import torch
import torch.distributed as dist

from tests.engines import TOLERANCE, assert_sound, fresh_prompt, in_background, total, wait_until
from tests.faults import signal_node, slow_steps
from tests.http import get, post
from tests.trainer import Trainer, ok, refused, send_all

SETTINGS = {"port": 0, "kv_tokens": 2048}


@pytest.fixture(scope="module")
def trainers(cluster):
    """Two groups, as two pipeline stages would have."""
    both = [Trainer(cluster), Trainer(cluster)]
    yield both
    for trainer in both:
        ok(trainer.post("/destroy_weights_update_group").result())


def version(engine):
    return get(engine, "/get_weight_version").json()["weight_version"]


def test_buckets_that_repeat_a_version_commit_on_continue(engine, trainers, checkpoints):
    long = {"input_ids": fresh_prompt(10), "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}}
    with slow_steps(engine, "decode-0", 0.02):
        request = in_background(post, engine, "/generate", **long)
        wait_until(lambda: total(engine, "pages_in_use"))
        ok(post(engine, "/pause_generation"))
    aborted = request.result().json()
    assert aborted["output_ids"]
    assert aborted["meta_info"]["finish_reason"] == {"type": "abort", "message": "aborted by a pause"}

    ok(get(engine, "/flush_cache"))
    send_all(trainers, checkpoints[1], weight_version="7")
    assert version(engine) == "start"
    ok(post(engine, "/continue_generation"))

    assert version(engine) == "7"
    assert len(set(ok(post(engine, "/weights_checker", action="checksum"))["checksums"].values())) == 1
    assert_sound(engine, checkpoints[1])


def test_begin_buckets_version_end(engine, trainers, checkpoints):
    ok(post(engine, "/pause_generation", mode="in_place"))
    ok(post(engine, "/begin_weight_update"))
    send_all(trainers, checkpoints[1], load_format="flattened_bucket")
    ok(post(engine, "/update_weight_version", new_version="8"))
    assert version(engine) == "start"
    ok(post(engine, "/end_weight_update"))
    assert (version(engine), engine.status()["gate"]) == ("8", "in_place")
    ok(post(engine, "/continue_generation"))
    assert_sound(engine, checkpoints[1])


def test_with_no_pause_the_last_bucket_commits(engine, trainers, checkpoints):
    send_all(trainers, checkpoints[2], abort_all_requests=True)
    assert_sound(engine, checkpoints[2])


def test_a_handle_discards_or_commits_what_it_has_broadcast(engine, trainers, checkpoints):
    def pause_and_broadcast(checkpoint):
        engine.pause_generation()
        tensors = checkpoint.tensors()
        layout = zip(*((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items()), strict=True)
        received = in_background(engine.update_weights_from_distributed, *layout, trainers[0].name)
        for tensor in tensors.values():
            dist.broadcast(tensor, 0, group=trainers[0].group)
        received.result()

    pause_and_broadcast(checkpoints[1])
    engine.discard_weights()
    engine.continue_generation()
    assert_sound(engine, checkpoints[0])

    pause_and_broadcast(checkpoints[2])
    engine.commit_weights(weight_version="mine")
    assert version(engine) == "mine"
    engine.continue_generation()
    assert_sound(engine, checkpoints[2])


def test_a_refused_bucket_is_received_to_its_end(engine, trainers, checkpoints):
    items = [("model.nrom.weight", torch.ones(3)), *checkpoints[1].tensors().items()]
    assert "the nearest name is 'model.norm.weight'" in refused(trainers[0].send(items))
    # The rest of that round must not pass for the start of the next.
    assert "an earlier bucket failed" in refused(trainers[0].send(items[5:]))
    assert_sound(engine, checkpoints[0])
    ok(post(engine, "/continue_generation"))
    send_all(trainers, checkpoints[1])
    assert_sound(engine, checkpoints[1])


def test_a_bucket_with_an_unknown_field_is_received_before_it_is_refused(engine, trainers, checkpoints):
    assert "use weight_version" in refused(trainers[0].send(list(checkpoints[1].tensors().items()), version="7"))
    assert_sound(engine, checkpoints[0])
    post(engine, "/continue_generation")
    send_all(trainers, checkpoints[1])
    assert_sound(engine, checkpoints[1])


def test_continue_fails_with_the_missing_names_and_resumes(engine, trainers, checkpoints):
    (name, _), *rest = checkpoints[1].tensors().items()
    ok(post(engine, "/pause_generation", mode="retract"))
    ok(trainers[0].send(rest))
    assert name in refused(post(engine, "/continue_generation"))
    assert_sound(engine, checkpoints[0])


def test_a_continue_says_that_a_trainer_vanished_in_its_second_bucket(engine, checkpoints):
    trainer, items = Trainer(engine), list(checkpoints[1].tensors().items())
    ok(post(engine, "/pause_generation"))
    ok(trainer.send(items[:3]))
    reply = trainer.announce(items[3:])
    dist.broadcast(items[3][1], 0, group=trainer.group)
    dist.destroy_process_group(trainer.group)
    del trainer.group
    assert "the broadcast in group" in refused(reply.result())
    assert "an update was lost" in refused(post(engine, "/continue_generation"))
    assert_sound(engine, checkpoints[0])


@pytest.mark.long
def test_a_continue_answers_while_a_trainer_stands_still_in_a_bucket(engine, checkpoints):
    trainer, items = Trainer(engine), list(checkpoints[1].tensors().items())
    ok(post(engine, "/pause_generation"))
    reply = trainer.announce(items)
    dist.broadcast(items[0][1], 0, group=trainer.group)
    wait_until(lambda: "its trainer has sent no tensor" in str(get(engine, "/health").json()["problems"]))
    assert "an update was lost" in refused(post(engine, "/continue_generation"))  # the client waits for 120 s
    for _, tensor in items[1:]:
        dist.broadcast(tensor, 0, group=trainer.group)
    assert "discarded" in refused(reply.result())
    assert_sound(engine, checkpoints[0])


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_a_broadcast_rolls_forward_past_a_node_lost_just_before_the_continue(engine, trainers, checkpoints, number):
    ok(post(engine, "/pause_generation"))
    send_all(trainers, checkpoints[1], weight_version="9")
    signal_node(engine, "prefill-0", number)
    ok(post(engine, "/continue_generation"))
    assert version(engine) == "9"
    assert_sound(engine, checkpoints[1])


def test_from_disk_may_keep_its_pause(engine, checkpoints):
    ok(
        post(
            engine,
            "/update_weights_from_disk",
            model_path=str(checkpoints[1].folder),
            weight_version=3,
            keep_pause=True,
        )
    )
    assert (version(engine), engine.status()["gate"]) == ("3", "retract")
    assert get(engine, "/model_info").json()["model_path"] == str(checkpoints[1].folder)
    ok(post(engine, "/continue_generation"))
    assert_sound(engine, checkpoints[1])


def test_a_rename_keeps_the_weights_and_their_cache(engine):
    body = {"input_ids": fresh_prompt(40), "sampling_params": {"max_new_tokens": 1}}
    post(engine, "/generate", **body)
    ok(post(engine, "/update_weight_version", new_version="renamed"))
    meta = post(engine, "/generate", **body).json()["meta_info"]
    assert (meta["weight_version"], meta["cached_tokens"]) == ("renamed", 32)


def test_abort_by_rid(engine):
    ok(post(engine, "/pause_generation"))
    request = in_background(post, engine, "/generate", input_ids=[5], rid="mine")
    wait_until(lambda: total(engine, "load"))
    ok(post(engine, "/abort_request", rid="mine"))
    assert request.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
    ok(post(engine, "/continue_generation"))


def sample(engine, prompt, max_tokens, **more):
    """Begins a request in vLLM's dialect."""
    sampling = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0}
    return in_background(post, engine, "/inference/v1/generate", token_ids=prompt, sampling_params=sampling, **more)


def choice_of(request):
    (choice,) = request.result().json()["choices"]
    return choice


def error_of(checkpoint, prompt, choice, span):
    """How far the logprobs of those tokens are from that checkpoint's."""
    expected = torch.tensor(checkpoint.oracle.logprobs(prompt, choice["token_ids"]))
    errors = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]]) - expected
    return errors[span["start"] : span["end"]].abs().max()


def load(engine):
    (entry,) = get(engine, "/get_load").json()
    return [entry[name] for name in ("num_reqs", "num_waiting_reqs", "num_tokens", "num_pending_tokens")]


def test_abort_requests_ends_those_named_or_else_all_and_the_load_follows(engine):
    ok(post(engine, "/pause_generation"))
    requests = [sample(engine, fresh_prompt(length), 5, request_id=str(length)) for length in (3, 5, 7, 11)]
    wait_until(lambda: load(engine) == [4, 4, 26, 26])
    named = post(engine, "/abort_requests", request_ids=["3", "7"]).json()
    assert (named["status"], named["aborted"]) == ("aborted", 2)
    assert [choice_of(request)["finish_reason"] for request in requests[::2]] == ["abort"] * 2
    assert load(engine) == [2, 2, 16, 16]
    assert post(engine, "/abort_requests").json()["aborted"] == 2
    assert [choice_of(request)["finish_reason"] for request in requests[1::2]] == ["abort"] * 2
    assert load(engine) == [0, 0, 0, 0]
    ok(post(engine, "/continue_generation"))


@pytest.mark.parametrize("reset_running_requests", [False, True])
def test_an_update_from_weight_dir_keeps_a_requests_kv_unless_that_is_reset(
    engine, checkpoints, reset_running_requests
):
    prompt = fresh_prompt(20)
    with slow_steps(engine, "decode-0", 0.02):
        steps, request = total(engine, "steps"), sample(engine, prompt, 100)
        wait_until(lambda: total(engine, "steps") > steps + 3)
        assert post(engine, "/pause?mode=keep&clear_cache=false").status_code == 200
    running, waiting, num_tokens, pending = load(engine)
    assert (running, waiting, pending) == (1, 0, 0)
    assert 20 < num_tokens == 16 * total(engine, "pages_in_use")

    ok(post(engine, "/update_weights", weight_dir=str(checkpoints[1].folder)))
    ok(post(engine, "/reset_prefix_cache", reset_running_requests=reset_running_requests))
    assert get(engine, "/is_paused").json() == {"is_paused": True}
    assert post(engine, "/resume").status_code == 200

    old, new = (choice := choice_of(request))["weight_versions"]
    assert get(engine, "/weight_info").json() == {"weight_version": new["version"]}
    assert error_of(checkpoints[0], prompt, choice, old) < TOLERANCE
    assert (error_of(checkpoints[1], prompt, choice, new) < TOLERANCE) == reset_running_requests
    assert_sound(engine, checkpoints[1])


def test_reset_prefix_cache_forgets_prompts_and_lets_running_requests_go_on(engine, checkpoints):
    def cached_tokens():
        return sample(engine, prompt, 1).result().json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    prompt = fresh_prompt(40)
    assert [cached_tokens(), cached_tokens()] == [0, 32]
    ok(post(engine, "/reset_prefix_cache"))
    assert cached_tokens() == 0
    with slow_steps(engine, "decode-0", 0.02):
        sampling = {"max_new_tokens": 100, "ignore_eos": True}
        request = in_background(post, engine, "/generate", input_ids=prompt, sampling_params=sampling)
        wait_until(lambda: total(engine, "pages_in_use"))
        ok(post(engine, "/reset_prefix_cache?reset_running_requests=true"))
    meta = request.result().json()["meta_info"]
    assert (meta["completion_tokens"], meta["num_retractions"]) == (100, 1)


def check(engine, action):
    return post(engine, "/weights_checker", action=action)


def test_the_checker_passes_only_an_update_that_brings_back_every_weight(engine, trainers, checkpoints):
    assert "'snapshot' first" in refused(check(engine, "compare"))
    ok(check(engine, "snapshot"))
    ok(check(engine, "reset_tensors"))
    request = sample(engine, prompt := fresh_prompt(10), 4)
    assert "dropped" in refused(check(engine, "compare"))

    (name, tensor), *rest = checkpoints[0].tensors().items()
    ok(post(engine, "/pause_generation", mode="retract"))
    ok(trainers[0].send(rest))
    assert name in refused(post(engine, "/end_weight_update", partial=True))
    ok(post(engine, "/continue_generation"))
    assert "dropped" in refused(check(engine, "compare"))
    assert not request.done()
    assert get(engine, "/health_generate").status_code == 200

    send_all(trainers, checkpoints[0])
    ok(check(engine, "compare"))
    assert error_of(checkpoints[0], prompt, choice_of(request), {"start": 0, "end": 4}) < TOLERANCE

    ok(check(engine, "reset_tensors"))
    tensor.view(torch.int32).view(-1)[-1] ^= 1
    engine.update_weights([(name, tensor), *rest])
    assert "differ from the snapshot" in refused(
        post(engine, "/weights_checker", action="compare", allow_quant_error=True)
    )


@pytest.mark.parametrize(("level", "asleep"), [(0, ["scheduling"]), (1, ["kv_cache", "weights"])])
def test_resetting_the_tensors_wakes_nothing(engine, checkpoints, level, asleep):
    engine.sleep(level)
    ok(check(engine, "reset_tensors"))
    status = engine.status()
    assert (status["asleep"], status["weights_dropped"]) == (asleep, True)
    engine.wake_up()
    ok(post(engine, "/update_weights", weight_dir=str(checkpoints[1].folder)))
    assert_sound(engine, checkpoints[1])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/pause_generation", {"mode": "freeze"}, "mode"),
        ("/abort_request", {}, "give a rid"),
        ("/update_weights_from_disk", {}, "model_path"),
        ("/update_weights_from_disk", {"model_path": "no\0where"}, "holds a NUL character"),
        ("/update_weights_from_disk", {"model_path": "nowhere"}, "no checkpoint folder"),
        ("/pause_generation", {"mod": "retract"}, "did you mean 'mode'"),
        ("/update_weights_from_distributed", {"names": ["a"], "dtypes": [], "shapes": []}, "equally long"),
        ("/update_weights_from_distributed", {"names": [], "dtypes": [], "shapes": []}, "init the group first"),
        ("/end_weight_update", {}, "nothing staged"),
        ("/weights_checker", {"action": "reset"}, "action"),
        ("/update_weights", {"weight_dir": "nowhere"}, "no checkpoint folder"),
        ("/abort_requests", {"request_ids": ["a" * 1025]}, "an id in request_ids has 1,025 characters"),
    ],
)
def test_bad_calls_name_their_cause(cluster, path, body, message):
    assert message in refused(post(cluster, path, **body))


def test_pickles_are_refused(cluster):
    assert post(cluster, "/update_weights_from_tensor", serialized_named_tensors=["x"]).status_code == 501
