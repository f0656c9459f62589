"""Who is evicted, and who gives a joiner its weights."""

from msgspec.structs import replace

from pdray.core.controller.controller import Controller
from pdray.protocol.cluster import ClusterState, Endpoint, Member, NodeId, NodeResources, Report, Status
from pdray.protocol.requests import Version

ENDPOINT = Endpoint("agent", 0, b"", 0, "cpu", 0, 0, 0, "machine", False)
P, D = NodeId("p", 5), NodeId("d", 6)
ROLES = {"p": "prefill", "d": "decode"}
NODE_RESOURCES = {name: NodeResources(role) for name, role in ROLES.items()}
TRAINED = Version(1, "trained")


def report(node, state="serving", version=TRAINED, **status):
    return Report(node, ROLES[node.name], Status(state, version=version, endpoint=ENDPOINT, **status))


def controller_with(state, *reports):
    controller = Controller(ROLES, replace(state, node_resources=NODE_RESOURCES), {}, term=2, node_timeout=8)
    for each in reports:
        controller.recall(each.id.name, ClusterState())
        controller.on_report(each)
    return controller


def test_stuck_writer_is_spared_if_it_is_the_last_sound_holder():
    members = tuple(Member(node, ROLES[node.name], ENDPOINT) for node in (P, D))
    state = ClusterState(members=members, version=TRAINED, update_id="1", launched=True)
    controller = controller_with(state, report(P), report(D, version=Version(), stuck_writers=frozenset([P])))
    controller.advance(0.1)
    assert not controller.state.is_evicted(P)


def test_new_controller_does_not_take_an_eviction_back():
    controller = controller_with(ClusterState(evicted={"p": 5}, launched=True), report(D, version=Version()))
    controller.on_gone("p")
    controller.advance(0.1)
    assert controller.recovered and controller.state.is_evicted(P)


def test_update_before_every_node_has_served_is_not_undone_by_the_launch_checkpoint():
    controller = controller_with(ClusterState(serial=(1, 1), version=TRAINED, update_id="1"))
    tasks = []
    for _ in range(8):
        for each in report(D), report(P, "joining", version=None):
            controller.recall(each.id.name, ClusterState())
            controller.on_report(replace(each, status=replace(each.status, serial=controller.state.serial)))
        for number, node, task in controller.advance(0.1):
            tasks.append((node, task.method.__name__))
            controller.on_reply(number, [ENDPOINT])
    assert tasks == [(P, "open"), (P, "admit"), (D, "send_to"), (P, "install_from_peer")]
