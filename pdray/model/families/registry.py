"""The families that pdray serves."""

from pdray.model.families.base import FamilyConfig
from pdray.model.families.llama import LlamaConfig
from pdray.model.families.qwen2 import Qwen2Config
from pdray.model.families.qwen3 import Qwen3Config, Qwen3MoeConfig
from pdray.model.families.qwen3_5 import Qwen3_5Config, Qwen3_5MoeConfig
from pdray.model.families.qwen3_next import Qwen3NextConfig
from pdray.model.families.smollm3 import SmolLM3Config

FAMILIES: tuple[type[FamilyConfig], ...] = (
    LlamaConfig,
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
    Qwen3_5Config,
    Qwen3_5MoeConfig,
    Qwen3NextConfig,
    SmolLM3Config,
)
