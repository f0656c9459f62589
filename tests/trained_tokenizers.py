"""Small tokenizers of both kinds, trained on the spot. They fit the models of `tests.models`."""

import json
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

KINDS = ("byte_level", "sentencepiece")
SPECIAL_TOKENS = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")  # ids 0 to 4
VOCAB_SIZE = 500  # a model has 512, so as in real ones its last ids have no token

_CORPUS = [
    "no, I said no: go so far and no further, yes or no? Say yes, nobody knows the theme of these theses.",
    "The system tells the user and the assistant that two small words were enough for a tool to answer.",
    "A naïve café owner über alles wrote 世界 and 世界の言葉, then привет мир, then 🦙 and 🦙🦙 again.",
    'def add(x, y):\n    return {"x": 7, "sum": x + y}\n\nprint(add(1, 2))  # three',
    "Quick brown foxes jump over lazy dogs while bright vixens watch, waiting quietly through every morning.",
]


def train_tokenizer(kind: str) -> Tokenizer:
    """`byte_level` is built as Qwen's is. `sentencepiece` is as Llama 2's: it adds a BOS and falls back to bytes."""
    return Tokenizer.from_str({"byte_level": _byte_level, "sentencepiece": _sentencepiece}[kind]())


def save_tokenizer(folder: str | Path, kind: str, **config) -> Path:
    """Writes the files that transformers reads. `config` goes into tokenizer_config.json: `chat_template`, say."""
    folder = Path(folder)
    train_tokenizer(kind).save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | config))
    return folder


def random_text(rng) -> str:
    """Words that were trained on, and characters of every length that were not."""
    parts = [*" ".join(_CORPUS).split(), *"ñÿ¡鳥類🦩\ufffd\n"]
    return "".join(rng.choice(parts) + rng.choice(["", " "]) for _ in range(rng.randint(1, 12)))


def random_tokens(rng, vocabulary) -> list[int]:
    """Texts cut anywhere, with stray bytes, special tokens and ids without a token among them."""
    tokens = [100]
    for _ in range(4):
        text = vocabulary.encode(random_text(rng), add_special_tokens=False)
        tokens += text[rng.randrange(len(text)) :][:8]
        tokens += [rng.randrange(rng.choice([len(SPECIAL_TOKENS), 512, 512])) for _ in range(rng.randrange(4))]
    return tokens


@cache
def _byte_level() -> str:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    _train(tokenizer, list(SPECIAL_TOKENS), pre_tokenizers.ByteLevel.alphabet())
    return tokenizer.to_str()


@cache
def _sentencepiece() -> str:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    _train(tokenizer, [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))], [])
    # The trainer can only reserve the bytes as special tokens, which they are not.
    described = json.loads(tokenizer.to_str())
    described["added_tokens"] = [token for token in described["added_tokens"] if token["content"] in SPECIAL_TOKENS]
    return json.dumps(described)


def _train(tokenizer: Tokenizer, reserved: list[str], alphabet: list[str]) -> None:
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, special_tokens=reserved, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
