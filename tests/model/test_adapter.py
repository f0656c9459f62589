"""Ranks merge an adapter as PEFT does, from a model or a folder, and refuse what they cannot merge."""

import json
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig, get_peft_model
from peft.tuners import lora
from safetensors.torch import load_file, save_file

from pdray import WeightUpdateError
from pdray.client.peft_model import has_adapter, read_peft_model
from pdray.client.peft_update import _pieces
from pdray.client.weight_patches import Patcher
from pdray.client.weight_source import items_of
from pdray.model.adapter import Change, assemble, merged_rows
from pdray.model.adapter_folder import read_adapter
from pdray.model.base_weights import BaseWeights
from pdray.model.description import read_spec
from pdray.model.staging import Staging
from pdray.model.weights import Weights
from pdray.protocol.adapter import AdapterPart, add_sums
from pdray.protocol.shard import WHOLE, Shard
from pdray.protocol.weight_layout import WeightLayout
from tests.adapters import retrain, saved, with_adapter
from tests.models import FAMILIES, Oracle, save_random_model

CPU = torch.device("cpu")
TP2 = [Shard(rank, 2) for rank in range(2)]
TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


class Node:
    def __init__(self, folder, shards=(WHOLE,), dtype="float32"):
        self.spec, self.dtype = read_spec(folder), dtype
        self.ranks = [Weights(WeightLayout(self.spec, each), getattr(torch, dtype), CPU, True) for each in shards]
        self.bases = [BaseWeights(rank) for rank in self.ranks]
        for rank in self.ranks:
            rank.load(folder, lambda _: None)

    def merge(self, source):
        for rank, base in zip(self.ranks, self.bases, strict=True):
            staging = Staging(rank.layout, self.dtype, "cpu")
            base.merge(self._read(source, rank.layout), staging)
            rank.commit(staging)
            base.commit()
        return self

    def checksum(self):
        return sum(int(rank.checksum(), 16) for rank in self.ranks) % 2**64

    def _read(self, source, layout):
        if source is None:
            return {}
        if not isinstance(source, torch.nn.Module):
            return read_adapter(source, layout)[0]
        model = read_peft_model(source, items_of(source), self.spec)
        pieces = [
            piece for name, each in model.items if name in model.keys for piece in _pieces(model.keys[name], each)
        ]
        return assemble([AdapterPart(pieces, model.scales)], layout)


@pytest.fixture(scope="module")
def base(checkpoints):
    return checkpoints[0].folder


def assert_merges_as_peft(base, model, tmp_path):
    merged = deepcopy(model).merge_and_unload()
    assert not has_adapter(merged)
    merged.save_pretrained(tmp_path / "merged")
    node, expected = Node(base), Node(tmp_path / "merged")
    untouched = node.checksum()
    assert node.merge(saved(model, tmp_path / "adapter")).checksum() != untouched
    for (entry, ours), (_, theirs) in zip(node.ranks[0].export(), expected.ranks[0].export(), strict=True):
        assert torch.allclose(ours, theirs, rtol=0, atol=1e-6), entry.name
    assert Node(base, TP2).merge(tmp_path / "adapter").checksum() == node.checksum()
    if model.peft_config["default"].bias == "none":  # a model's trained biases travel as part of its base
        assert Node(base, TP2).merge(model).checksum() == node.checksum()
    assert node.merge(None).checksum() == untouched
    assert not node.bases[0].kept


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_of_every_family(family, tmp_path):
    base = save_random_model(tmp_path / "base", family)
    assert_merges_as_peft(base, with_adapter(base), tmp_path)


