"""Every key of a config is honoured, changes nothing, or is refused, at launch and in an update."""

import inspect
import json
import shutil

import pytest
from transformers import CONFIG_MAPPING

from pdray.model.config_file import read_config
from pdray.model.description import describe
from pdray.model.staging import Staging
from pdray.protocol.errors import LaunchError, WeightUpdateError
from pdray.protocol.weight_layout import WeightLayout
from tests.model.driver import assert_matches_transformers, generate, load_runner, random_prompts
from tests.models import FAMILIES, HYBRID, Oracle, save_random_model
from tests.trained_tokenizers import save_tokenizer

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PROMPTS = random_prompts(30)

# Each key, with a value other than that of the test's models.
HONOURED = {
    "vocab_size": 520,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "rms_norm_eps": 0.1,
    "attention_bias": None,
    "mlp_bias": None,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "eos_token_id": 7,
    "num_experts": 4,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "norm_topk_prob": False,
    "decoder_sparse_step": 2,
    "mlp_only_layers": [0],
    "shared_expert_intermediate_size": 8,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "no_rope_layers": [0, 1],
    "no_rope_layer_interval": 1,
}
CHANGE_NOTHING = {
    "transformers_version": "4.40.0",
    "dtype": "bfloat16",
    "max_position_embeddings": 4096,
    "initializer_range": 0.5,
    "attention_dropout": 0.5,
    "use_cache": False,
    "bos_token_id": 5,
    "pad_token_id": 6,
    "pretraining_tp": 2,
    "output_hidden_states": True,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
    "return_dict": True,
    "chunk_size_feed_forward": 1,
    "is_encoder_decoder": False,
    "id2label": {"0": "a", "1": "b", "2": "c"},
    "label2id": {"a": 0, "b": 1, "c": 2},
    "problem_type": "regression",
    "sliding_window": 4,  # without use_sliding_window
    "max_window_layers": 0,
}
REFUSED = {
    "architectures": {"architectures": ["LlamaForSequenceClassification"]},
    "hidden_act": {"hidden_act": "gelu"},
    "use_sliding_window": {
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
        "layer_types": None,
    },
    "layer_types": {"layer_types": ["full_attention", "sliding_attention"]},
    "linear_num_value_heads": {"linear_num_value_heads": 6},
    "linear_conv_kernel_dim": {"linear_conv_kernel_dim": 1},
    "no_rope_layers": {"no_rope_layers": [1]},
}
# transformers reads these too, though its classes do not declare them.
UNDECLARED = {
    "model_type": "gpt2",
    "quantization_config": {"quant_method": "awq"},
    "per_layer_config": {"1": {"rms_norm_eps": 0.1}},
    "transformers_weights": "other.safetensors",
    "configuration_files": ["config.5.0.0.json"],
    "is_causal": False,
}


def defaults_of(family) -> dict:
    parameters = inspect.signature(CONFIG_MAPPING[family]).parameters.values()
    return {each.name: each.default for each in parameters if each.kind != each.VAR_KEYWORD}


def keys_of(family) -> list[str]:
    return list(defaults_of(family))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: save_random_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


def edited(original, folder, *removed, **changes):
    shutil.copytree(original, folder, dirs_exist_ok=True)
    config = json.loads((original / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - removed}))
    return folder


