"""Runs first in each Python on the test's hosts, so that Ray finds its address by the route to the head.

By default it looks up the route to a public DNS server.
"""

import os

from ray._private import services

_facing = services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = lambda address=None: _facing(address or f"{os.environ['HEAD']}:6379")
