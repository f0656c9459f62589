"""Models in FP8, against transformers on the dequantised weights."""

import math
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from pdray.model.backend import Backend, torch_kernels
from pdray.model.description import describe, read_spec
from pdray.model.families.registry import FAMILIES
from pdray.model.fp8 import quantize
from pdray.protocol.errors import LaunchError, WeightUpdateError
from pdray.protocol.weight_layout import LM_HEAD, WeightLayout
from tests.fp8 import CONFIG, FP8, Fp8Checkpoint, quantize_by_hand, save_fp8_model, set_quantization
from tests.model.driver import DEVICES, assert_matches_transformers, generate, load_runner, random_prompts
from tests.model.node import Node
from tests.model.test_sharded_weights import DP2, GRANT, TP1, TP2, TP4, Ranks, send
from tests.models import HYBRID, save_random_model

KEYS, EXPERTS = "model.layers.1.self_attn.k_proj.weight", "model.layers.1.mlp.experts"
SCALES = f"{KEYS}_scale_inv"
PROMPTS = random_prompts(3, 40)
# Two ranks divide the queries between blocks and four within them, and no two parts of the dense MLP are alike.
MIXED = {"mlp_only_layers": [0], "num_experts": 4, "moe_intermediate_size": 128, "head_dim": 64, "attention_bias": True}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [save_fp8_model(tmp_path_factory.mktemp("fp8") / "model", "qwen3_moe", seed, **MIXED) for seed in range(2)]


@pytest.fixture(autouse=True)
def few_values_at_once(monkeypatch):
    monkeypatch.setattr("pdray.model.quantizing._VALUES_AT_ONCE", 1)
    monkeypatch.setattr("pdray.transfer.tensor_writer._BUFFER_BYTES", {"cpu": 50_002})


def from_disk(tensors, node, folder):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    node.call("open", GRANT.update_id)
    node.call("read_checkpoint", GRANT.update_id, str(folder))


each_source = pytest.mark.parametrize(
    "stage", [from_disk, lambda tensors, node, folder: send(tensors, node)], ids=["disk", "tensors"]
)


def with_fused_experts(tensors):
    fused = {name: tensor for name, tensor in tensors.items() if EXPERTS not in name}
    for suffix in [""] + ["_scale_inv"] * (SCALES in tensors):
        for name, parts in ("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"]):
            own = [tensors[f"{EXPERTS}.{expert}.{part}_proj.weight{suffix}"] for expert in range(4) for part in parts]
            fused[f"{EXPERTS}.{name}{suffix}"] = torch.cat(own).unflatten(0, (4, -1))
    return fused


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_quantising_gives_the_trainers_bits(dtype, device):
    matrix = torch.randn(200, 300, generator=torch.Generator().manual_seed(0)).to(dtype)
    matrix[:128, :128] = 0
    (values, scales), (expected, expected_scales) = quantize(matrix.to(device)), quantize_by_hand(matrix)
    assert torch.equal(values.view(torch.uint8).cpu(), expected.view(torch.uint8))
    assert torch.equal(scales.cpu(), expected_scales)


@pytest.mark.parametrize("family", [family.MODEL_TYPES[0] for family in FAMILIES])
def test_every_family_matches_transformers_whole_and_cut_within_blocks(tmp_path, family):
    model = save_fp8_model(tmp_path / "model", family)
    whole, cut = Node(model.folder), Node(model.folder, 2)
    assert_matches_transformers(whole.generate(PROMPTS, chunk=24) + cut.generate(PROMPTS, chunk=24), model.twin)
    held = [tensor for tensor in whole.runners[0].weights.tensors.values() if tensor.dtype == FP8]
    assert sum(map(torch.numel, held)) == sum(each.numel() for each in model.tensors.values() if each.dtype == FP8)

    expected = Ranks([whole.runners[0].weights]).checksum()
    set_quantization(model.source, CONFIG)
    assert Ranks.load(model.source, *TP2).checksum() == expected
    ranks = Ranks([runner.weights for runner in cut.runners])
    for weights in ranks.weights:
        weights.buffer.zero_()
    send(model.floats, ranks)
    ranks.call("commit")
    assert ranks.checksum() == expected


def test_ranks_of_any_kind_match_transformers(models):
    folder = models[0].folder
    outputs = Node(folder, *TP2).generate(PROMPTS) + Node(folder, *TP4).generate(PROMPTS)
    assert_matches_transformers(outputs + Node(folder, *DP2).generate(PROMPTS, PROMPTS[:1]), models[0].twin)


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_is_as_close_to_transformers_as_without_fp8(models, device):
    runner = load_runner(models[0].folder, dtype="float16", device=device)
    assert_matches_transformers(generate(runner, PROMPTS), models[0].twin, tolerance=0.03)


