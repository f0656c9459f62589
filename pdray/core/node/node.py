"""A node's state machine: the one loop, with its pause gate."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from pdray.core.cache.hybrid_cache_manager import HybridCacheManager
from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.node.context import Context, NodeConfig
from pdray.core.node.decode_role import DecodeRole
from pdray.core.node.prefill_role import PrefillRole
from pdray.core.node.residency import Residency
from pdray.core.node.role import NodeRole, Paused
from pdray.core.scheduling.drafter import Drafter
from pdray.core.scheduling.scheduler import Scheduler
from pdray.policies.admission import LookUpBudget
from pdray.policies.cadence import PrefillCadence
from pdray.policies.health import has_runnable_work
from pdray.protocol.cluster import PAUSE_MODES, ClusterState, Counters, Endpoint, Status
from pdray.protocol.events import (
    CommitWeights,
    Disconnect,
    Effect,
    Event,
    Fenced,
    MemorySet,
    Note,
    Staged,
    WeightsInstalled,
)
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.plan import DraftLimits
from pdray.protocol.requests import Version
from pdray.protocol.sleep import NOTHING, Tags


class Node:
    """Events go in and effects come out. A driver, real or simulated, supplies the rest."""

    def __init__(self, config: NodeConfig, endpoint: Endpoint, now: float, released: Tags = NOTHING) -> None:
        self._context = Context(config, endpoint, has_memory=not released, now=now)
        self._residency = Residency(released)
        geometry = config.geometry
        manager = HybridCacheManager if geometry.num_states else KVCacheManager
        sizes = geometry.num_pages, geometry.num_host_pages, geometry.num_states, geometry.num_host_states
        self._caches = [manager(*sizes, config.episode_kv_versions) for _ in range(config.num_dp_ranks)]
        chunked_only = config.interval_chunked_only and config.num_dp_ranks == 1
        self._scheduler = Scheduler[Any](
            self._caches,
            max_sequences=config.max_sequences,
            chunk_tokens=config.chunk_tokens,
            cadence=PrefillCadence(config.prefill_decode_interval, chunked_only),
            look_ups=LookUpBudget(config.look_up_tokens_per_turn),
            pages_per_state=max(1, geometry.state_bytes // geometry.page_bytes),
            drafter=_drafter_for(config),
        )
        self._role: NodeRole = (DecodeRole if config.role == "decode" else PrefillRole)(self._context, self._scheduler)
        self._has_weights = self._committing = False
        self._staged_update: str | None = None
        self._pause_applied = self._is_disconnecting = False
        self._stalled_for = 0.0

    def turn(self, take_events: Callable[[], Iterable[Event]], now: float) -> list[Effect]:
        """Only advancing the queues and launching a step start anything, and the gate stands before each."""
        context, elapsed = self._context, now - self._context.now
        if context.gate_is_open:
            context.unpaused_time += elapsed
        context.now = now
        self._scheduler.look_ups.begin_turn()

        self._take_in(take_events())
        if context.gate_is_open:
            self._role.advance_queues()
        self._take_in(take_events())
        if context.gate_is_open:
            self._launch_step()

        activity = self._role.activity()
        runnable = has_runnable_work(
            gate_is_open=context.gate_is_open,
            num_admitted=activity.num_admitted,
            waits_for_peer=activity.waits_for_peer,
        )
        idle = not (context.effects or self._scheduler.num_steps_in_flight or self.was_cut_short)
        self._stalled_for = self._stalled_for + min(elapsed, 1.0) if runnable and idle else 0.0
        effects, context.effects = context.effects, []
        self._is_disconnecting = any(isinstance(effect, Disconnect) for effect in effects)
        return effects

    @property
    def was_cut_short(self) -> bool:
        """The last turn left work for the next, which should not wait for an event."""
        return self._scheduler.look_ups.ran_out

    def status(self) -> Status:
        context, activity = self._context, self._role.activity()
        quiet = self._pause_applied and not activity.has_writes
        leaving = context.config.id.name in context.cluster_state.leaving
        stalled = self._stalled_for > context.config.stall_timeout
        return Status(
            state="joining" if not context.is_member else "draining" if leaving else "serving",
            error="it has work that could run, and does not"
            if stalled
            else self._residency.fault(context.cluster_state),
            serial=context.cluster_state.serial,
            version=context.version if self._has_weights else None,
            staged_update=self._staged_update,
            endpoint=context.endpoint,
            quiet=quiet,
            drained=context.cluster_state.gate == "draining" and not activity.num_admitted,
            open_handoffs=activity.open_handoffs if quiet else 0,
            stuck_writers=activity.stuck_writers,
            has_links=activity.has_links or self._is_disconnecting,  # a status is reported before the effects happen
            released=self._residency.released,
            memory_error=self._residency.error_under(context.cluster_state),
        )

    def counters(self) -> Counters:
        counters = self._role.counters()
        return replace(
            counters,
            steps=self._scheduler.num_steps,
            cadence_holds=self._scheduler.num_cadence_holds,
            drafts_accepted=self._scheduler.num_drafts_accepted,
            drafts_rejected=self._scheduler.num_drafts - self._scheduler.num_drafts_accepted,
            oldest_since=counters.oldest_since | self._context.journal.oldest_since,
            pages_in_use=sum(cache.pool.num_in_use for cache in self._caches),
            pages_total=sum(cache.pool.num_pages for cache in self._caches),
            pages_cached=sum(cache.pool.num_cached for cache in self._caches),
            host_pages_cached=sum(cache.host.pool.num_cached for cache in self._caches),
            host_pages_saved=sum(cache.host.num_saved for cache in self._caches),
            host_pages_loaded=sum(cache.host.num_loaded for cache in self._caches),
            states_in_use=sum(cache.states.num_in_use for cache in self._caches),
            states_total=sum(cache.states.num_pages for cache in self._caches),
            states_cached=sum(cache.states.num_cached for cache in self._caches),
            host_states_cached=sum(cache.host_states.pool.num_cached for cache in self._caches),
            host_states_saved=sum(cache.host_states.num_saved for cache in self._caches),
            host_states_loaded=sum(cache.host_states.num_loaded for cache in self._caches),
        )

    def take_notes(self) -> list[Note]:
        return self._context.journal.take_notes()

    def _take_in(self, events: Iterable[Event]) -> None:
        """This is never gated, or a pause would strand what has already happened."""
        for event in events:
            self._handle(event)
        self._role.supervise()
        if self._scheduler.num_steps_in_flight:
            return
        cluster_state = self._context.cluster_state
        if cluster_state.gate in PAUSE_MODES and not self._pause_applied:
            self._role.handle(Paused(cluster_state.gate))
            self._pause_applied = True
            if cluster_state.gate != "in_place":
                self._forget_episodes()
        if self._committing or self._residency.released is None:
            return
        if self._staged_update == cluster_state.update_id:
            self._committing = True
            self._context.effects.append(CommitWeights(cluster_state.version))
        elif self._residency.must_change(cluster_state, has_weights=self._has_weights) and self._may_change_memory():
            self._context.has_memory = False
            self._context.effects.append(self._residency.begin_change(cluster_state))

    def _may_change_memory(self) -> bool:
        state = self._context.cluster_state
        if state.resources_of(self._context.config.id) is None:
            return False  # this state is older than the one that the node was built for
        # The controller's barrier has seen to this, unless the node was evicted and has yet to be killed.
        is_pool_used = self._role.activity().has_links or any(cache.pool.num_in_use for cache in self._caches)
        return not (is_pool_used and "kv_cache" in state.released)

    def _handle(self, event: Event) -> None:
        match event:
            case ClusterState():
                self._obey(event)
            case Staged(update_id):
                self._staged_update = update_id
            case WeightsInstalled(version):
                self._install(version)
            case MemorySet():
                self._on_memory_set(event)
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
        context.is_member = any(member.id == context.config.id for member in cluster_state.members)
        self._pause_applied = False
        if cluster_state.num_flushes != previous.num_flushes:
            for cache in self._caches:
                cache.flush()
        if self._has_weights and cluster_state.version.epoch == context.version.epoch:
            self._set_version(cluster_state.version)  # at most a new name
        self._role.handle(cluster_state)

    def _on_memory_set(self, event: MemorySet) -> None:
        context = self._context
        self._residency.end_change(event)
        self._has_weights &= not event.dropped_weights
        context.has_memory = not event.released
        if event.endpoint != context.endpoint:
            context.endpoint = event.endpoint
            for cache in self._caches:
                cache.forget_device()

    def _install(self, version: Version) -> None:
        if self._context.cluster_state.gate != "in_place" or version.epoch != self._context.version.epoch + 1:
            self._forget_episodes()  # it has missed a pause, whose mode it cannot know
        self._set_version(version)
        self._has_weights = True
        # A join uses the staging buffer too, so whatever was staged is gone either way.
        self._committing, self._staged_update = False, None

    def _forget_episodes(self) -> None:
        """An episode keeps its KV only where a running request would."""
        for cache in self._caches:
            cache.episodes.clear()

    def _set_version(self, version: Version) -> None:
        self._context.version = version
        for cache in self._caches:
            cache.set_version(version)

    def _launch_step(self) -> None:
        if self._scheduler.num_steps_in_flight < self._context.config.max_steps_in_flight and (
            step := self._role.plan_step()
        ):
            self._context.effects.append(step)


def _drafter_for(config: NodeConfig) -> Drafter | None:
    if not (config.speculation and config.role == "decode"):
        return None
    limits = DraftLimits.of(config.max_sequences, is_recurrent=bool(config.geometry.num_states))
    pool_tokens = config.geometry.num_pages * PAGE_TOKENS
    return Drafter(limits, free_rows=config.free_rows, num_ranks=config.num_dp_ranks, pool_tokens=pool_tokens)
