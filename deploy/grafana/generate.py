"""Writes the dashboards' JSON: `python deploy/grafana/generate.py`."""

import json
from collections.abc import Callable
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, LegendDisplayMode, LegendPlacement, StackingMode
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableOption, VariableRefresh

FOLDER = Path(__file__).parent / "dashboards"
SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

Queries = dict[str, str]  # by legend


def engine(name: str, *matchers: str) -> str:
    return name + "{" + ", ".join(['instance="$instance"', *matchers]) + "}"


def nodes(name: str, *matchers: str) -> str:
    return engine(name, 'node=~"$node"', *matchers)


def total(expression: str, by: str = "") -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def rate(series: str, by: str = "") -> str:
    return total(f"rate({series}[$__rate_interval])", by)


def increase(series: str, by: str = "") -> str:
    return total(f"increase({series}[$__rate_interval])", by)


def mean(histogram: str, by: str = "", select: Callable[[str], str] = nodes) -> str:
    return f"{rate(select(f'{histogram}_sum'), by)} / {rate(select(f'{histogram}_count'), by)}"


def quantile(share: float, histogram: str, *by: str) -> str:
    return f"histogram_quantile({share}, {rate(nodes(f'{histogram}_bucket'), ', '.join(['le', *by]))})"


def quantiles(histogram: str) -> Queries:
    return {f"p{percent}": quantile(percent / 100, histogram) for percent in (50, 90, 99)}


def oldest(*matchers: str) -> str:
    return f"max by (queue) ({nodes('pdray_queue_oldest_seconds', *matchers)})"


def panel(title: str, unit: str, how_to_read: str, queries: Queries, *, stacked: bool = False) -> timeseries.Panel:
    legend = common.VizLegendOptions().show_legend(True)
    built = timeseries.Panel().title(title).description(how_to_read).unit(unit).datasource(SOURCE).span(8).height(8)
    built.legend(legend.display_mode(LegendDisplayMode.LIST).placement(LegendPlacement.BOTTOM)).axis_soft_min(0)
    if stacked:
        built.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(40)
    for letter, (name, query) in zip("ABCDEF", queries.items(), strict=False):
        built.with_target(prometheus.Dataquery().ref_id(letter).datasource(SOURCE).expr(query).legend_format(name))
    return built


def token_rates() -> timeseries.Panel:
    return panel(
        "Tokens",
        "cps",
        "Generated tokens are the throughput. If they sag, the panels below say where the time went.",
        {kind: rate(nodes(f"pdray_{kind}_tokens_total")) for kind in ("generated", "prompt", "cached")},
    )


def queue_depths() -> timeseries.Panel:
    return panel(
        "Where samples are",
        "short",
        "Only running ones make tokens. Held: a pause. Waiting: slots or pages. Prealloc or transfer: prefill nodes. "
        "Unsent: room in the queues, for which they wait in their client.",
        {"{{queue}}": total(nodes("pdray_queue_depth", 'role="decode"', 'queue!="quarantine"'), "queue")},
        stacked=True,
    )


def batch_sizes() -> timeseries.Panel:
    return panel(
        "Sequences in a step",
        "short",
        "The mean. Small batches with empty queues are a lack of work, as in a rollout's long tail.",
        {"{{node}}": mean("pdray_batch_sequences", "node")},
    )


def step_times() -> timeseries.Panel:
    return panel(
        "Step time",
        "s",
        "The mean. Look for a node that is slower than its peers, and for prefill steps on a decode node.",
        {"{{node}} {{step}}": mean("pdray_step_seconds", "node, step")},
    )


def pool_use() -> timeseries.Panel:
    held = total(nodes("pdray_kv_pages", 'state=~"in_use|quarantined"'), "node")
    return panel(
        "KV pool in use",
        "percentunit",
        "Near 100%, new samples wait and the newest running ones are preempted. Cached pages count as free.",
        {"{{node}}": f"{held} / {total(nodes('pdray_kv_pages'), 'node')}"},
    )


def cache_hits() -> timeseries.Panel:
    return panel(
        "Prompt tokens found cached",
        "percentunit",
        "A group of n samples should approach (n - 1) / n. Every update empties the cache.",
        {"cached": f"{rate(nodes('pdray_cached_tokens_total'))} / {rate(nodes('pdray_prompt_tokens_total'))}"},
    )


def setbacks() -> timeseries.Panel:
    names = "preemptions", "refusals", "retries", "moves", "handoff_retries", "failovers"
    return panel(
        "Setbacks",
        "ops",
        "Preemptions: too few pages. Refusals and retries: a full queue. Moves: uneven nodes. "
        "The other two: a bad link or a lost node.",
        {name.replace("_", " "): rate(nodes(f"pdray_{name}_total")) for name in names},
    )


def health() -> timeseries.Panel:
    return panel(
        "Health",
        "bool_yes_no",
        "A node drops while it is starting, silent or stalled. The engine serves while any decode node does.",
        {"engine": engine("pdray_healthy"), "{{node}}": nodes("pdray_node_healthy")},
    )


