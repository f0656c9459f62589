"""The one record of settings behind flags, the settings file and `launch`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import yaml
from msgspec import Meta, Struct

from pdray.protocol.errors import SettingsError, quote
from pdray.protocol.geometry import PAGE_TOKENS, Device, DType
from pdray.protocol.setting_hints import unknown_setting
from pdray.protocol.shard import Shard

_Key = Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
_Ranks = Annotated[int, Meta(ge=1, le=64)]
_LABEL = r"[A-Za-z0-9][\w./-]* *= *[\w.-]+"
_AMOUNT = r"(?!(CPU|GPU|memory|object_store_memory|bundle) *=)\w[\w.:/-]* *= *(?=[0.]*[1-9])[0-9]{1,9}(\.[0-9]{1,4})?"
_Labels = Annotated[str, Meta(pattern=rf"\A{_LABEL}( *, *{_LABEL})*\Z")]
_Amounts = Annotated[str, Meta(pattern=rf"\A{_AMOUNT}( *, *{_AMOUNT})*\Z")]
_HOST = r"([\w.-]+|\[[0-9A-Fa-f:.]+\])"
_Hosts = Annotated[str, Meta(pattern=rf"\A{_HOST}( *, *{_HOST})*\Z")]
_GPU = r"([\w.:-]+:)?([0-9]{1,4}|GPU-[0-9A-Fa-f-]+)"
_Gpus = Annotated[str, Meta(pattern=rf"\A{_GPU}( *, *{_GPU})*\Z")]
ToolFormatName = Literal["hermes", "qwen3_xml", "llama3"]
_SECRETS = ("api_key", "admin_key")


class Demand(Struct, frozen=True):
    """What one node asks of its host."""

    num_ranks: int = 1
    labels: tuple[tuple[str, str], ...] = ()
    resources: tuple[tuple[str, float], ...] = ()


class Settings(Struct, frozen=True, kw_only=True):
    model: Annotated[str, Meta(min_length=1, description="a model on the Hugging Face Hub, or a folder")]
    revision: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="the branch, tag or commit of a model on the Hub; by default main"),
    ] = None
    weight_version: Annotated[
        str, Meta(max_length=1024, description="the name of the weights that are served at launch")
    ] = "default"
    context_length: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="the most tokens in a prompt and its output; by default, and at most, the model's own"),
    ] = None
    prefill: Annotated[int, Meta(ge=0, le=1024, description="prefill nodes; 0 is an ordinary engine")] = 1
    decode: Annotated[int, Meta(ge=1, le=1024, description="decode nodes")] = 1
    host: Annotated[str, Meta(min_length=1, description="the address on which HTTP is served")] = "127.0.0.1"
    port: Annotated[
        Annotated[int, Meta(ge=0, le=65535)] | None,
        Meta(description="the HTTP port, 30000 for `pdray serve`; 0 picks a free one"),
    ] = None
    device: Annotated[
        Device | Literal["auto"], Meta(description="auto, cpu or cuda; CUDA_VISIBLE_DEVICES chooses among GPUs")
    ] = "auto"
    dtype: Annotated[DType | Literal["auto"], Meta(description="auto, float32, bfloat16 or float16")] = "auto"
    logits_dtype: Annotated[
        DType | Literal["auto"],
        Meta(description="auto, float32, bfloat16 or float16; auto is float32 on a GPU, and dtype on a CPU"),
    ] = "auto"
    quantization: Annotated[
        Literal["fp8"] | None,
        Meta(description="only fp8, which holds a 16- or 32-bit model's matrices in FP8; by default as in its config"),
    ] = None
    deterministic: Annotated[
        bool, Meta(description="a prompt and a seed give the same bits, whatever the batch or the cache; it is slower")
    ] = False
    speculation: Annotated[
        bool, Meta(description="guess tokens from a sample's own text and its group's, and verify several in a step")
    ] = False
    kv_tokens: Annotated[
        Annotated[int, Meta(ge=PAGE_TOKENS)] | None,
        Meta(description="tokens in the KV pool of each node, or data-parallel rank; by default, what memory allows"),
    ] = None
    host_cache_tokens: Annotated[
        int, Meta(ge=0, description="tokens of KV that each pool also keeps in host memory; 0 is off")
    ] = 0
    recurrent_states: Annotated[
        Annotated[int, Meta(ge=2, le=1 << 20)] | None,
        Meta(description="states in each pool, for a model with recurrent layers; by default two for each sample"),
    ] = None
    host_cache_states: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 20)] | None,
        Meta(description="such states that each pool keeps in host memory; by default half as many bytes as its KV"),
    ] = None
    tp: Annotated[_Ranks, Meta(description="tensor-parallel ranks in each node")] = 1
    prefill_tp: Annotated[_Ranks | None, Meta(description="overrides tp for prefill nodes")] = None
    decode_tp: Annotated[_Ranks | None, Meta(description="overrides tp for decode nodes")] = None
    dp_attention: Annotated[
        _Ranks, Meta(description="ranks in each node, each with its own requests and a part of the experts")
    ] = 1
    address: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="an existing Ray cluster; by default a private one is started"),
    ] = None
    gpus: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 17)] | None,
        Meta(description="the most GPUs that the launch takes, if nodes are to share them"),
    ] = None
    gpu_ids: Annotated[
        _Gpus | None,
        Meta(description="GPUs to share with a trainer, unreserved, as 0,1 on this host or as address:0,address:1"),
    ] = None
    memory_fraction: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="the share of each GPU's memory for the nodes on it; by default 90% of what is free"),
    ] = None
    start_asleep: Annotated[bool, Meta(description="take no memory for weights or KV until the first wake")] = False
    load_weights: Annotated[
        bool, Meta(description="read the checkpoint's weights; if false, requests wait for a full update")
    ] = True
    park_weights: Annotated[
        bool, Meta(description="/release_memory_occupation keeps the weights in host memory, and does not drop them")
    ] = False
    enable_lora: Annotated[
        bool, Meta(description="set host memory aside for the base of an adapter, which otherwise needs it to be free")
    ] = False
    prefill_labels: Annotated[
        _Labels | None, Meta(description="Ray labels of the hosts for prefill nodes, as key=value,key=value")
    ] = None
    decode_labels: Annotated[
        _Labels | None, Meta(description="Ray labels of the hosts for decode nodes, as key=value,key=value")
    ] = None
    prefill_resources: Annotated[
        _Amounts | None, Meta(description="custom Ray resources that each prefill node takes, as name=1,name=0.5")
    ] = None
    decode_resources: Annotated[
        _Amounts | None, Meta(description="custom Ray resources that each decode node takes, as name=1,name=0.5")
    ] = None
    name: Annotated[
        Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z")] | None,
        Meta(description="the name by which `connect` finds this engine: letters, digits, '_', '.' and '-'"),
    ] = None
    served_model_name: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="the model's name in OpenAI's routes; by default MODEL"),
    ] = None
    chat_template: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="a file with a Jinja chat template; by default the model's own"),
    ] = None
    tool_format: Annotated[
        ToolFormatName | None,
        Meta(
            description="how the model writes tool calls: hermes, qwen3_xml or llama3; by default as its template does"
        ),
    ] = None
    separate_reasoning: Annotated[
        bool, Meta(description="move reasoning to reasoning_content in every chat, and not only in those with tools")
    ] = False
    return_sampling_mask: Annotated[
        bool,
        Meta(
            description="on vLLM's and OpenAI's routes, take logprobs after top-k and top-p, and return what they kept"
        ),
    ] = False
    episode_ttl: Annotated[
        float, Meta(gt=0, le=1e7, description="seconds for which an episode is kept after its last use")
    ] = 14400.0
    episode_kv_versions: Annotated[
        int, Meta(ge=0, le=1024, description="in_place updates across which an episode keeps its own KV; 0 is off")
    ] = 0
    api_key: Annotated[_Key | None, Meta(description="guards generation; also read from PDRAY_API_KEY")] = None
    admin_key: Annotated[
        _Key | None, Meta(description="guards control and weight routes; also read from PDRAY_ADMIN_KEY")
    ] = None
    trusted_network: Annotated[
        bool, Meta(description="everyone who can reach the host may use the engine, so it needs no key beyond loopback")
    ] = False
    allowed_hosts: Annotated[
        _Hosts | None,
        Meta(description="more names by which an engine with no API key is reached, as name,name with no ports"),
    ] = None
    gateways: Annotated[int, Meta(ge=1, le=64, description="processes that serve HTTP, all on the one port")] = 1
    chunk_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=1 << 17)] | None,
        Meta(description="prompt tokens in one step; by default 8192 on a GPU, else 2048 (512 on prefill nodes)"),
    ] = None
    max_running_requests: Annotated[
        int, Meta(ge=1, le=4096, description="samples that one node, or data-parallel rank, runs at once")
    ] = 256
    max_queued_requests: Annotated[
        int, Meta(ge=1, description="samples that may wait in the whole cluster; more are refused")
    ] = 4096
    prefill_decode_interval: Annotated[
        int, Meta(ge=0, description="decode-only steps after each step that carries prefill")
    ] = 0
    interval_chunked_only: Annotated[
        bool, Meta(description="hold prefill back only after a step that left a prompt unfinished")
    ] = False
    handoff_credits: Annotated[
        int, Meta(ge=1, description="handoffs that one decode node may have open at one prefill node")
    ] = 32
    min_handoff_tokens: Annotated[int, Meta(ge=1, description="a decode node computes a shorter cache miss itself")] = (
        64
    )
    overlap: Annotated[bool | None, Meta(description="plan the next step while one runs; by default only on a GPU")] = (
        None
    )
    node_timeout: Annotated[
        float, Meta(ge=2, le=3600, description="seconds of silence after which a node is replaced")
    ] = 8.0

    def shards(self, role: Literal["prefill", "decode"]) -> list[Shard]:
        """One for each rank of a node."""
        tp = (self.prefill_tp if role == "prefill" else self.decode_tp) or self.tp
        num_ranks = max(tp, self.dp_attention)
        return [Shard(rank, num_ranks, self.dp_attention > 1) for rank in range(num_ranks)]

    def demand(self, role: Literal["prefill", "decode"]) -> Demand:
        labels = self.prefill_labels if role == "prefill" else self.decode_labels
        resources = self.prefill_resources if role == "prefill" else self.decode_resources
        amounts = tuple((name, float(amount)) for name, amount in _pairs(resources))
        return Demand(len(self.shards(role)), _pairs(labels), amounts)


def _pairs(text: str | None) -> tuple[tuple[str, str], ...]:
    items = [item.partition("=") for item in text.replace(" ", "").split(",")] if text else []
    return tuple(sorted((key, value) for key, _, value in items))


_FORMAT = (
    "It must be UTF-8 lines of the form 'key: value', with a space after the colon, "
    "and no tabs, non-breaking spaces or code fences."
)
_FIELDS = {field.name: field for field in msgspec.structs.fields(Settings)}


def describe_setting(name: str) -> str:
    return str(_FIELDS[name].type.__metadata__[0].description)


def is_switch(name: str) -> bool:
    return _FIELDS[name].type.__origin__ in (bool, bool | None)


def make_settings(
    values: Mapping[str, object], file: str | os.PathLike[str] | None = None, *, needs_model: bool = True
) -> Settings:
    """Checks a file's values, and then those that override it. Numbers may be text, and None is not a value."""
    checked: dict[str, Any] = {} if needs_model else {"model": ""}
    environment = {name: os.environ.get(f"PDRAY_{name.upper()}") or None for name in _SECRETS}
    for name, value in [*(_read_file(file) if file is not None else {}).items(), *environment.items(), *values.items()]:
        if name not in _FIELDS:
            raise SettingsError(unknown_setting(name, _FIELDS))
        if value is None:
            continue
        try:
            checked[name] = msgspec.convert(_plain(name, value), _FIELDS[name].type, strict=False)
        except msgspec.ValidationError as error:
            if name in _SECRETS:
                raise SettingsError(f"{name} must be text, of printable ASCII with no spaces") from None
            reason = "it has the wrong form" if "matching regex" in str(error) else error
            raise SettingsError(f"{name} cannot be {quote(value)}: {reason} ({describe_setting(name)})") from None
    if "model" not in checked:
        raise SettingsError("no model was given; name one on the Hugging Face Hub, or a folder")
    settings = Settings(**checked)
    _check_together(settings)
    return settings


