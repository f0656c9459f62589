"""Reads a model's tokenizer into a form that needs no transformers."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from pdray.protocol.deployment import TokenizerSpec
from pdray.protocol.errors import LaunchError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    "additional_chat_templates/tool_use.jinja",
)


def read_tokenizer(folder: Path, model_type: str) -> tuple[TokenizerSpec | None, int | None]:
    """The tokenizer and its end token, each if there is one."""
    vocabularies = [name for name in _VOCABULARIES if (folder / name).is_file()]
    if not vocabularies:
        return None, None
    try:
        tokenizer = _loader(folder, model_type, vocabularies).from_pretrained(folder, trust_remote_code=False)
        backend, template = tokenizer.backend_tokenizer, tokenizer.chat_template
    except Exception as error:  # the tokenizers library raises bare Exceptions
        reason = str(error)
        if vocabularies == ["tokenizer.model"] and "tiktoken" in reason:  # which transformers tries last
            reason = "tokenizer.model is not a SentencePiece model; put the model's tokenizer.json beside it"
        raise LaunchError(f"cannot read the tokenizer in {folder}: {reason}") from error
    backend.no_truncation()
    backend.no_padding()
    special_tokens = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    templates = template if isinstance(template, dict) else {"default": template}
    spec = TokenizerSpec(backend.to_str(), templates.get("default"), special_tokens, templates.get("tool_use"))
    return spec, tokenizer.eos_token_id


def _loader(folder: Path, model_type: str, vocabularies: list[str]) -> Any:
    """Llama's tokenizers are of two kinds under one label, and some versions of transformers mix them up."""
    label = _read(folder / "tokenizer_config.json").get("tokenizer_class") or model_type
    if label.lower().startswith("llama"):
        if vocabularies == ["tokenizer.model"]:
            return LlamaTokenizer
        if "ByteLevel" in str(_read(folder / "tokenizer.json").get("decoder")):
            return PreTrainedTokenizerFast
    return AutoTokenizer


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
