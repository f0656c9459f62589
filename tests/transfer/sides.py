"""The two ends of a write, for pages and for weights."""

import uuid

import torch

from pdray.protocol.events import Connect
from pdray.protocol.geometry import PoolGeometry
from pdray.protocol.layers import Attention, Block, Mlp
from pdray.protocol.model_spec import ModelSpec
from pdray.protocol.shard import Shard
from pdray.protocol.weight_layout import WeightLayout
from pdray.transfer.addressing import memory_of
from pdray.transfer.agent import Agent
from pdray.transfer.page_transport import PageTransport
from pdray.transfer.tensor_writer import TensorWriter

GEOMETRY = PoolGeometry(num_pages=8, page_bytes=4096, num_scratch_pages=1)
SPEC = ModelSpec(
    architecture="LlamaForCausalLM",
    vocab_size=4096,
    context_length=64,
    eos_token_ids=(),
    checkpoint_dtype="float32",
    hidden_size=64,
    blocks=(Block(Attention(num_heads=4, num_kv_heads=2, head_dim=16), Mlp(size=96)),),
    rms_norm_eps=1e-6,
    tied_embeddings=False,
    rope_frequencies=(1.0,) * 8,
    rope_amplitude=1.0,
)


class Side:
    def __init__(self, geometry=GEOMETRY, *, writes=False):
        self.pool = torch.rand(geometry.total_pages, geometry.page_bytes // 4)
        self.on_progress = lambda event: None
        options = {"loopback": True, "writes": writes, "on_progress": lambda event: self.on_progress(event)}
        self.transport = PageTransport(uuid.uuid4().hex, "cpu", geometry, Shard(), 1, **options)
        self.transport.open(memory_of(self.pool))

    def connect(self, peer):
        return self.transport.connect(Connect(peer)).result(timeout=30)

    def write(self, write):
        return self.transport.write(write).result(timeout=30)


class Receiver:
    def __init__(self):
        self.layout = WeightLayout(SPEC)
        self.buffer = torch.zeros(self.layout.numel)
        self.agent = Agent(uuid.uuid4().hex, loopback=True)
        self.endpoint = self.agent.expose(memory_of(self.buffer))

    def assert_holds(self, weights):
        for name, values in weights.items():
            entry = self.layout.entries[name]
            assert torch.equal(self.buffer[entry.offset : entry.offset + entry.numel], values.flatten()), name


def new_writer():
    return TensorWriter(SPEC, "float32", loopback=True)


def random_weights():
    return {name: torch.rand(shape) for name, shape in WeightLayout(SPEC).shapes.items()}


def patches_of(weights):
    layout = WeightLayout(SPEC)
    return [(name, layout.whole(name), values.reshape(len(values), -1)) for name, values in weights.items()]
