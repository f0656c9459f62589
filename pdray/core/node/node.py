"""A node's state machine: the one loop, with its pause gate."""

from collections.abc import Callable, Iterable
from typing import Any

from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.node.context import Context, NodeConfig
from pdray.core.node.decode_role import DecodeRole
from pdray.core.node.prefill_role import PrefillRole
from pdray.core.scheduling.scheduler import Scheduler
from pdray.policies.cadence import PrefillCadence
from pdray.policies.health import has_runnable_work
from pdray.protocol.cluster import PAUSE_MODES, ClusterState, Counters, Endpoint, Status
from pdray.protocol.events import CommitWeights, Effect, Event, Fenced, Note, Staged, StepEnded, WeightsInstalled
from pdray.protocol.requests import Version


class Node:
    """Events go in and effects come out. A driver, real or simulated, supplies the rest."""

    def __init__(self, config: NodeConfig, endpoint: Endpoint, now: float) -> None:
        self._context = Context(config, endpoint, now=now)
        geometry, self._version = config.geometry, Version()
        self._caches = [KVCacheManager(geometry.num_pages, geometry.num_host_pages) for _ in range(config.num_lanes)]
        chunked_only = config.interval_chunked_only and config.num_lanes == 1
        self._scheduler = Scheduler[Any](
            self._caches,
            max_sequences=config.max_sequences,
            chunk_tokens=config.chunk_tokens,
            cadence=PrefillCadence(config.prefill_decode_interval, chunked_only),
        )
        self._role = (DecodeRole if config.role == "decode" else PrefillRole)(self._context, self._scheduler)
        self._has_weights = self._is_member = self._committing = False
        self._staged_update: str | None = None
        self._pause_applied = False
        self._stalled_for = 0.0

    def turn(self, take_events: Callable[[], Iterable[Event]], now: float) -> list[Effect]:
        """Only advancing the queues and launching a step start anything, and the gate stands before each."""
        context, elapsed = self._context, now - self._context.now
        if self._gate_is_open:
            context.unpaused_time += elapsed
        context.now = now

        self._settle(take_events())
        if self._gate_is_open:
            self._role.advance_queues()
        self._role.limit_queue()
        self._settle(take_events())
        if self._gate_is_open:
            self._launch_step()

        runnable = has_runnable_work(
            gate_is_open=self._gate_is_open,
            num_admitted=self._role.num_admitted,
            waits_for_peer=self._role.waits_for_peer,
        )
        idle = not (context.effects or self._scheduler.num_steps_in_flight)
        self._stalled_for = self._stalled_for + min(elapsed, 1.0) if runnable and idle else 0.0
        effects, context.effects = context.effects, []
        return effects

    def status(self) -> Status:
        context, role = self._context, self._role
        quiet = self._pause_applied and not role.has_writes
        leaving = context.config.id.name in context.cluster_state.leaving
        stalled = self._stalled_for > context.config.stall_timeout
        return Status(
            state="joining" if not self._is_member else "draining" if leaving else "serving",
            error="it has work that could run, and does not" if stalled else None,
            serial=context.cluster_state.serial,
            version=self._version if self._has_weights else None,
            staged_update=self._staged_update,
            endpoint=context.endpoint,
            quiet=quiet,
            drained=context.cluster_state.gate == "draining" and not role.num_admitted,
            open_handoffs=role.open_handoffs if quiet else 0,
            stuck_writers=role.stuck_writers,
        )

    def counters(self) -> Counters:
        role, sends = self._role, self._context.config.role == "prefill"
        return Counters(
            steps=self._scheduler.num_steps,
            pages_in_use=sum(cache.pool.num_in_use for cache in self._caches),
            pages_total=sum(cache.pool.num_pages for cache in self._caches),
            kv_bytes_sent=role.kv_bytes if sends else 0,
            kv_bytes_received=0 if sends else role.kv_bytes,
            preemptions=role.num_preemptions,
            refusals=role.num_refusals,
            failed_handoffs=role.num_failed_handoffs,
            load=role.load,
            queues=role.queues,
            oldest_since=self._context.journal.oldest_since,
            cadence_holds=self._scheduler.num_cadence_holds,
            pages_cached=sum(cache.pool.num_cached for cache in self._caches),
            host_pages_cached=sum(cache.host.pool.num_cached for cache in self._caches),
            host_pages_saved=sum(cache.host.num_saved for cache in self._caches),
            host_pages_loaded=sum(cache.host.num_loaded for cache in self._caches),
            pages_quarantined=role.num_quarantined_pages,
        )

    def take_notes(self) -> list[Note]:
        return self._context.journal.take_notes()

    @property
    def _gate_is_open(self) -> bool:
        cluster_state = self._context.cluster_state
        return self._is_member and cluster_state.gate not in PAUSE_MODES and self._version == cluster_state.version

    def _settle(self, events: Iterable[Event]) -> None:
        """Takes in what has happened. This is never gated, or a pause would strand it."""
        for event in events:
            self._handle(event)
        self._role.supervise()
        if self._scheduler.num_steps_in_flight:
            return
        cluster_state = self._context.cluster_state
        if cluster_state.gate in PAUSE_MODES and not self._pause_applied:
            self._role.on_pause()
            self._pause_applied = True
        if self._staged_update == cluster_state.update_id and not self._committing:
            self._committing = True
            self._context.effects.append(CommitWeights(cluster_state.version))

    def _handle(self, event: Event) -> None:
        match event:
            case StepEnded():
                for progress in self._scheduler.finish_step(event):
                    self._role.on_progress(progress)
            case ClusterState():
                self._obey(event)
            case Staged(update_id):
                self._staged_update = update_id
            case WeightsInstalled(version):
                self._install(version)
            case Fenced(endpoint):
                self._context.endpoint = endpoint
                self._role.handle(event)
            case _:
                self._role.handle(event)

    def _obey(self, cluster_state: ClusterState) -> None:
        context, previous = self._context, self._context.cluster_state
        if cluster_state.serial <= previous.serial:
            return
        context.cluster_state = cluster_state
        self._is_member = any(member.id == context.config.id for member in cluster_state.members)
        self._pause_applied = False
        if cluster_state.num_flushes != previous.num_flushes:
            for cache in self._caches:
                cache.flush()
        if self._has_weights and cluster_state.version.epoch == self._version.epoch:
            self._set_version(cluster_state.version)  # at most a new name
        self._role.on_cluster_state()

    def _install(self, version: Version) -> None:
        self._set_version(version)
        self._has_weights = True
        # A join uses the staging buffer too, so whatever was staged is gone either way.
        self._committing, self._staged_update = False, None

    def _set_version(self, version: Version) -> None:
        self._version = version
        for cache in self._caches:
            cache.set_version(version)

    def _launch_step(self) -> None:
        if self._scheduler.num_steps_in_flight < self._context.config.max_steps_in_flight and (
            step := self._scheduler.plan_step(self._role.preempt)
        ):
            self._context.effects.append(step)
