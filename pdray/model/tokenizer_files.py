"""Reads a model's tokenizer into a form that needs no transformers."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.errors import LaunchError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)


def read_tokenizer(folder: Path, model_type: str) -> tuple[TokenizerSpec | None, int | None]:
    """The tokenizer and its end token, each if there is one."""
    vocabularies = [name for name in _VOCABULARIES if (folder / name).is_file()]
    if not vocabularies:
        return None, None
    try:
        loader: Any = PreTrainedTokenizerFast if _is_mislabelled(folder, model_type) else AutoTokenizer
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        backend, template = tokenizer.backend_tokenizer, tokenizer.chat_template
    except Exception as error:  # the tokenizers library raises bare Exceptions
        reason = str(error)
        if vocabularies == ["tokenizer.model"] and "tiktoken" in reason:  # which transformers tries last
            reason = "tokenizer.model is not a SentencePiece model; put the model's tokenizer.json beside it"
        raise LaunchError(f"cannot read the tokenizer in {folder}: {reason}") from error
    backend.no_truncation()
    backend.no_padding()
    special_tokens = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    template = template.get("default") if isinstance(template, dict) else template
    return TokenizerSpec(backend.to_str(), template, special_tokens), tokenizer.eos_token_id


def _is_mislabelled(folder: Path, model_type: str) -> bool:
    """Llama's tokenizer class puts SentencePiece's rules in place of a byte-level file's own, and loses the spaces."""
    label = _read(folder / "tokenizer_config.json").get("tokenizer_class") or model_type
    return label.lower().startswith("llama") and "ByteLevel" in str(_read(folder / "tokenizer.json").get("decoder"))


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
