"""The waits and counts that a node's state machine gives out."""

from pdray.core.node.journal import Journal
from pdray.metrics.catalogue import QUEUES
from pdray.protocol.events import Waits
from pdray.sim.cluster import Cluster
from pdray.sim.setup import Setup
from tests.sim.stories import finish_exactly, stall_a_write, submit


def test_a_preempted_sequence_queues_once_and_its_wait_shows_as_a_token_gap():
    journal = Journal()
    journal.move("a", "waiting", 1)
    journal.move("b", "waiting", 2)
    journal.admit("a", 3)
    journal.move("a", "running", 3)
    journal.sample("a", 5)
    assert journal.oldest_since == {"waiting": 2, "running": 3}

    journal.move("a", "waiting", 6)
    assert journal.oldest_since == {"waiting": 2}
    journal.move("b", None, 7)
    assert journal.oldest_since == {"waiting": 6}
    journal.admit("a", 10)
    journal.sample("a", 12)
    assert journal.take_notes() == [Waits(admission=[2], first_token=[4], next_token=[7])]
    assert journal.take_notes() == [Waits()]


def test_the_catalogue_names_every_queue():
    assert {node.role: set(node.counters.queues) for node in Cluster(Setup()).nodes.values()} == {
        role: set(queues) for role, queues in QUEUES.items()
    }


def test_the_pages_of_an_abandoned_write_count_as_quarantined_until_it_settles():
    cluster = Cluster(Setup())
    stream, _ = stall_a_write(cluster, 0, 40)
    cluster.client.abort(stream)
    cluster.run_until(lambda: cluster.nodes["d0"].counters.pages_quarantined == 3, within=1)
    cluster.run_until(lambda: not cluster.nodes["d0"].counters.pages_in_use)
    assert cluster.nodes["d0"].counters.pages_quarantined == 0


def test_only_steps_that_keep_a_prompt_waiting_count_as_cadence_holds():
    cluster = Cluster(Setup(prefill=0, prefill_decode_interval=3))
    running = submit(cluster, 0, 4, 60)
    cluster.run_until(lambda: len(running.tokens) > 5)
    finish_exactly(cluster, running, submit(cluster, 1, 80))  # three chunks
    assert cluster.nodes["d0"].counters.cadence_holds == 2 * 3