OPTIONS = {
    "rslora": ("llama", {}, {"use_rslora": True, "lora_alpha": 5}),
    "patterns": (
        "llama",
        {},
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"^model.*v_proj": 3}},
    ),
    "some layers": ("llama", {}, {"target_modules": ["k_proj"], "layers_to_transform": [1]}),
    "biases": ("llama", {}, {"bias": "all"}),
    "modules_to_save": ("llama", {}, {"modules_to_save": ["input_layernorm", *ENDS]}),
    "embedding and head": ("llama", {}, {"target_modules": ENDS}),
    "tied copies": ("qwen3", TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "experts": ("qwen3_moe", {}, {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "a router to save": ("qwen3_moe", {}, {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    "experts by layer": (
        "qwen3_moe",
        {},
        {"target_modules": [], "target_parameters": [f"{n}.mlp.{EXPERTS[n]}" for n in (0, 1)]},
    ),
    "experts and router": (
        "qwen3_5_moe_text",
        {},
        {"target_modules": ["q_proj"], "target_parameters": [*EXPERTS, "gate.weight"], "alpha_pattern": {"weight": 3}},
    ),
    "only gate_up_proj": ("qwen3_moe", {}, {"target_modules": [], "target_parameters": EXPERTS[:1]}),
    "only down_proj": ("qwen3_moe", {}, {"target_modules": [], "target_parameters": EXPERTS[1:]}),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_options(case, tmp_path):
    family, shape, options = OPTIONS[case]
    base = save_random_model(tmp_path / "base", family, **shape)
    assert_merges_as_peft(base, with_adapter(base, **options), tmp_path)


def test_in_bfloat16_the_last_adapter_leaves_no_trace_of_the_others(base):
    node, model = Node(base, TP2, "bfloat16"), with_adapter(base)
    for seed in range(5):
        node.merge(retrain(model, seed))
    last = with_adapter(base, target_modules=["k_proj"])
    assert node.merge(last).checksum() == Node(base, dtype="bfloat16").merge(last).checksum()
    assert all("k_proj" in name for name in node.bases[0].kept)


@pytest.mark.parametrize("rank", [1, 16, 100])
def test_the_order_of_a_products_sum_changes_no_bit(rank):
    generator = torch.Generator().manual_seed(rank)
    left, right = (torch.randn(shape, generator=generator).mul(3).exp() for shape in ((50, rank), (rank, 70)))
    sums = []
    with mock.patch.object(torch.Tensor, "float", lambda values: values):  # which would hide most differences
        for order in torch.arange(rank), torch.randperm(rank, generator=generator):
            change = Change(None, (left[:, order], right[order]), 1.0)
            sums += [values for _, values in merged_rows(change, torch.zeros(50, 70, dtype=torch.float64), CPU)]
    assert torch.equal(*sums)


def test_a_trainers_sums_equal_those_of_the_base_under_an_adapter(base):
    model = with_adapter(base)
    node = Node(base, TP2, "bfloat16").merge(model)
    model.base_model.model.model.layers[1].mlp.up_proj.base_layer.weight.data[7, 3] += 0.01
    read = read_peft_model(model, items_of(model), node.spec)
    patcher = Patcher(WeightLayout(node.spec), torch.bfloat16)
    ours = add_sums([patcher.sums(item for item in read.items if item[0] not in read.keys)])
    theirs = add_sums(each.sums() for each in node.bases)
    assert [name for name in theirs if ours[name] != theirs[name]] == ["model.layers.1.mlp.up_proj.weight"]


def test_a_model_gives_what_its_layers_now_compute(base):
    model = with_adapter(base, modules_to_save=["norm"])
    first, untouched = Node(base).merge(model).checksum(), Node(base).checksum()
    model.add_adapter("other", LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True))
    assert Node(base).merge(torch.compile(model)).checksum() == first
    with model.disable_adapter():
        assert Node(base).merge(model).checksum() == untouched
    model.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 0.5)
    assert Node(base).merge(model).checksum() not in (first, untouched)


def test_an_adapter_that_transformers_added(base):
    model, peft_model = Oracle(base).model, with_adapter(base)
    model.add_adapter(LoraConfig(r=4, target_modules="all-linear"))
    assert Node(base).merge(retrain(model, 0)).checksum() == Node(base).merge(peft_model).checksum()


REFUSED = {
    "use_dora": LoraConfig(target_modules=["q_proj"], use_dora=True),
    "lora_bias": LoraConfig(target_modules=["q_proj"], lora_bias=True),
    "trainable_token_indices": LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3]),
    "layer_replication": LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 2), (1, 2)]),
    "alora_invocation_tokens": LoraConfig(
        target_modules=["q_proj"], alora_invocation_tokens=[3], task_type="CAUSAL_LM"
    ),
    "IA3": IA3Config(),
    "PROMPT_TUNING": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_methods_are_refused_by_name(name, base, tmp_path):
    model = get_peft_model(Oracle(base).model, REFUSED[name])
    assert has_adapter(model)
    for source in model, saved(model, tmp_path):
        with pytest.raises(WeightUpdateError, match=name):
            Node(base).merge(source)


