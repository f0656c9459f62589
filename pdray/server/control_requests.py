"""The bodies of the control and weight routes, in SGLang's dialect and vLLM's."""

from typing import Annotated, Literal

from msgspec import Meta

from pdray.client.arguments import version_name
from pdray.client.weight_calls import DEFAULT_GROUP
from pdray.protocol.cluster import PauseMode
from pdray.protocol.sleep import MEMORY, Tag, Tags
from pdray.server.fields import Body
from pdray.server.refused_routes import WAYS_TO_UPDATE

MAX_ABORTED_IDS = 1024  # each is a call to the controller and to every node

_TENSORS = Meta(max_length=1 << 16)
_WHOLE_MODEL = {"selector": ("all", "target")}  # SGLang's other choice is a draft model
_UPDATE_HINTS = ("flush_cache", "torch_empty_cache")
_UPDATE_EQUIVALENTS = dict.fromkeys(("version", "new_version"), "weight_version")


class PauseBody(Body):
    mode: PauseMode = "abort"

    equivalents = {
        "pause_mode": "mode",
        "wait_for_inflight_requests": "the mode 'drain'",
        "clear_cache": "/flush_cache",
    }


class VllmPauseBody(Body):
    mode: Literal["abort", "wait", "keep"] = "abort"
    wait_for_inflight_requests: bool = False
    clear_cache: bool = True

    equivalents = {"pause_mode": "mode"}

    @property
    def our_mode(self) -> PauseMode:
        if self.wait_for_inflight_requests or self.mode == "wait":
            return "drain"
        if self.mode == "keep":  # as vLLM clears its cache, it preempts the requests that it keeps
            return "retract" if self.clear_cache else "in_place"
        return "abort"


class SleepBody(Body):
    level: Annotated[int, Meta(ge=0, le=2)] = 1
    mode: Literal["abort", "wait", "keep"] = "abort"

    equivalents = {"tags": "/release_memory_occupation"}

    @property
    def our_mode(self) -> PauseMode:
        return "abort" if self.mode == "abort" else "drain" if self.mode == "wait" else "in_place"


class WakeBody(Body):
    tags: list[Tag] = []

    lists = ("tags",)


class OccupationBody(Body):
    tags: list[Literal["weights", "kv_cache", "cuda_graph"]] = []

    lists = ("tags",)

    @property
    def our_tags(self) -> Tags:
        """Graphs go with either of the other tags, and come back when a step needs them."""
        return frozenset(tag for tag in MEMORY if tag in self.tags or not self.tags)


class ContinueBody(Body):
    hints = ("torch_empty_cache",)


class FlushBody(Body):
    hints = ("timeout",)  # how long SGLang may wait to be idle; our flush does not need to be


class AbortBody(Body):
    rid: str = ""
    abort_all: bool = False

    hints = ("abort_message",)
    unsupported = ("prefix",)
    equivalents = dict.fromkeys(("request_id", "request_ids", "rids", "prefix"), "one whole rid in each call")


class VllmAbortBody(Body):
    request_ids: Annotated[list[str], Meta(max_length=MAX_ABORTED_IDS)] = []

    lists = ("request_ids",)
    equivalents = dict.fromkeys(("request_id", "rid", "rids"), "request_ids")


class ResetCacheBody(Body):
    reset_running_requests: bool = False

    hints = ("reset_external",)  # the host tier is always emptied too


class _UpdateBody(Body, kw_only=True):
    weight_version: str | int | None = None
    abort_all_requests: bool = False


class FromDiskBody(_UpdateBody):
    model_path: str
    keep_pause: bool = False
    partial: bool = False

    hints = (*_UPDATE_HINTS, "recapture_cuda_graph", "token_step")
    unsupported = ("is_async", "manifest")
    harmless = _WHOLE_MODEL | {"load_format": ("auto", "safetensors")}
    equivalents = _UPDATE_EQUIVALENTS | dict.fromkeys(("path", "weight_dir"), "model_path")


class WeightDirBody(Body):
    weight_dir: str

    unsupported = ("update_info",)  # it announces tensors in vLLM's NCCL group, or holds pickled IPC handles
    equivalents = {"update_info": WAYS_TO_UPDATE, "model_path": "weight_dir"} | dict.fromkeys(
        ("weight_version", "partial"), "it in /update_weights_from_disk"
    )


class BucketBody(_UpdateBody):
    names: Annotated[list[str], _TENSORS]
    dtypes: Annotated[list[str], _TENSORS]
    shapes: Annotated[list[Annotated[list[int], Meta(max_length=5)]], _TENSORS]
    group_name: str = DEFAULT_GROUP
    load_format: str | None = None

    hints = _UPDATE_HINTS
    harmless = _WHOLE_MODEL
    equivalents = _UPDATE_EQUIVALENTS | {"dtype_names": "dtypes", "partial": "it in /end_weight_update"}

    def __post_init__(self) -> None:
        if self.weight_version is not None:
            version_name(self.weight_version)


class BeginBody(Body):
    harmless = _WHOLE_MODEL
    equivalents = dict.fromkeys(("weight_version", "version"), "weight_version in /end_weight_update")


class EndBody(Body):
    weight_version: str | int | None = None
    partial: bool = False

    harmless = _WHOLE_MODEL
    equivalents = _UPDATE_EQUIVALENTS


class GroupNameBody(Body, kw_only=True):
    group_name: str = DEFAULT_GROUP


class GroupBody(GroupNameBody):
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str = "nccl"

    harmless = {"pp_rank": (0,)}


class RenameBody(Body):
    new_version: str | int
    abort_all_requests: bool = True

    equivalents = dict.fromkeys(("version", "weight_version"), "new_version")


class CheckBody(Body):
    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"
    allow_quant_error: bool = False

    unsupported = ("skip_tensor_list", "names")
    harmless = _WHOLE_MODEL
