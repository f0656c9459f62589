"""The parts of an engine that can be put to sleep, under vLLM's names."""

from typing import Literal

Tag = Literal["weights", "kv_cache", "scheduling"]
Tags = frozenset[Tag]

NOTHING: Tags = frozenset()
MEMORY: Tags = frozenset(("weights", "kv_cache"))
SCHEDULING: Tags = frozenset(("scheduling",))
"""Level 0, which frees nothing. Any wake ends it."""

TAGS: tuple[Tag, ...] = ("weights", "kv_cache", "scheduling")

Dropping = Literal["no", "yes", "unless_asleep"]
"""Whether a sleep drops the weights or parks them. SGLang passes over a tag that it has already released."""
