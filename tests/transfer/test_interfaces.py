import os
from unittest import mock

import pytest

from pdray.transfer import interfaces


@pytest.mark.parametrize(
    ("address", "before", "after"),
    [
        ("127.0.0.1", {}, {"UCX_NET_DEVICES": "lo,mlx5_0:1,mlx5_1:2", "GLOO_SOCKET_IFNAME": "lo"}),
        ("127.0.0.1", {"UCX_NET_DEVICES": "all"}, {"UCX_NET_DEVICES": "all", "GLOO_SOCKET_IFNAME": "lo"}),
        ("192.0.2.1", {}, {}),
    ],
)
def test_rays_interface_is_used_beside_rdma_unless_the_user_chose(address, before, after, tmp_path, monkeypatch):
    for port in "mlx5_0/ports/1", "mlx5_1/ports/2":
        (tmp_path / port).mkdir(parents=True)
    monkeypatch.setattr(interfaces, "_RDMA_DEVICES", tmp_path)
    with mock.patch.dict(os.environ, before, clear=True):
        interfaces.prefer_interface_of(address)
        assert dict(os.environ) == after