def test_it_runs_without_a_compiler(models, monkeypatch):
    monkeypatch.setattr("pdray.model.linear.tables", dict)
    runner = load_runner(models[0].folder, Backend(torch_kernels(), None))
    assert_matches_transformers(generate(runner, PROMPTS), models[0].twin)


def test_listed_modules_stay_as_they_are_and_scales_may_be_bfloat16(models, tmp_path):
    source = shutil.copytree(models[0].source, tmp_path / "model")
    model = Fp8Checkpoint(source, ["model.layers.0.mlp", "o_proj", "down_proj"], torch.bfloat16)
    runner = load_runner(model.folder)
    assert_matches_transformers(generate(runner, PROMPTS), model.twin)
    attention = [f"model.layers.{index}.self_attn.qkv_proj.weight" for index in range(2)]
    assert list(runner.weights.tensors.in_fp8) == [*attention, f"{EXPERTS}.gate_up_proj"]


def test_qwen3_5_takes_its_exceptions_under_either_prefix_and_skips_what_text_does_not_need(tmp_path):
    model = Fp8Checkpoint(save_random_model(tmp_path / "model", HYBRID), ["layers.0.mlp"])
    tensors = {name.replace("model.", "model.language_model.", 1): each for name, each in model.tensors.items()}
    unused = {"mtp.fc.weight": torch.ones(4, 4).to(FP8), "mtp.fc.weight_scale_inv": torch.ones(1, 1)}
    save_file({name: each.clone() for name, each in (tensors | unused).items()}, model.folder / "model.safetensors")
    kept = ["model.language_model.layers.0.mlp", "model.language_model.layers.1.mlp.gate", "model.visual", "in_proj_a"]
    set_quantization(model.folder, CONFIG | {"modules_to_not_convert": kept})
    assert_matches_transformers(Node(model.folder).generate(PROMPTS), model.twin)


def test_a_slice_of_a_matrix_in_fp8_cannot_come_alone(tmp_path):
    node = Ranks.load(save_fp8_model(tmp_path / "model", HYBRID).folder)
    shapes, name = node.weights[0].layout.shapes, "model.layers.0.linear_attn.in_proj_qkv.weight[k]"
    with pytest.raises(WeightUpdateError, match="must come whole"):
        send({name: torch.ones(shapes[name])}, node)


def test_the_setting_quantises_what_a_checkpoint_in_fp8_would_have(models):
    assert describe(str(models[0].source)).spec.quantization is None
    assert describe(str(models[0].source), quantization="fp8").spec == describe(str(models[0].folder)).spec


@each_source
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("form", ["tensors", "floats"])
def test_an_update_in_either_form_gives_the_same_weights_on_any_ranks(models, stage, form, fused, tmp_path):
    tensors, expected = getattr(models[1], form), Ranks.load(models[1].folder).checksum()
    for sharding in TP2, TP4, DP2:
        node = Ranks.load(models[0].folder, *sharding)
        stage(with_fused_experts(tensors) if fused else tensors, node, tmp_path)
        assert node.checksum() != expected
        node.call("commit")
        assert node.checksum() == expected


@pytest.mark.parametrize(("giver", "taker"), [(TP2, TP4), (TP4, DP2), (DP2, TP1)], ids=str)
def test_a_joiner_gets_values_and_scales_as_they_are(models, giver, taker):
    donor, joiner = Ranks.load(models[1].folder, *giver), Ranks.load(models[0].folder, *taker)
    donor.call("send_to", joiner.endpoints())
    joiner.call("install_from_peer", GRANT)
    assert joiner.checksum() == donor.checksum()


@pytest.mark.parametrize("suffix", ["", "_scale_inv"])
def test_checksum_sees_one_bit_of_a_value_or_a_scale(models, suffix):
    node = Ranks.load(models[0].folder)
    before = node.checksum()
    node.weights[0].tensors[f"{EXPERTS}.down_proj{suffix}"].view(torch.uint8)[-1, -1, -1] ^= 1
    assert node.checksum() != before


def spoilt(tensor, value):
    floats = tensor.float().clone()
    floats[-1, -1] = value
    return floats.to(tensor.dtype)