def _plain(name: str, value: object) -> object:
    """What a trainer has at hand, as the built-in type that a flag would give."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name in (
        "dtype",
        "logits_dtype",
        "device",
    ):  # torch's objects, told by their text, as clients do not import torch
        return str(value).removeprefix("torch.")
    if name == "gpu_ids":
        return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
    return str(value) if name == "weight_version" and type(value) is int else value


def _check_together(settings: Settings) -> None:
    if settings.host_cache_states and not settings.host_cache_tokens:
        raise SettingsError("host_cache_states needs host_cache_tokens: a state is of no use without its KV")
    for name in ("tp", "prefill_tp", "decode_tp"):
        if settings.dp_attention > 1 and (ranks := getattr(settings, name) or 1) > 1:
            raise SettingsError(
                f"dp_attention cannot be combined with {name}: it sets the number of ranks itself. For what SGLang "
                f"calls --tp {ranks} --dp {ranks} --enable-dp-attention, use --dp-attention {ranks} alone"
            )
    prefill_tp, decode_tp = (len(settings.shards(role)) for role in ("prefill", "decode"))
    if settings.deterministic and prefill_tp != decode_tp:
        raise SettingsError(
            f"deterministic needs prefill_tp and decode_tp to be equal, but they are {prefill_tp} and {decode_tp}: "
            "either role may compute a prompt, and another number of ranks rounds it differently; set only tp"
        )
    for name in ("prefill_labels", "decode_labels", "prefill_resources", "decode_resources"):
        pairs = _pairs(getattr(settings, name))
        if len(dict(pairs)) < len(pairs):
            raise SettingsError(f"{name} cannot be {quote(getattr(settings, name))}: it has a key twice")


def _read_file(path: str | os.PathLike[str]) -> dict[str, object]:
    """Reads `key: value` lines. Values stay text, as flags do, so YAML never takes `010` for 8."""
    try:
        with Path(path).expanduser().open("rb") as file:
            document = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise SettingsError(f"cannot read the settings file: {error}") from None
    except yaml.YAMLError as error:
        raise SettingsError(f"cannot read the settings file: {error}\n{_FORMAT}") from None
    if document is None or document.tag.endswith(":null"):
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise SettingsError(f"cannot read {path}. {_FORMAT}")

    values: dict[str, object] = {}
    for key, value in document.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).strip().lstrip("-").replace("-", "_")
        if name not in _FIELDS:
            raise SettingsError(f"{where}: {unknown_setting(name, _FIELDS)}")
        if name in values:
            raise SettingsError(f"{where}: {name} is set twice")
        if not isinstance(value, yaml.ScalarNode):
            raise SettingsError(f"{where}: {name} takes a single value")
        text = value.value.strip()
        if is_switch(name):
            text = yaml.SafeLoader.bool_values.get(text.lower(), text)
        values[name] = None if value.tag.endswith(":null") else text
    return values
