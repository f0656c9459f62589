"""What a handle remembers of the update that it is staging, whose later buckets and commit must go the same way."""

import threading

from pdray.protocol.updates import JointCall


class OwnUpdate:
    def __init__(self) -> None:
        self.is_alone = False  # it has staged weights under its own name
        self.joint: JointCall | None = None  # the last call in which it staged some with a trainer's other ranks
        self.ranks: list[int] = []  # those that made that call
        self.lock = threading.Lock()  # held while tensors are sent

    def end(self) -> JointCall | None:
        """Forgets it, and returns what was `joint`."""
        joint, self.joint, self.is_alone = self.joint, None, False
        return joint