BAD_UPDATES = {
    "a NaN": (lambda own: {KEYS: spoilt(own[KEYS], math.nan), SCALES: own[SCALES]}, f"{KEYS}' has values that are not"),
    "a negative NaN": (lambda own: {KEYS: spoilt(own[KEYS], -math.nan), SCALES: own[SCALES]}, "not finite"),
    "an infinite scale": (
        lambda own: {KEYS: own[KEYS], SCALES: spoilt(own[SCALES], math.inf)},
        f"{SCALES}' has values",
    ),
    "an infinity": (lambda own: {KEYS: spoilt(own[KEYS].float(), math.inf)}, f"{KEYS}' has values that are not"),
    "another type": (lambda own: {KEYS: own[KEYS].to(torch.float8_e5m2)}, f"{KEYS}' is float8_e5m2"),
    "bytes": (lambda own: {KEYS: own[KEYS].view(torch.uint8)}, "not a floating-point type"),
    "packed scales": (lambda own: {KEYS: own[KEYS], SCALES: own[SCALES].int()}, "not a floating-point type"),
    "other blocks": (lambda own: {KEYS: own[KEYS], SCALES: torch.ones(2, 3)}, f"{SCALES}' has shape (2, 3)"),
    "a head in FP8": (lambda own: {LM_HEAD: own[LM_HEAD].to(FP8)}, "does not keep that module in FP8"),
    "a head's scales": (lambda own: {f"{LM_HEAD}_scale_inv": torch.ones(4, 2)}, "does not keep that module in FP8"),
}


@each_source
@pytest.mark.parametrize("kind", BAD_UPDATES)
def test_a_bad_update_is_refused_by_name(models, stage, kind, tmp_path):
    change, message = BAD_UPDATES[kind]
    with pytest.raises(WeightUpdateError, match=re.escape(message)):
        stage(change(models[1].tensors), Ranks.load(models[0].folder), tmp_path)


def test_a_folder_must_hold_values_and_scales_together(models, tmp_path):
    node, own = Ranks.load(models[0].folder), models[1].tensors
    with pytest.raises(WeightUpdateError, match=f"without its scales, '{SCALES}'"):
        from_disk({KEYS: own[KEYS]}, node, tmp_path)
    with pytest.raises(WeightUpdateError, match=f"without '{KEYS}' in float8_e4m3fn"):
        from_disk({KEYS: own[KEYS].bfloat16(), SCALES: own[SCALES]}, node, tmp_path)


@each_source
@pytest.mark.parametrize("name", [KEYS, SCALES])
def test_an_unquantised_engine_never_casts_fp8(models, stage, name, tmp_path):
    with pytest.raises(WeightUpdateError, match=f"'{name}'.* launch it with quantization='fp8'"):
        stage({name: models[1].tensors[name]}, Ranks.load(models[0].source), tmp_path)


def test_fused_scales_are_refused_if_a_block_would_span_gate_and_up(tmp_path):
    layout = WeightLayout(read_spec(save_fp8_model(tmp_path / "model", "qwen3_moe", moe_intermediate_size=100).folder))
    assert len(layout.locate(f"{EXPERTS}.down_proj_scale_inv", (8, 2, 1))) == 8
    with pytest.raises(WeightUpdateError, match="no multiple of 128"):
        layout.locate(f"{EXPERTS}.gate_up_proj_scale_inv", (8, 2, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "gptq"}, "quantised by 'gptq'"),
        ({"quant_method": "compressed-tensors"}, "quantised by 'compressed-tensors'"),
        ({"weight_block_size": None}, "weight_block_size is None"),
        ({"weight_block_size": [64, 64]}, "weight_block_size is [64, 64]"),
        ({"activation_scheme": "static"}, "activation_scheme is 'static'"),
        ({"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({"scale_fmt": "ue8m0"}, "scale_fmt is 'ue8m0'"),
        ({"modules_to_not_convert": "lm_head"}, "cannot read modules_to_not_convert"),
        ({"modules_to_not_convert": ["("]}, "cannot read modules_to_not_convert"),
        ({"modules_to_not_convert": ["q_proj"]}, "lists 'model.layers.0.self_attn.q_proj' but not"),
        ({"ignored_layers": [r"model\.layers\.[12]"]}, "does not keep that module in FP8"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served_is_refused_by_name(models, tmp_path, changes, message):
    set_quantization(folder := shutil.copytree(models[0].folder, tmp_path / "model"), CONFIG | changes)
    with pytest.raises(LaunchError, match=re.escape(message)):
        describe(str(folder))