SERVING = {
    "Requests": [
        panel(
            "Samples by outcome",
            "reqps",
            "Stop and length are successes. Refused is overload, and cancelled is a caller that left.",
            {"{{outcome}}": rate(nodes("pdray_requests_total"), "outcome")},
            stacked=True,
        ),
        token_rates(),
        panel(
            "Whole request",
            "s",
            "As callers saw it, pauses and failovers included. It grows with the length of the output.",
            quantiles("pdray_request_seconds"),
        ),
        panel(
            "Queueing",
            "s",
            "The 90th percentile of the wait for a slot and pages. The role that waits longer needs more nodes.",
            {"{{role}}": quantile(0.9, "pdray_queueing_seconds", "role")},
        ),
        panel(
            "First token",
            "s",
            "Queueing, prefill and the handoff together. If queueing is low, prompts are long or the link is slow.",
            quantiles("pdray_first_token_seconds"),
        ),
        panel(
            "Token gap",
            "s",
            "The median is one decode step. A far higher p99 is prefill on a decode node, preemption or a pause.",
            quantiles("pdray_token_gap_seconds"),
        ),
    ],
    "Queues": [
        queue_depths(),
        panel(
            "Handoff queues",
            "short",
            "A handoff passes prealloc, then bootstrap and inflight while in transfer. The first to grow is short.",
            {"{{queue}}": total(nodes("pdray_queue_depth", 'queue=~"prealloc|transfer|bootstrap|inflight"'), "queue")},
        ),
        panel(
            "Oldest in each queue",
            "s",
            "A line that climbs by a second each second, outside a pause, is an entry that is stuck.",
            {"{{queue}}": oldest('queue!="running"')},
        ),
    ],
    "Steps": [
        batch_sizes(),
        panel(
            "Tokens in a step",
            "short",
            "The mean. A prefill node that stays at chunk_tokens is saturated.",
            {"{{node}}": mean("pdray_batch_tokens", "node")},
        ),
        step_times(),
        panel(
            "Time in steps",
            "percentunit",
            "A node well under 100% while its queues hold work is waiting for another node, or for the host.",
            {"{{node}}": rate(nodes("pdray_step_seconds_sum"), "node")},
        ),
        panel(
            "Cadence holds",
            "ops",
            "Steps that left a prompt waiting, by prefill_decode_interval. They buy even gaps with later first tokens.",
            {"{{node}}": rate(nodes("pdray_cadence_holds_total"), "node")},
        ),
        panel(
            "Draft tokens",
            "ops",
            "With speculation. Each accepted one spares its sample a step. Few are tried while the batch is full.",
            {"{{outcome}}": rate(nodes("pdray_draft_tokens_total"), "outcome")},
            stacked=True,
        ),
        setbacks(),
    ],
    "KV": [
        panel(
            "Pages",
            "short",
            "Cached pages are given up on demand. Quarantined ones await a writer, and should last only seconds.",
            {"{{state}}": total(nodes("pdray_kv_pages"), "state")},
            stacked=True,
        ),
        pool_use(),
        cache_hits(),
        panel(
            "Transfer rate",
            "Bps",
            "Prefill nodes send and decode nodes receive. Any excess that is sent belongs to handoffs that failed.",
            {"{{node}}": rate(nodes("pdray_transfer_bytes_total"), "node")},
        ),
        panel(
            "Time of one write",
            "s",
            "It should be well under a prefill step, which it overlaps. If not, see which transport UCX chose.",
            quantiles("pdray_transfer_seconds"),
        ),
        panel(
            "Transfer errors",
            "short",
            "A few go with the loss of a node. Steady ones are a fault in the network.",
            {"{{cause}}": increase(nodes("pdray_transfer_errors_total"), "cause")},
        ),
        panel(
            "Pages in the host tier",
            "short",
            "Zero unless host_cache_tokens is set. Once the line is flat, the tier is full and evicts.",
            {"{{node}}": nodes("pdray_host_cached_pages")},
        ),
        panel(
            "Recurrent states",
            "short",
            "Zero unless the model has recurrent layers. Requests wait once three quarters of the pool's are in use.",
            {"{{use}}": total(nodes("pdray_recurrent_states"), "use")},
        ),
        panel(
            "Host tier copies",
            "cps",
            "Pages a second. Each load spares a recompute; saves without loads mean that the tier is not helping.",
            {"{{direction}}": rate(nodes("pdray_host_copied_pages_total"), "direction")},
        ),
    ],
    "Health": [
        health(),
        panel(
            "Restarts",
            "short",
            "Since launch. Each step up is a process that died, or was replaced for silence; the log says which.",
            {"{{node}}": nodes("pdray_node_restarts_total"), "{{actor}}": engine("pdray_restarts_total")},
        ),
        panel(
            "Age of these figures",
            "s",
            "Normally under 2 s. If it climbs, the controller has stopped and the other panels are frozen.",
            {"age": engine("pdray_staleness_seconds")},
        ),
    ],
}

