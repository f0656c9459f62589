"""What a client does when a node no longer holds its requests."""

from pdray.core.dispatcher import Dispatcher
from pdray.protocol.cluster import NodeId, View
from pdray.protocol.plan import Sampling
from pdray.protocol.requests import Output, Request, StartAfresh, StepTokens, Version

NODE = NodeId("d0", 1)


def test_request_is_resumed_under_a_new_key_and_late_output_for_the_old_one_is_dropped():
    dispatcher = Dispatcher("client", now=0)
    dispatcher.on_view(View(decode_nodes=(NODE,)), now=0)
    dispatcher.submit([("owner", Request([1], Sampling(), max_new_tokens=9))], now=0)
    _, first = dispatcher.mail.pop()
    dispatcher.on_replies([Output(first.key, Version(), [2, 3])])

    dispatcher.on_node_lost(NODE)
    _, second = dispatcher.mail.pop()
    assert (second.resumed, second.moved) == ((2, 3), True)
    dispatcher.on_replies([Output(first.key, Version(), [4]), Output(second.key, Version(), [5])])
    assert [output.token_ids for _, output in dispatcher.outputs] == [[2, 3], [5]]


def test_a_lease_may_run_out_any_number_of_times():
    dispatcher = Dispatcher("client", now=0)
    dispatcher.on_view(View(decode_nodes=(NODE,)), now=0)
    dispatcher.submit([("owner", Request([1], Sampling(), max_new_tokens=9))], now=0)
    _, submit = dispatcher.mail.pop()
    for token in range(5):
        dispatcher.on_replies([StepTokens("client", Version(), [submit.key.number - 1, submit.key.number], [9, token])])
        dispatcher.on_lease_expired(NODE)
        ((_, first), (_, submit)), dispatcher.mail = dispatcher.mail, []
        assert (type(first), submit.resumed, submit.moved) == (StartAfresh, tuple(range(token + 1)), True)
    assert [output.owners for output in dispatcher.outputs] == [[None, "owner"]] * 5
    assert not any(move.previous or move.cause == "lost" for move in dispatcher.moves)
