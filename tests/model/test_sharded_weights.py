"""Weights that are divided among ranks, from a checkpoint, a trainer or a peer to their commit."""

import math
import os
import subprocess
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from pdray.actors.weights.rank_weights import RankWeights
from pdray.client.weight_sender import WeightSender
from pdray.model.description import describe
from pdray.model.sizing import size_pool
from pdray.model.weights import Weights
from pdray.protocol.errors import WeightUpdateError
from pdray.protocol.layers import Experts
from pdray.protocol.shard import Shard
from pdray.protocol.updates import Bucket, Grant, GrantId, Writer
from pdray.protocol.weight_layout import EMBEDDING, LM_HEAD, WeightLayout
from pdray.runtime.controller_api import ControllerApi
from pdray.transfer.agent import this_machine
from tests.model.driver import assert_matches_transformers, model_spec, random_prompts, runner_config
from tests.model.node import Node
from tests.models import Oracle, save_random_model

SHAPE = {"vocab_size": 501, "intermediate_size": 150, "mlp_only_layers": [0], "num_hidden_layers": 3}
FUSED = "model.layers.2.mlp.experts.gate_up_proj"
ONE_EXPERT = "model.layers.2.mlp.experts.7.up_proj.weight"
GRANT = GrantId("update", 1)
TP1, TP2, TP4, DP2, DP4 = (1, False), (2, False), (4, False), (2, True), (4, True)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [
        save_random_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", seed, attention_bias=True, **SHAPE)
        for seed in range(2)
    ]


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    """So that tensors are split between writes."""
    monkeypatch.setattr("pdray.transfer.tensor_writer._BUFFER_BYTES", {"cpu": 50_000})


def deployment(spec):
    return SimpleNamespace(spec=spec, dtype="float32", device="cpu", loopback=True)


class Ranks:
    """Calls a method on each rank of a node, as its actor does."""

    def __init__(self, weights):
        self.weights = weights
        self.each = [RankWeights(own, deployment(own.layout.spec), "node") for own in weights]

    @classmethod
    def load(cls, folder, num_ranks=1, data_parallel=False):
        spec = describe(str(folder)).spec
        layouts = [WeightLayout(spec, Shard(rank, num_ranks, data_parallel)) for rank in range(num_ranks)]
        weights = [Weights(layout, torch.float32, torch.device("cpu"), True) for layout in layouts]
        for own in weights:
            own.load(folder, lambda fraction: None)
        return cls(weights)

    def call(self, method, *arguments):
        return [getattr(rank, method)(*arguments) for rank in self.each]

    def endpoints(self):
        self.call("open", GRANT.update_id)
        return self.call("admit", GRANT, Writer("here", os.getpid()))

    def checksum(self):
        return sum(int(each, 16) for each in self.call("checksum")) % 2**64


def send(tensors, *nodes) -> list[str]:
    """Runs a real sender, with the controller's part played here. Returns the names that it reports."""
    reported = []

    def get(method, *arguments):
        if method is ControllerApi.open_write:
            return Grant(GRANT, [rank for node in nodes for rank in node.endpoints()])
        if method is ControllerApi.finish_write:
            reported.extend(part.name for part in arguments[-1].parts)
            return [node.call("accept", GRANT, reported, arguments[-1].tied_head) for node in nodes]

    controller = SimpleNamespace(get=get, remote=SimpleNamespace(send=lambda *arguments: None))
    sender = WeightSender(controller, deployment(nodes[0].weights[0].layout.spec))
    sender.send(tensors.items(), Bucket("trainer"))
    return reported


def mixed_names(folder):
    """Layer 1 has a tensor for each expert, and layer 2 has them fused."""
    apart, fused = load_file(folder / "model.safetensors"), Oracle(folder).model.state_dict()
    assert ONE_EXPERT in apart
    in_second = "model.layers.2."
    return {name: each for name, each in apart.items() if in_second not in name} | {
        name: each for name, each in fused.items() if in_second in name
    }


def test_trainer_updates_nodes_of_different_shardings_at_once(folders):
    nodes = [Node(folders[0], *sharding) for sharding in (TP4, DP2)]
    ranks = [Ranks([runner.weights for runner in node.runners]) for node in nodes]
    assert ranks[0].weights[0].layout.missing(send(mixed_names(folders[1]), *ranks)) == []
    for each in ranks:
        each.call("commit")
    prompts = random_prompts(3, 20)
    assert_matches_transformers(nodes[0].generate(prompts) + nodes[1].generate(prompts, []), folders[1])


@pytest.mark.parametrize(("giver", "taker"), [(TP2, TP1), (TP1, TP2), (TP4, TP2), (TP2, DP4), (DP2, TP4)], ids=str)
def test_donor_fills_a_joiner_of_another_sharding(folders, giver, taker):
    donor, joiner = Ranks.load(folders[1], *giver), Ranks.load(folders[0], *taker)
    assert joiner.checksum() != donor.checksum()
    donor.call("send_to", joiner.endpoints())
    joiner.call("install_from_peer", GRANT)
    assert joiner.checksum() == donor.checksum()
    for copied, loaded in zip(joiner.weights, Ranks.load(folders[1], *taker).weights, strict=True):
        assert all(torch.equal(a, b) for (_, a), (_, b) in zip(copied.export(), loaded.export(), strict=True))


