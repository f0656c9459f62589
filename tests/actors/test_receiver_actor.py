import os
from unittest import mock

import pytest

from pdray.actors.weights import receiver
from pdray.actors.weights.groups import ReceiverActor


@pytest.mark.parametrize(("users", "expected"), [({}, "0"), ({"NCCL_CUMEM_ENABLE": "1"}, "1")])
def test_nccl_starts_with_sglangs_allocator_unless_the_user_chose(users, expected):
    seen = {}
    with (
        mock.patch.dict(os.environ, users | {"NCCL_SOCKET_IFNAME": "eth1"}, clear=True),
        mock.patch.object(receiver, "Receiver") as made,
    ):
        made.return_value.join = lambda: seen.update(os.environ)
        ReceiverActor().join(None, None, "3")
    assert seen == {"NCCL_CUMEM_ENABLE": expected, "NCCL_SOCKET_IFNAME": "eth1", "CUDA_VISIBLE_DEVICES": "3"}
