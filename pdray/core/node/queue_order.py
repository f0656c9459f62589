"""Gives a decode node's waiting generations their standing, from what their groups have shown so far."""

from dataclasses import dataclass, field

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation
from pdray.core.node.stages import Stages
from pdray.core.scheduling.prompt import Prompt
from pdray.policies.ordering import STARTED, Waves, standing


@dataclass(eq=False)
class _Group:
    wave: int
    probe: Generation
    longest: int | None = None
    members: dict[Generation, None] = field(default_factory=dict)


class QueueOrder:
    """A group is the samples of one prompt and one priority, whichever calls and clients they came from."""

    def __init__(self, context: Context, stages: Stages) -> None:
        config, ranks = context.config, context.config.num_dp_ranks
        geometry = config.geometry
        self._waves = Waves(ranks * config.max_sequences, ranks * geometry.num_pages, ranks * geometry.num_states)
        self._stages = stages
        self._open: dict[tuple[Prompt, int], _Group] = {}  # those that newcomers join
        self._group_of: dict[Generation, _Group] = {}

    def add(self, generation: Generation) -> None:
        """Comes before it enters any queue."""
        if self._waves.begins_round(num_waiting=self._stages.num_waiting):
            self._open.clear()
        name = generation.prompt, generation.request.priority
        if (group := self._open.get(name)) is None:
            group = self._open[name] = _Group(self._waves.add_group(len(generation.prompt.tokens)), generation)
        self._waves.add_sample()
        self._group_of[generation], group.members[generation] = group, None
        generation.standing = _standing_in(group, generation)

    def remove(self, generation: Generation, *, is_complete: bool) -> None:
        """Only a complete sample says how long its group is."""
        group, name = self._group_of.pop(generation), (generation.prompt, generation.request.priority)
        del group.members[generation]
        if generation.standing == STARTED:
            self._waves.on_end()
        if not group.members and self._open.get(name) is group:
            del self._open[name]
        if is_complete and generation.num_output_tokens > (group.longest or 0):
            group.longest = generation.num_output_tokens
            for member in group.members:
                if member.standing != STARTED:
                    member.standing = _standing_in(group, member)
                    self._stages.queues[member.stage].reorder(member)


def _standing_in(group: _Group, generation: Generation) -> tuple[int, ...]:
    is_probe = generation is group.probe or bool(generation.output)  # one that has run elsewhere is not put back
    return standing(wave=group.wave, is_probe=is_probe, longest=group.longest)
