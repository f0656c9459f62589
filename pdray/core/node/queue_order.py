"""Gives a decode node's waiting generations their standing, from what their groups have shown so far."""

from dataclasses import dataclass, field

from pdray.core.node.context import Context
from pdray.core.node.generation import Generation
from pdray.core.node.stages import Stages
from pdray.core.scheduling.prompt import Prompt
from pdray.policies.ordering import STARTED, Standing, Waves, is_worth_sorting, standing
from pdray.protocol.moves import Passage


@dataclass(eq=False)
class _Group:
    wave: int
    probe: Generation | None
    longest: int | None = None
    sorted_at: int = 0  # the length by which its members have their places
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

    def add(self, generation: Generation, passage: Passage | None) -> None:
        """Comes before it enters any queue."""
        if self._waves.begins_round(num_waiting=self._stages.num_waiting, is_move=passage is not None):
            self._open.clear()
        name = generation.prompt, generation.request.priority
        if (group := self._open.get(name)) is None:
            probe = generation if passage is None or passage.is_probe else None
            group = self._open[name] = _Group(self._waves.add_group(len(generation.prompt.tokens)), probe)
        if passage and passage.longest_sibling:
            self._learn(group, passage.longest_sibling)
        self._waves.add_sample()
        self._group_of[generation], group.members[generation] = group, None
        generation.standing = _standing_in(group, generation)

    def is_probe(self, generation: Generation) -> bool:
        return _is_probe(self._group_of[generation], generation)

    def may_be_passed(self, generation: Generation) -> bool:
        """By a newcomer of its priority that looks longer."""
        return not self.is_probe(generation) and self._group_of[generation].wave == self._waves.current

    def longest_sibling_of(self, generation: Generation) -> int | None:
        """Of those that have ended."""
        return self._group_of[generation].longest

    def length_of(self, generation: Generation) -> int:
        """The most that its group has shown: until a sample has ended, as much as the probe has so far."""
        group = self._group_of[generation]
        return group.longest or (group.probe.num_output_tokens if group.probe else 0)

    def remove(self, generation: Generation, *, is_complete: bool) -> None:
        """Only a complete sample says how long its group is."""
        group, name = self._group_of.pop(generation), (generation.prompt, generation.request.priority)
        del group.members[generation]
        if generation.standing == STARTED:
            self._waves.on_end()
        if not group.members and self._open.get(name) is group:
            del self._open[name]
        if is_complete:
            self._learn(group, generation.num_output_tokens)

    def _learn(self, group: _Group, length: int) -> None:
        if length <= (group.longest or 0):
            return
        group.longest = length
        if is_worth_sorting(group_size=len(group.members), length=length, sorted_at=group.sorted_at):
            group.sorted_at = length
            for member in group.members:
                if member.standing != STARTED:
                    member.standing = _standing_in(group, member)
                    self._stages.queues[member.stage].reorder(member)


def _is_probe(group: _Group, generation: Generation) -> bool:
    return generation is group.probe or bool(generation.output)  # one that has run elsewhere is not put back


def _standing_in(group: _Group, generation: Generation) -> Standing:
    return standing(wave=group.wave, is_probe=_is_probe(group, generation), longest=group.longest)
