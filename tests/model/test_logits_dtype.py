"""Logits in another type than the layers'."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from pdray.model import sizing, weights
from pdray.model.decoder import Decoder
from pdray.model.staging import Staging
from pdray.protocol.plan import LogprobSpec, PageGrant, Sampling, ScoreRun, StepPlan
from pdray.protocol.scores import own_logprob
from pdray.protocol.shard import WHOLE, Shard
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD
from tests.model.driver import DEVICES, generate, load_runner, model_spec, random_prompts, runner_config
from tests.model.node import Node
from tests.model.real_shapes import QWEN3_8B, MetaRunner, step_plan
from tests.model.test_host_share import EVERYTHING
from tests.models import save_random_model

(PROMPT,) = random_prompts(20)
WIDE = {"dtype": "bfloat16", "logits_dtype": "float32"}


@pytest.fixture
def states(monkeypatch):
    """The hidden states that reach a head."""
    seen, logits = [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda self, hidden: (seen.append(hidden), logits(self, hidden))[1])
    return seen


def exact_logprobs(folder, hidden, tokens, rounded_to=torch.float64) -> list[float]:
    """From the checkpoint's head, as the engine holds it."""
    tensors = load_file(folder / "model.safetensors")
    head = tensors.get(LM_HEAD, tensors[EMBEDDING]).to(hidden.dtype)
    logits = (hidden.cpu().double() @ head.double().T).to(rounded_to).double()
    return logits.log_softmax(1)[range(len(tokens)), tokens].tolist()


def assert_unrounded(logprobs, folder, hidden, tokens):
    assert logprobs == pytest.approx(exact_logprobs(folder, hidden, tokens), abs=2e-5)
    assert logprobs != pytest.approx(exact_logprobs(folder, hidden, tokens, hidden.dtype), abs=2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("tied", [False, True])
def test_sampling_reads_unrounded_logits_from_the_one_head_even_after_a_commit(tmp_path, states, device, dtype, tied):
    a, b = (save_random_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=tied) for seed in (0, 1))
    runner = load_runner(a, device=device, dtype=dtype, logits_dtype="float32")
    assert runner.weights.tensors[LM_HEAD].untyped_storage() is runner.weights.buffer.untyped_storage()
    staging = Staging(runner.weights.layout, dtype, device)
    staging.read_checkpoint(b)
    runner.weights.commit(staging)

    for sampling in Sampling(logprob_spec=LogprobSpec(1)), Sampling():  # on a GPU, eagerly and then from a graph
        outputs = generate(runner, random_prompts(3, 9, 20, 5), new_tokens=1, sampling=sampling)
        assert_unrounded([each.logprobs[0] for each in outputs], b, states[-1], [each.token_ids[0] for each in outputs])


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_so_do_prompt_scores_and_tensor_parallel_ranks(tmp_path, states, num_ranks):
    folder = save_random_model(tmp_path, vocab_size=501)
    node = Node(folder, num_ranks, **WIDE)
    plan = StepPlan(slots=[0], starts=[0], counts=[len(PROMPT)], token_ids=PROMPT)
    plan.grants, plan.score_runs = [PageGrant(0, 0, [0, 1])], [ScoreRun(0, PROMPT[1:], LogprobSpec())]
    (scores,) = node.step(plan)[0].prompt_scores
    assert_unrounded(list(map(own_logprob, scores)), folder, states[-1], PROMPT[1:])

    outputs = node.generate(random_prompts(3, 9, 12, 5), new_tokens=1)
    assert_unrounded(
        [each.logprobs[0] for each in outputs], folder, states[-1], [each.token_ids[0] for each in outputs]
    )


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_whose_sums_are_wanted_is_neither_packed_nor_copied(tmp_path, states, monkeypatch, tied):
    """oneDNN packs float32 on any x86 CPU, so that stands in for the 16-bit types, which it packs only on some."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(weights, "can_pack", lambda dtype, device: True)
    a, b = (save_random_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=tied) for seed in (0, 1))
    usual, runner = load_runner(a), load_runner(a, logits_dtype="bfloat16")
    packed = [{name for name, tensor in each.weights.tensors.items() if tensor.is_mkldnn} for each in (usual, runner)]
    assert packed[1] and packed[0] - packed[1] == {LM_HEAD}
    assert (runner.weights.tensors[LM_HEAD] is runner.weights.tensors[EMBEDDING]) == tied
    assert runner.weights.checksum() == usual.weights.checksum()

    staging = Staging(runner.weights.layout, "float32", "cpu")
    staging.read_checkpoint(b)
    runner.weights.commit(staging)
    (output,) = generate(runner, [PROMPT], new_tokens=1)
    assert output.logprobs == pytest.approx(exact_logprobs(b, states[-1], output.token_ids, torch.bfloat16), abs=1e-4)
    assert output.logprobs != pytest.approx(exact_logprobs(b, states[-1], output.token_ids), abs=1e-4)


def test_the_pool_gets_the_room_of_that_copy(monkeypatch):
    monkeypatch.setattr(sizing, "can_pack", lambda dtype, device: True)
    spec = model_spec(tied_embeddings=True, vocab_size=50_000, context_length=1 << 20)
    config = runner_config(spec, dtype="bfloat16", kv_tokens=None, memory_bytes=1 << 30)
    usual, wide = sizing.size_pool(config), sizing.size_pool(replace(config, logits_dtype="float32"))
    assert wide.total_bytes - usual.total_bytes == pytest.approx(50_000 * 64 * 2, abs=usual.page_bytes)


@pytest.mark.parametrize("shard", [WHOLE, Shard(0, 2)], ids=["whole", "tp"])
def test_a_gpu_captures_it_by_default_within_the_memory_that_sizing_leaves(shard):
    rows = 8
    runner = MetaRunner(QWEN3_8B, shard, max_sequences=rows, max_step_tokens=rows)
    step = runner.step(step_plan(rows))
    assert (step.launches, step.replays, step.waits) == ([], 2, [])
    gathered = [shapes[0] for name, *shapes in step.collectives if name == "_allgather_base"]
    assert gathered == [((2 * rows, QWEN3_8B.vocab_size // 2), torch.float32)] * (shard.num_ranks - 1)

    heads = [graph for graph in runner.gpu.graphs if "_rotate_and_store" not in graph.launches]
    assert max(graph.peak_bytes for graph in heads) < sizing.graph_bytes(runner.config)
    fullest = runner.step(step_plan(rows, samplings=[EVERYTHING]))  # which also makes the sampler's tables
    assert fullest.peak_bytes < sizing.eager_bytes(runner.config)
