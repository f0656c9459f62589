"""What is read from a model's folder, and which models are refused."""

import json
import random

import pytest
import sentencepiece
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from pdray.model.description import describe
from pdray.protocol.errors import LaunchError, SettingsError
from tests.models import Oracle, save_random_model
from tests.trained_tokenizers import random_text, save_tokenizer, train_tokenizer

AS_MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}


@pytest.fixture
def folder(tmp_path):
    return save_random_model(tmp_path / "model", "qwen2")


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
        ({"hidden_size": "wide"}, r"cannot read .*config\.json.*hidden_size"),
        (AS_MOE | {"num_hidden_layers": 10**12}, "num_hidden_layers"),
    ],
)
def test_unsupported_model_is_refused(folder, changes, message):
    edit(folder / "config.json", **changes)
    with pytest.raises(LaunchError, match=message):
        describe(str(folder))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "config.json"),
        ("config.json", "{", r"cannot read .*config\.json"),
        ("model.safetensors", None, "only from safetensors"),
        ("tokenizer.json", "{", "cannot read the tokenizer"),
        ("tokenizer.model", "version https://git-lfs", "not a SentencePiece model; put the model's tokenizer.json"),
    ],
)
def test_broken_folder_is_refused(folder, file, content, message):
    (folder / file).unlink(missing_ok=True)
    if content is not None:
        (folder / file).write_text(content)
    with pytest.raises(LaunchError, match=message):
        describe(str(folder))


def test_context_length_may_only_shorten(folder):
    assert describe(str(folder), context_length=100).spec.context_length == 100
    assert describe(str(folder), context_length=2048).spec.context_length == 2048
    with pytest.raises(SettingsError, match="context_length cannot be 2,049, as the model takes 2,048"):
        describe(str(folder), context_length=2049)


def test_tensors_give_the_type_that_the_config_does_not(folder):
    Oracle(folder).model.to(torch.bfloat16).save_pretrained(folder)
    edit(folder / "config.json", dtype=None)
    assert describe(str(folder)).spec.checkpoint_dtype == "bfloat16"


def test_generation_stops_at_the_end_token_of_the_config_and_of_the_tokenizer(tmp_path):
    save_tokenizer(save_random_model(tmp_path, eos_token_id=0), "byte_level")
    assert describe(str(tmp_path)).spec.eos_token_ids == (0, 2)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer"])
def test_byte_level_tokenizer_behaves_as_its_file_whatever_its_label(tmp_path, family, label):
    save_tokenizer(save_random_model(tmp_path, family), "byte_level", tokenizer_class=label)
    served, own = Tokenizer.from_str(describe(str(tmp_path)).tokenizer.json), train_tokenizer("byte_level")
    for text in "two small words", *(random_text(random.Random(seed)) for seed in range(20)):
        assert served.encode(text).ids == own.encode(text).ids
        assert served.decode(served.encode(text).ids) == text


def test_sentencepiece_model_alone_is_served(tmp_path):
    texts = [random_text(random.Random(seed)).replace("\n", "").strip() for seed in range(200)]
    with (save_random_model(tmp_path) / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=file, vocab_size=500, num_threads=1, **options
        )
    served = Tokenizer.from_str(describe(str(tmp_path)).tokenizer.json)
    own = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert served.encode("two small words 🦊", add_special_tokens=False).ids == own.encode("two small words 🦊")
    assert served.decode(own.encode("two small words 🦊")) == "two small words 🦊"