def update(launched, folder) -> None:
    Staging(WeightLayout(describe(str(launched)).spec), "float32", "cpu").read_checkpoint(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_of_transformers_is_accounted_for(family):
    assert set(keys_of(family)) - {*HONOURED, *CHANGE_NOTHING, *REFUSED} == set()


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_have_the_defaults_of_transformers(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    ours, theirs = read_config(tmp_path), CONFIG_MAPPING[family]
    shared = {key: default for key, default in defaults_of(family).items() if key in ours.__struct_fields__}
    assert {key: getattr(ours, key) for key in shared} == shared
    assert ours.rope["rope_theta"] == theirs().rope_parameters["rope_theta"]


@pytest.mark.parametrize("family", FAMILIES)
def test_honoured_keys_match_transformers_and_cannot_change_in_an_update(family, originals, tmp_path):
    original = originals[family]
    config = json.loads((original / "config.json").read_text())
    for key in sorted(HONOURED.keys() & keys_of(family)):
        value = not config[key] if HONOURED[key] is None else HONOURED[key]
        folder = save_random_model(tmp_path / key, family, **{key: value})
        assert_matches_transformers(generate(load_runner(folder), PROMPTS, new_tokens=2), folder)
        if key == "intermediate_size" and family in ("qwen3_moe", "qwen3_next"):  # they have no dense layer
            update(original, folder)
            continue
        with pytest.raises(WeightUpdateError, match=key.replace("rope_parameters", "rope_theta")):
            update(original, folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_keys_change_nothing_in_transformers_and_may_differ_in_an_update(family, originals, tmp_path):
    changes = {key: CHANGE_NOTHING[key] for key in CHANGE_NOTHING.keys() & keys_of(family)}
    folder = edited(originals[family], tmp_path, **changes, hidden_act="swish", a_trainers_own_key=float("inf"))
    (prompt,) = PROMPTS
    assert Oracle(folder).logprobs(prompt[:5], prompt[5:]) == Oracle(originals[family]).logprobs(prompt[:5], prompt[5:])
    assert_matches_transformers(generate(load_runner(folder), PROMPTS, new_tokens=2), folder)
    update(originals[family], folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_refusals_name_their_key(family, originals, tmp_path):
    declared = {key: REFUSED[key] for key in REFUSED.keys() & keys_of(family)}
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 1.5 if "linear_key_head_dim" in keys_of(family) else 0.5}
    declared["partial_rotary_factor"] = {"rope_parameters": rope}
    for key, changes in (declared | {key: {key: value} for key, value in UNDECLARED.items()}).items():
        folder = edited(originals[family], tmp_path / "model", **changes)
        with pytest.raises(LaunchError, match=key.removesuffix("s")):
            describe(str(folder))
        with pytest.raises(WeightUpdateError, match=key.removesuffix("s")):
            update(originals[family], folder)


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("layer_types", {"layer_types": ["full_attention", "linear_attention", "linear_attention"]}),
        ("full_attention_interval", {"full_attention_interval": 3}),
        ("partial_rotary_factor", {"partial_rotary_factor": 0.5}),
        ("rope_scaling", {"rope_parameters": YARN | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}),
    ],
)
def test_other_keys_of_a_hybrid_model_are_honoured(key, changes, originals, tmp_path):
    folder = save_random_model(tmp_path, HYBRID, **changes)
    assert_matches_transformers(generate(load_runner(folder), PROMPTS, new_tokens=2), folder)
    with pytest.raises(WeightUpdateError, match=key):
        update(originals[HYBRID], folder)


def test_model_without_any_attention_is_refused(originals, tmp_path):
    with pytest.raises(LaunchError, match=r"no layer of full attention \(layer_types\)"):
        describe(str(edited(originals[HYBRID], tmp_path, layer_types=["linear_attention"] * 3)))


@pytest.mark.parametrize(
    "old",
    [
        {"rope_theta": 500, "rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_theta": 500, "rope_scaling": LLAMA3},
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"rope_scaling": YARN | {"beta_fast": 2, "truncate": False, "attention_factor": 1.5}},
        {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, "original_max_position_embeddings": 32},
    ],
)
def test_old_spelling_of_rope_is_the_model_that_transformers_saves_from_it(old, originals, tmp_path):
    folder = edited(originals["llama"], tmp_path / "old", "rope_parameters", "head_dim", "dtype", **old)
    assert_matches_transformers(generate(load_runner(folder), PROMPTS, new_tokens=2), folder)
    Oracle(folder).model.save_pretrained(tmp_path / "saved")
    update(folder, tmp_path / "saved")
    update(tmp_path / "saved", folder)
    with pytest.raises(WeightUpdateError, match=r"rope_.* there but .* here"):
        update(originals["llama"], folder)


def test_update_may_name_the_tokenizers_end_token_but_no_other(originals, tmp_path):
    launched = save_tokenizer(edited(originals["qwen2"], tmp_path / "a"), "byte_level", eos_token="<|im_end|>")
    update(launched, edited(originals["qwen2"], tmp_path / "b", eos_token_id=4))
    (tmp_path / "b/generation_config.json").write_text('{"eos_token_id": [4, 9]}')
    with pytest.raises(WeightUpdateError, match=r"eos_token_id has 9 there but is \[2, 4\] here"):
        update(launched, tmp_path / "b")
