"""Chooses the network devices through which this process reaches other hosts."""

import os
from pathlib import Path

import psutil

_RDMA_DEVICES = Path("/sys/class/infiniband")


def prefer_interface_of(address: str) -> None:
    """Left alone, UCX also offers interfaces that no peer can reach, such as `docker0`, and gloo trusts the host name.

    Whatever the user has set stands.
    """
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            rdma_ports = [f"{port.parents[1].name}:{port.name}" for port in sorted(_RDMA_DEVICES.glob("*/ports/*"))]
            os.environ.setdefault("UCX_NET_DEVICES", ",".join([interface, *rdma_ports]))
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
