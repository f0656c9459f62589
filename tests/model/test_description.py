"""What is read from a model's folder, and which models are refused."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from pdray.model.description import describe
from pdray.protocol.errors import LaunchError
from tests.models import save_random_model

AS_MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}


@pytest.fixture
def folder(tmp_path):
    return save_random_model(tmp_path / "model", "qwen2")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as the Hub's only model, into the folder that it returns."""
    cache = tmp_path / "cache"
    cache.mkdir()

    def snapshot_download(name, allow_patterns, tqdm_class):
        if name != "org/model":
            raise OSError("Repository Not Found\nand many more lines")
        for pattern in allow_patterns:
            for path in folder.glob(pattern):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("pdray.model.checkpoint.snapshot_download", snapshot_download)
    return cache


def edit(path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_folder_is_described(folder):
    edit(folder / "config.json", dtype="bfloat16", sliding_window=64)  # Qwen2 configs name an unused window
    edit(folder / "generation_config.json", eos_token_id=[9, 5])
    description = describe(str(folder))
    spec = description.spec
    assert (description.folder, description.tokenizer) == (folder, None)
    assert (spec.architecture, spec.checkpoint_dtype) == ("Qwen2ForCausalLM", "bfloat16")
    assert spec.eos_token_ids == (2, 5, 9)


def test_tokenizer_neither_truncates_nor_pads(folder):
    saved = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    saved.enable_truncation(2)
    saved.enable_padding(length=8, pad_token="a")
    PreTrainedTokenizerFast(tokenizer_object=saved).save_pretrained(folder)
    assert Tokenizer.from_str(describe(str(folder)).tokenizer.json).encode("abba").ids == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("scaling", "context_length"),
    [
        (None, 2048),
        ({"type": "linear", "factor": 2.0}, 4096),
        ({"type": "dynamic", "factor": 2.0}, 2048),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}, 4096),
    ],
)
def test_context_length_follows_rope_scaling(folder, scaling, context_length):
    edit(folder / "config.json", rope_parameters=None, rope_theta=1e4, rope_scaling=scaling)
    assert describe(str(folder)).spec.context_length == context_length


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "'GPT2LMHeadModel'"),
        ({"architectures": ["Novel"], "model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "'Novel'"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "'Qwen2ForSequenceClassification'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        (
            {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "layer_types": None},
            "sliding",
        ),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "'spiral'"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"num_key_value_heads": 3}, "KV heads"),
        (AS_MOE | {"use_sliding_window": True, "sliding_window": 9}, "sliding"),
        (AS_MOE | {"num_experts": 4, "num_experts_per_tok": 5}, "to 5 of 4 experts"),
        ({"hidden_size": "wide"}, "cannot read the config"),
    ],
)
def test_unsupported_model_is_refused_before_its_weights_download(folder, hub, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(LaunchError, match=message):
        describe("org/model")
    assert not list(hub.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json"),
        ("config.json", "{", "cannot read the config"),
        ("model.safetensors", None, "only from safetensors"),
        ("tokenizer.json", "{", "cannot read the tokenizer"),
    ],
)
def test_broken_folder_is_refused(folder, file, content, message):
    (folder / file).unlink(missing_ok=True)
    if content is not None:
        (folder / file).write_text(content)
    with pytest.raises(LaunchError, match=message):
        describe(str(folder))


def test_hub_download_leaves_out_pickles_and_code(folder, hub):
    for name in "pytorch_model.bin", "modeling.py", "consolidated.safetensors":
        (folder / name).touch()
    assert describe("org/model").folder == hub
    assert {path.name for path in hub.iterdir()} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }


def test_missing_model_is_refused_in_one_line(hub):
    with pytest.raises(LaunchError, match=r"'org/typo' is not a folder.*Repository Not Found$"):
        describe("org/typo")
