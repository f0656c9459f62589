"""When a decode node turns to a prefill node, and how long it waits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HandoffPolicy:
    min_tokens: int = 64
    max_local_tokens: int = 512  # of a turn that is kept here to spare a prefill node the turns before it
    max_attempts: int = 2
    credits: int = 32  # jobs that one decode node may have open at one prefill node
    silence_timeout: float = 120.0  # unpaused seconds in which a prefill node settles none of those jobs
    write_timeout: float = 10.0  # seconds in which nothing that is written to a peer lands
    fence_timeout: float = 90.0  # seconds from a cancel until its writer is shut out

    def is_remote(
        self, *, tokens_missing: int, failed_attempts: int, num_prefill_nodes: int, tokens_only_here: int = 0
    ) -> bool:
        """`tokens_only_here` were generated here, so a prefill node would have to compute them first."""
        is_short = tokens_missing < self.min_tokens or tokens_missing <= min(tokens_only_here, self.max_local_tokens)
        return not is_short and failed_attempts < self.max_attempts and num_prefill_nodes > 0
