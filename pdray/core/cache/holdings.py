"""References to pages and states that must outlast a step, and the copies that need them."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Holdings:
    """One reference to each. They are given back together, once nothing can touch them."""

    pages: list[int] = field(default_factory=list)
    host_pages: list[int] = field(default_factory=list)
    states: list[int] = field(default_factory=list)
    host_states: list[int] = field(default_factory=list)
    # Those that are complete by then, and enter the prefix cache, by key.
    new_pages: dict[bytes, int] = field(default_factory=dict)
    new_states: dict[bytes, int] = field(default_factory=dict)


@dataclass(slots=True)
class Copies:
    """Into or out of one sequence's pages and state, each as (source, destination). `held` has their other ends."""

    forks: list[tuple[int, int]] = field(default_factory=list)
    loads: list[tuple[int, int]] = field(default_factory=list)
    state_forks: list[tuple[int, int]] = field(default_factory=list)
    state_loads: list[tuple[int, int]] = field(default_factory=list)
    held: Holdings = field(default_factory=Holdings)

    @property
    def uses_host_tier(self) -> bool:
        return bool(self.loads or self.state_loads)