@pytest.mark.parametrize(("giver", "taker"), [(TP2, TP1), (TP4, TP2), (TP2, DP4), (DP2, TP4)], ids=str)
@pytest.mark.parametrize("is_partial", [False, True])
def test_a_node_relays_what_it_has_staged_to_one_of_another_sharding(folders, giver, taker, is_partial):
    source, target = Ranks.load(folders[0], *giver), Ranks.load(folders[0], *taker)
    tensors, before = mixed_names(folders[1]), source.checksum()
    names = send({FUSED: tensors[FUSED]} if is_partial else tensors, source)
    source.call("relay", GRANT.update_id, names, target.endpoints())
    target.call("accept", GRANT, names, None)
    assert source.checksum() == target.checksum() == before
    for node in source, target:
        node.call("commit")
    assert source.checksum() == target.checksum() != before


@pytest.mark.parametrize("ending", ["it answers", "its write was given up", "only its first rank has died"])
def test_a_buffer_is_set_aside_while_a_relay_can_reach_it(folders, ending):
    with subprocess.Popen(["true"]) as dead:
        writer = Writer(this_machine(), dead.pid, (os.getpid(),), is_relay=True)
    (rank,) = Ranks.load(folders[0]).each
    rank.open(GRANT.update_id)
    agent, buffer = rank.admit(GRANT, writer).agent, weakref.ref(rank._staging.buffer)
    rank.reopen(GRANT.update_id)
    assert rank.admit(GRANT._replace(number=1), Writer("elsewhere", 0)).address != buffer().data_ptr()
    if ending != "only its first rank has died":
        rank.dismiss_relays([writer], [] if ending == "it answers" else [agent])
    assert (buffer() is None) == (ending == "it answers")


def test_checksum_sees_a_fault_in_any_copy(folders):
    node = Ranks.load(folders[0], *DP2)
    seen = {node.checksum()}
    for rank, weights in enumerate(node.weights):
        weights.tensors["model.norm.weight"][rank] += 1
        seen.add(node.checksum())
    assert len(seen) == 3


def test_every_rank_reads_all_names_from_a_checkpoint_that_mixes_them(folders, tmp_path):
    save_file(mixed_names(folders[1]), tmp_path / "model.safetensors")
    node = Ranks.load(folders[0], *TP2)
    node.call("open", GRANT.update_id)
    for names, _, _ in node.call("read_checkpoint", GRANT.update_id, str(tmp_path)):
        assert set(names) == set(load_file(folders[1] / "model.safetensors"))
    node.call("commit")
    assert node.checksum() == Ranks.load(folders[1]).checksum()


def test_partial_update_changes_one_expert(folders):
    node, expected, values = Ranks.load(folders[0], *DP2), Ranks.load(folders[0]), torch.randn(48, 64)
    expected.weights[0].tensors[FUSED][7, 48:] = values
    send({ONE_EXPERT: values}, node)
    node.call("commit")
    assert node.checksum() == expected.checksum()


def test_each_rank_checks_its_rows_of_a_tied_head(tmp_path):
    folder = save_random_model(tmp_path, vocab_size=501, tie_word_embeddings=True)
    node, embedding = Ranks.load(folder, *TP2), torch.randn(501, 64)
    send({LM_HEAD: embedding.T.contiguous().T, EMBEDDING: embedding}, node)
    node.call("seal", GRANT.update_id)
    head = embedding.clone()
    head[500, 63] += 1e-3
    send({LM_HEAD: head, EMBEDDING: embedding}, node)
    node.each[0].seal(GRANT.update_id)
    with pytest.raises(WeightUpdateError, match="differs"):
        node.each[1].seal(GRANT.update_id)


def test_bad_fused_tensor_is_refused_by_name(folders):
    node, values = Ranks.load(folders[0], *DP2), torch.zeros(8, 96, 64)
    with pytest.raises(WeightUpdateError, match=r"has shape \(8, 64, 96\) but the model's is \(8, 96, 64\)"):
        send({FUSED: values.transpose(1, 2)}, node)
    values[7, 50, 3] = math.inf
    with pytest.raises(WeightUpdateError, match=f"'{ONE_EXPERT}' has values that are not finite"):
        send({FUSED: values}, node)


def test_fused_name_stands_only_for_its_own_experts(folders):
    layout = WeightLayout(describe(str(folders[0])).spec)
    missing = layout.missing([FUSED, *(name for name in layout.shapes if "2.mlp.experts" not in name)])
    assert missing == [f"model.layers.2.mlp.experts.{expert}.down_proj.weight" for expert in range(8)]


QWEN3_30B = model_spec(
    vocab_size=151937,  # one more than the real one, so that it divides unevenly
    num_layers=48,
    hidden_size=2048,
    num_heads=32,
    num_kv_heads=4,
    head_dim=128,
    experts=Experts(num_experts=128, per_token=8, size=768, normalize=True),
)


def test_ranks_hold_their_share_of_the_weights():
    whole = WeightLayout(QWEN3_30B)
    experts = sum(entry.numel for name, entry in whole.entries.items() if ".experts." in name)
    assert WeightLayout(QWEN3_30B, Shard(7, 8)).numel < 1.1 * whole.numel / 8
    assert WeightLayout(QWEN3_30B, Shard(3, 4, True)).numel == whole.numel - experts * 3 // 4


def test_ranks_with_unequal_weights_get_equal_pools():
    spec = model_spec(vocab_size=501, hidden_size=2048)
    configs = [runner_config(spec, shard=Shard(rank, 2), kv_tokens=None, memory_bytes=295 << 20) for rank in range(2)]
    assert size_pool(configs[0]) == size_pool(configs[1])
    assert size_pool(configs[0]).num_pages < 8 * 128  # bounded by memory, not by what its sequences can fill
