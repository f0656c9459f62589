"""Every metric that an engine exports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pdray.protocol.cluster import PAUSE_MODES, Role
from pdray.protocol.sleep import TAGS

Kind = Literal["counter", "gauge", "histogram"]

NO_NODE = "none"
"""The `node` of a request that ended before any node had it, or whose node has been removed and forgotten."""

QUEUES: Mapping[Role, tuple[str, ...]] = {
    "decode": ("unsent", "held", "waiting", "prealloc", "transfer", "running", "moving", "quarantine"),
    "prefill": ("bootstrap", "running", "inflight"),
}

_SECONDS = (*(round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)), 1000.0, 3600.0)
_SIZES = tuple(2.0**power for power in range(18))
_ALL: tuple[Role, ...] = ("prefill", "decode")
_DECODE: tuple[Role, ...] = ("decode",)
_PREFILL: tuple[Role, ...] = ("prefill",)

METRICS: dict[str, "Metric"] = {}


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Kind
    help: str
    roles: tuple[Role, ...] = ()  # of the nodes that have it; none if it is the whole cluster's
    label: str | None = None  # beside `node` and `role`
    values: tuple[str, ...] = ("",)  # all that the label can take
    buckets: tuple[float, ...] = ()

    def values_for(self, role: Role | None) -> tuple[str, ...]:
        return QUEUES[role] if role and self.label == "queue" else self.values


def _add(
    name: str,
    kind: Kind,
    help: str,
    roles: tuple[Role, ...] = (),
    buckets: tuple[float, ...] = (),
    **labelled: tuple[str, ...],
) -> Metric:
    label, values = labelled.popitem() if labelled else (None, ("",))
    metric = METRICS[f"pdray_{name}"] = Metric(f"pdray_{name}", kind, help, roles, label, values, buckets)
    return metric


# Clients count these, so they are what callers received, whatever became of the nodes.
REQUESTS = _add(
    "requests_total",
    "counter",
    "Samples that have ended, by how.",
    _DECODE,
    outcome=("stop", "length", "abort", "cancelled", "refused", "error"),
)
PROMPT_TOKENS = _add("prompt_tokens_total", "counter", "Prompt tokens of the samples that returned a result.", _DECODE)
CACHED_TOKENS = _add("cached_tokens_total", "counter", "Those prompt tokens that came from a prefix cache.", _DECODE)
GENERATED_TOKENS = _add("generated_tokens_total", "counter", "Tokens delivered to callers.", _DECODE)
REQUEST_TIME = _add(
    "request_seconds", "histogram", "From a call to its sample's result, as the caller saw it.", _DECODE, _SECONDS
)
VERSIONS = _add(
    "request_weight_versions",
    "histogram",
    "Weight versions that made one sample's tokens.",
    _DECODE,
    (1.0, 2.0, 3.0, 4.0, 8.0, 16.0),
)
RETRIES = _add("retries_total", "counter", "Samples sent again after this node refused them.", _DECODE)
FAILOVERS = _add("failovers_total", "counter", "Samples sent on after this node was lost with them.", _DECODE)
MOVES = _add("moves_total", "counter", "Samples moved from this node to one that had more room.", _DECODE)
COUNTED_BY_CLIENTS = frozenset(METRICS)

# Nodes measure these.
QUEUEING = _add(
    "queueing_seconds",
    "histogram",
    "From the arrival of a sample, or of a prefill job, until it has a slot and pages.",
    _ALL,
    _SECONDS,
)
FIRST_TOKEN = _add(
    "first_token_seconds", "histogram", "From a sample's arrival at its node to its first token.", _DECODE, _SECONDS
)
TOKEN_GAP = _add("token_gap_seconds", "histogram", "Between two tokens of one sample.", _DECODE, _SECONDS)
QUEUE_DEPTH = _add("queue_depth", "gauge", "Entries in each queue.", _ALL, queue=())
QUEUE_AGE = _add(
    "queue_oldest_seconds", "gauge", "How long each queue's oldest entry has been in it; 0 if empty.", _ALL, queue=()
)
BATCH_SEQUENCES = _add("batch_sequences", "histogram", "Sequences in one step.", _ALL, _SIZES[:13])
BATCH_TOKENS = _add("batch_tokens", "histogram", "Tokens computed in one step.", _ALL, _SIZES)
STEP_TIME = _add(
    "step_seconds",
    "histogram",
    "Time of one step, by whether it carried any prefill.",
    _ALL,
    _SECONDS,
    step=("decode", "prefill"),
)
CADENCE_HOLDS = _add("cadence_holds_total", "counter", "Steps in which the cadence held a prompt back.", _DECODE)
DRAFTS = _add(
    "draft_tokens_total",
    "counter",
    "Tokens that speculation guessed and a step verified.",
    _DECODE,
    outcome=("accepted", "rejected"),
)
PREEMPTIONS = _add("preemptions_total", "counter", "Samples that gave up their pages to others.", _DECODE)
REFUSALS = _add("refusals_total", "counter", "Samples turned away because the node's queue was full.", _DECODE)
HANDOFF_RETRIES = _add("handoff_retries_total", "counter", "Handoffs that failed, and were begun again.", _DECODE)

PAGES = _add(
    "kv_pages", "gauge", "Pages of the KV pool, by state.", _ALL, state=("free", "cached", "in_use", "quarantined")
)
HOST_PAGES = _add("host_cached_pages", "gauge", "Pages cached in the host tier.", _ALL)
STATES = _add("recurrent_states", "gauge", "Recurrent states, by use.", _ALL, use=("free", "cached", "in_use", "host"))
HOST_COPIES = _add(
    "host_copied_pages_total",
    "counter",
    "Pages saved to the host tier, or loaded from it.",
    _ALL,
    direction=("saved", "loaded"),
)
TRANSFER_BYTES = _add(
    "transfer_bytes_total", "counter", "KV that a prefill node has sent, or a decode node has received.", _ALL
)
TRANSFER_TIME = _add("transfer_seconds", "histogram", "Time of one write of KV pages.", _PREFILL, _SECONDS)
TRANSFER_ERRORS = _add(
    "transfer_errors_total",
    "counter",
    "Links that did not come up, writes that failed, and handoffs whose writes would not end.",
    _PREFILL,
    cause=("connect", "write", "stall"),
)

# The controller keeps the rest.
GATE = _add("gate", "gauge", "1 for the state that the gate is in.", state=("open", "draining", *PAUSE_MODES))
PAUSE_AGE = _add("pause_seconds", "gauge", "How long the gate has been shut, a drain included; 0 if open or asleep.")
PAUSED_TIME = _add(
    "paused_seconds_total", "counter", "Time for which the gate has been shut, with drains and without sleep."
)
PAUSES = _add("pauses_total", "counter", "Times that the gate has shut, for a caller or for an update.")
ASLEEP = _add("asleep", "gauge", "1 for each part of the engine that sleeps.", tag=TAGS)
ASLEEP_TIME = _add("asleep_seconds_total", "counter", "Time for which any part has slept.")
WEIGHTS_DROPPED = _add("weights_dropped", "gauge", "1 while the engine has no weights, and waits for a full update.")
SLEEP_CALL_TIME = _add(
    "sleep_call_seconds", "histogram", "Time of one call to sleep or wake.", buckets=_SECONDS, call=("sleep", "wake")
)
SLEEP_FAILURES = _add("sleep_failures_total", "counter", "Calls to sleep or wake that failed.", call=("sleep", "wake"))
UPDATES = _add(
    "updates_total", "counter", "Weight updates that have ended, by how.", outcome=("committed", "discarded")
)
UPDATE_TIME = _add(
    "update_seconds",
    "histogram",
    "Time of each phase of a committed update.",
    buckets=_SECONDS,
    phase=("stage", "check", "pause", "commit", "resume"),
)
COMMITTED_EPOCH = _add("committed_epoch", "gauge", "The epoch of the committed weights. Each commit raises it by 1.")
WEIGHT_EPOCH = _add("weight_epoch", "gauge", "The epoch of the weights that a node holds; -1 if it has none.", _ALL)

HEALTHY = _add("healthy", "gauge", "1 if the engine can serve requests.")
NODE_HEALTHY = _add("node_healthy", "gauge", "1 if a node serves, and is neither silent nor stalled.", _ALL)
NODE_NUMBER = _add("node_number", "gauge", "The number in the node's name, as logs and `/nodes` give it.", _ALL)
NODE_RESTARTS = _add("node_restarts_total", "counter", "Times that a node's process has been replaced.", _ALL)
RESTARTS = _add(
    "restarts_total",
    "counter",
    "Times that another actor's process has been replaced.",
    actor=("controller", "gateway"),
)
STALENESS = _add("staleness_seconds", "gauge", "Age of all other figures. It grows while the controller is stopped.")
