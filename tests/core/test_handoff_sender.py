from pdray.protocol.events import LinkMoved
from pdray.sim.cluster import Cluster
from pdray.sim.setup import HANDOFF, Setup
from tests.sim.stories import finish_exactly, stall_a_write


def test_a_write_that_keeps_moving_may_outlast_the_write_timeout():
    cluster = Cluster(Setup(transport="tcp"))
    stream, write = stall_a_write(cluster, 1)
    (link,) = cluster.world.fabric.busy_links
    for _ in range(4):
        cluster.run_for(HANDOFF.write_timeout / 2)
        link.writer.report(LinkMoved(write.caught.agent))
    write.release()
    finish_exactly(cluster, stream)
    assert cluster.nodes["d0"].counters.failed_handoffs == 0
    assert cluster.nodes["d0"].counters.kv_bytes_received > 0
    cluster.check_ending()