RL_LOOP = {
    "Why is this rollout slow?": [
        token_rates(),
        panel(
            "Share of time paused",
            "percentunit",
            "Nothing is generated in this share, unless it is a drain. Staging weights before the pause shrinks it.",
            {"paused": rate(engine("pdray_paused_seconds_total"))},
        ),
        queue_depths(),
        batch_sizes(),
        step_times(),
        panel(
            "Stragglers",
            "s",
            "A rollout ends with its slowest sample. Compare the longest that is running with those that have ended. "
            "A retract pause or a preemption restarts a running sample's clock.",
            {
                "longest running": oldest('role="decode"', 'queue="running"'),
                "median ended": quantile(0.5, "pdray_request_seconds"),
            },
        ),
        pool_use(),
        cache_hits(),
        setbacks(),
    ],
    "Pauses and updates": [
        panel(
            "Gate",
            "bool_yes_no",
            "Open, draining, or paused in the mode shown. A pause that falls between two scrapes is not seen here.",
            {"{{state}}": engine("pdray_gate")},
            stacked=True,
        ),
        panel(
            "Length of pauses",
            "s",
            "A current pause that keeps climbing is a trainer that has not called continue_generation.",
            {
                "current": engine("pdray_pause_seconds"),
                "mean since launch": f"{engine('pdray_paused_seconds_total')} / {engine('pdray_pauses_total')}",
            },
        ),
        panel(
            "Update time by phase",
            "s",
            "The mean. Stage and check run beside generation, unless the trainer pauses first. The rest stop it.",
            {"{{phase}}": mean("pdray_update_seconds", "phase", engine)},
        ),
        panel(
            "Updates",
            "short",
            "Since launch. A discarded update changed no node, and its caller was told why, or had replaced it.",
            {"{{outcome}}": engine("pdray_updates_total")},
        ),
    ],
    "Sleep": [
        panel(
            "Asleep",
            "bool_yes_no",
            "What the trainer has been given. Requests wait while any tag sleeps, or the weights are dropped.",
            {"{{tag}}": engine("pdray_asleep"), "weights dropped": engine("pdray_weights_dropped")},
            stacked=True,
        ),
        panel(
            "Share of time asleep",
            "percentunit",
            "The trainer's turn on the GPUs, with the update. It is not counted as a pause.",
            {"asleep": rate(engine("pdray_asleep_seconds_total"))},
        ),
        panel(
            "Time to sleep and wake",
            "s",
            "The mean of one call. A sleep includes its pause, and the first wake may compile kernels.",
            {"{{call}}": mean("pdray_sleep_call_seconds", "call", engine)},
        ),
        panel(
            "Failed sleeps and wakes",
            "short",
            "Since launch. A wake usually fails because the trainer has not given its memory back.",
            {"{{call}}": engine("pdray_sleep_failures_total")},
        ),
    ],
    "Versions": [
        panel(
            "Weight epoch",
            "none",
            "All lines should rise together. A node at -1 has no weights yet, and serves nothing.",
            {"committed": engine("pdray_committed_epoch"), "{{node}}": nodes("pdray_weight_epoch")},
        ),
        panel(
            "Versions in a sample",
            "short",
            "The mean. At 1, each sample came from one policy; above it, samples run on through updates.",
            {"versions": mean("pdray_request_weight_versions")},
        ),
        health(),
    ],
}


def marks(name: str, colour: str, counter: str) -> dashboard.AnnotationQuery:
    """Made from a counter, so that an event between two scrapes is marked too."""
    built = dashboard.AnnotationQuery().name(name).title_format(name).datasource(SOURCE).icon_color(colour)
    return built.enable(True).step("5s").expr(f"{counter} - {counter} offset $__interval > 0")


def choice(name: str, label: str, query: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).label(label).datasource(SOURCE).query(query)
    return variable.refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)


def render(uid: str, title: str, rows: dict[str, list[timeseries.Panel]]) -> str:
    node = choice("node", "Node", f"label_values({engine('pdray_node_restarts_total')}, node)")
    board = (
        dashboard.Dashboard(title)
        .uid(uid)
        .tags(["pdray"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(choice("instance", "Engine", "label_values(pdray_healthy, instance)"))
        .with_variable(
            node.multi(True).include_all(True).all_value(".*").current(VariableOption(True, "All", "$__all"))
        )
        .annotation(marks("Pause", "orange", engine("pdray_paused_seconds_total")))
        .annotation(marks("Update", "blue", engine("pdray_updates_total", 'outcome="committed"')))
    )
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading))
        for each in panels:
            board.with_panel(each)
    built = board.build()
    for number, each in enumerate(built.panels, start=1):
        each.id_val = number
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


def dashboards() -> dict[str, str]:
    """By file name."""
    return {
        "serving.json": render("pdray-serving", "pdray: serving", SERVING),
        "rl-loop.json": render("pdray-rl-loop", "pdray: RL loop", RL_LOOP),
    }


if __name__ == "__main__":
    for name, text in dashboards().items():
        (FOLDER / name).write_text(text)
