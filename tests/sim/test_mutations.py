"""Each fault, put back on purpose, makes a scenario fail."""

import pytest

from pdray.core.abort_watch import AbortWatch
from pdray.core.cache.kv_cache_manager import KVCacheManager
from pdray.core.controller.abort_history import AbortHistory
from pdray.core.node import output_batcher
from pdray.core.node.decode_role import DecodeRole
from pdray.core.node.generation import Stage
from pdray.core.node.handoff_receiver import HandoffReceiver
from pdray.core.node.node import Node
from pdray.core.node.output_batcher import OutputBatcher
from pdray.core.scheduling.prompt import Prompt
from pdray.policies.cadence import PrefillCadence
from pdray.protocol.aborts import BY_A_PAUSE, ON_REQUEST
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.core import test_scheduler
from tests.sim import test_aborts, test_handoff, test_overload, test_pause, test_weights
from tests.sim.stories import assert_random_runs_find, finish_exactly, on_both_transports, submit


def test_first_gate_after_the_queues_is_caught(monkeypatch):
    def turn(self, take_events, now):
        def take_events_and_advance():
            yield from take_events()
            self._role.advance_queues()

        return gated_turn(self, take_events_and_advance, now)

    gated_turn = Node.turn
    monkeypatch.setattr(Node, "turn", turn)
    with pytest.raises(AssertionError, match="behind the pause gate"):
        test_pause.test_nothing_starts_behind_the_gate_and_nothing_moves_after_the_reply("retract", 1)


def test_full_queue_that_skips_the_final_reply_is_caught(monkeypatch):
    monkeypatch.setattr(OutputBatcher, "refuse", lambda self, generation: None)
    with pytest.raises(AssertionError, match="still waiting"):
        test_overload.test_overflow_ends_each_request_with_its_output_or_one_queue_full_error("queue", 4, True)


@on_both_transports
def test_pages_freed_on_a_timeout_are_caught(monkeypatch, transport):
    def supervise(self):
        for attempt, transfer in self._overdue():
            if transfer.sequence is None:
                self._close(attempt)
        return fencing_supervise(self)

    fencing_supervise = HandoffReceiver.supervise
    monkeypatch.setattr(HandoffReceiver, "supervise", supervise)
    with pytest.raises(AssertionError, match="since reused"):
        test_handoff.test_late_write_cannot_reach_another_requests_pages(transport)


def test_hold_after_a_finished_prefill_under_chunked_only_is_caught(monkeypatch):
    def after_step(self, *, prefilled, prompt_unfinished):
        clearing_after_step(self, prefilled=prefilled, prompt_unfinished=True)

    clearing_after_step = PrefillCadence.after_step
    monkeypatch.setattr(PrefillCadence, "after_step", after_step)
    with pytest.raises(AssertionError):
        test_scheduler.test_cadence_spaces_out_prefill(2, True, "c d d F S d")


def test_prefix_cache_that_outlives_its_weights_is_caught(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "set_version", lambda self, version: setattr(self, "version", version))
    hashes = Prompt.hashes
    monkeypatch.setattr(Prompt, "hashes", lambda self, epoch: hashes(self, 0))
    with pytest.raises(AssertionError, match="is wrong"):
        test_weights.test_popular_prefix_does_not_keep_old_kv_after_an_update_in_place(prefill=1)


def test_one_wrong_cell_of_kv_is_caught():
    cluster = Cluster(Setup())
    stream = submit(cluster, 1)
    cluster.run_until(lambda: stream.tokens)
    cluster.nodes["d0"].runners[0].pages[0][3] = (0, 0)
    with pytest.raises(AssertionError, match="is wrong"):
        finish_exactly(cluster, stream)


def _never_log(lost):
    add = AbortHistory.add
    return AbortHistory, "add", lambda self, rid, message: self.last if message == lost else add(self, rid, message)


ABORT_FAULTS = {
    "should have been aborted by a pause": _never_log(BY_A_PAUSE),
    "should have been aborted on request": _never_log(ON_REQUEST),
    "was made after every such call": (AbortWatch, "is_older", lambda self, sample: True),
    "two versions": (DecodeRole, "_let_in", lambda self, generation: self._stages.move(generation, Stage.WAITING)),
}


@pytest.mark.parametrize("symptom", ABORT_FAULTS)
def test_random_runs_find_an_abort_or_a_pause_that_goes_astray(monkeypatch, symptom):
    monkeypatch.setattr(*ABORT_FAULTS[symptom])
    assert_random_runs_find(symptom, monkeypatch, 400)


def test_recompute_that_is_reported_as_one_version_is_caught(monkeypatch):
    monkeypatch.setattr(output_batcher, "clip_spans", lambda spans, end: [spans[-1]._replace(end=end)])
    with pytest.raises(AssertionError, match="is wrong"):
        test_aborts.test_update_in_place_within_a_recompute_is_reported_where_it_fell()
