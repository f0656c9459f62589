"""What was decided at launch, for nodes and clients to read."""

from msgspec import Struct

from pdray.protocol.cluster import NodeResources, Role
from pdray.protocol.geometry import Device, DType, default_logits_dtype
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.settings import Settings, ToolFormatName

NAMESPACE = "pdray"
CONTROLLER = "controller"
GATEWAY = "gateway"
EPISODES = "episodes"  # only an engine that serves HTTP has this actor
LAUNCHER = "launcher"  # only a detached engine has this actor


def actor_name(engine: str, part: str) -> str:
    return f"{engine}/{part}"


def gateway_parts(settings: Settings) -> list[str]:
    return [GATEWAY, *(f"{GATEWAY}-{number}" for number in range(1, settings.gateways))]


class TokenizerSpec(Struct, frozen=True):
    json: str  # as the tokenizers library saves itself
    chat_template: str | None
    special_tokens: dict[str, str]  # by role, such as `bos_token`
    tool_chat_template: str | None = None  # takes its place when there are tools
    tool_format: ToolFormatName | None = None  # if the template is not to decide it


class Survey(Struct, frozen=True):
    """What a node found where Ray placed it."""

    ray_node: str
    gpu: str | None
    cores: int
    memory_bytes: int  # free on its GPU, or on its host
    host_memory_bytes: int
    native_bfloat16: bool
    followers: tuple["Survey", ...] = ()  # those of its further ranks
    added_niceness: int = 0  # what Ray added, and the node could not undo
    total_memory_bytes: int = 0  # of its GPU, or of its host
    device_kind: str = ""  # devices of two kinds may round differently

    @property
    def ranks(self) -> tuple["Survey", ...]:
        return self, *self.followers


class Deployment(Struct, frozen=True):
    name: str
    settings: Settings
    spec: ModelSpec
    checkpoint: str
    device: Device
    dtype: DType
    loopback: bool  # the cluster was made for one host, so the engine stays on it and listens nowhere else
    node_resources: dict[str, NodeResources]  # at launch
    url: str | None
    warnings: tuple[str, ...] = ()  # what slows or impairs the engine, and only its user can change

    @property
    def served_name(self) -> str:
        return self.settings.served_model_name or self.settings.model

    @property
    def logits_dtype(self) -> DType:
        given = self.settings.logits_dtype
        return default_logits_dtype(self.device, self.dtype) if given == "auto" else given

    def chunk_tokens(self, role: Role) -> int:
        """A CPU prefill node's are small, as the last chunk's write overlaps nothing and may fault pages in."""
        return self.settings.chunk_tokens or (8192 if self.device == "cuda" else 512 if role == "prefill" else 2048)

    @property
    def overlap(self) -> bool:
        return self.device == "cuda" if self.settings.overlap is None else self.settings.overlap


class EngineInfo(Struct, frozen=True):
    deployment: Deployment
    pool_tokens: int