def test_custom_layers_are_refused(base):
    config = LoraConfig(target_modules=["q_proj"])
    config._register_custom_module({torch.nn.Linear: lora.Linear})
    with pytest.raises(WeightUpdateError, match="_custom_modules"):
        Node(base).merge(get_peft_model(Oracle(base).model, config))


def test_two_active_adapters_are_refused(base):
    model = with_adapter(base)
    model.add_adapter("other", LoraConfig(target_modules=["q_proj"]))
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(WeightUpdateError, match=r"'default', 'other'.*one at a time"):
        Node(base).merge(model)


@pytest.mark.parametrize("options", [{"target_modules": ["lm_head"]}, {"modules_to_save": ENDS}])
def test_an_adapter_that_unties_a_tied_model_is_refused(options, tmp_path):
    base = save_random_model(tmp_path / "base", **TIED)
    with pytest.raises(WeightUpdateError, match="ensure_weight_tying"):
        Node(base).merge(with_adapter(base, **options))


def test_an_engine_in_fp8_refuses(base):
    model = with_adapter(base)
    with pytest.raises(WeightUpdateError, match="FP8"):
        read_peft_model(model, items_of(model), SimpleNamespace(quantization="fp8"))


A, B = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{factor}.weight" for factor in "AB")
SPOILED = {
    "init_lora_weights='pissa'.*alters the base": ({"init_lora_weights": "pissa"}, {}),
    "option 'next_years_variant'": ({"next_years_variant": True}, {}),
    "gives it rank 5": ({"r": 5}, {}),
    r"Expected `int` >= 1": ({"r": 0}, {}),
    "alpha_pattern cannot be read": ({"alpha_pattern": {"(": 1}}, {}),
    "not finite in torch.float32": ({"lora_alpha": 1e300}, {}),
    "needs one A and one B": ({}, {B: None}),
    "do not make a matrix": ({}, {B: torch.ones(65, 4)}),
    "lora_B for .* not finite": ({}, {B: torch.full((64, 4), torch.nan)}),
    "not a floating-point type": ({}, {B: torch.ones(64, 4, dtype=torch.int32)}),
    "no tensor 'model.layers.9": ({}, {A.replace(".0.", ".9."): torch.ones(4, 64)}),
    r"has shape \(600, 64\)": ({}, {"base_model.model.lm_head.weight": torch.ones(600, 64)}),
}


@pytest.mark.parametrize("problem", SPOILED)
def test_a_bad_folder_is_refused(problem, base, tmp_path):
    (fields, tensors), folder = SPOILED[problem], saved(with_adapter(base), tmp_path)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    save_file(
        {name: each.clone() for name, each in (load_file(weights) | tensors).items() if each is not None}, weights
    )
    with pytest.raises(WeightUpdateError, match=problem):
        Node(base).merge(folder)


def test_a_folder_that_also_holds_a_model_is_refused(base, tmp_path):
    folder = saved(with_adapter(base), tmp_path)
    save_file({"lm_head.weight": torch.ones(1)}, folder / "model.safetensors")
    with pytest.raises(WeightUpdateError, match="a folder of its own"):
        Node(base).merge(folder)


def test_a_host_without_room_for_the_base_refuses(base):
    node = Node(base)
    short = mock.patch("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    with short, pytest.raises(WeightUpdateError, match="for the base of the adapter"):
        node.merge(with_adapter(base))
