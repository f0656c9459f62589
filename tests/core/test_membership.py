"""Who is evicted, and who gives a joiner its weights."""

from pdray.core.controller.coordinator import Coordinator, Join
from pdray.core.controller.membership import Membership
from pdray.protocol.cluster import ClusterState, Endpoint, Member, NodeId, NodeResources, Report, Status
from pdray.protocol.requests import Version

ENDPOINT = Endpoint("agent", 0, b"", 0, "cpu", 0, 0, 0, "machine", False)
P, D = NodeId("p", 5), NodeId("d", 6)
ROLES = {"p": "prefill", "d": "decode"}
NODE_RESOURCES = {name: NodeResources(role) for name, role in ROLES.items()}
TRAINED = Version(1, "trained")


def report(node, state="serving", version=TRAINED, **status):
    return Report(node, ROLES[node.name], Status(state, version=version, endpoint=ENDPOINT, **status))


def test_stuck_writer_is_spared_if_it_is_the_last_sound_holder():
    membership = Membership(ROLES, timeout=8)
    membership.on_report(report(P))
    membership.on_report(report(D, version=Version(), stuck_writers=frozenset([P])))
    members = tuple(Member(node, ROLES[node.name], ENDPOINT) for node in (P, D))
    cluster_state = membership.review(ClusterState(members=members, version=TRAINED, update_id="1", launched=True))
    assert cluster_state.is_evicted(D) and not cluster_state.is_evicted(P)


def test_new_controller_does_not_take_an_eviction_back():
    membership = Membership(ROLES, timeout=8)
    membership.records["p"].gone = True
    assert membership.review(ClusterState(evicted={"p": 5}, launched=True)).is_evicted(P)


def test_update_before_every_node_has_served_is_not_undone_by_the_launch_checkpoint():
    coordinator = Coordinator(ROLES, NODE_RESOURCES, term=2, node_timeout=8)
    for name in ROLES:
        coordinator.recall(
            name, ClusterState(serial=(1, 1), node_resources=NODE_RESOURCES, version=TRAINED, update_id="1")
        )
    effects = []
    for _ in range(3):
        coordinator.membership.on_report(report(D, serial=coordinator.cluster_state.serial))
        coordinator.membership.on_report(report(P, "joining", version=None, serial=coordinator.cluster_state.serial))
        effects += coordinator.advance(0.1)
    assert effects == [Join(P, D, TRAINED)]
