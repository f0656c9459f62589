"""A device that runs steps of the hash model against a paged KV pool."""

from collections import defaultdict
from itertools import chain

from pdray.protocol.geometry import PAGE_TOKENS, PoolGeometry, pages_for
from pdray.protocol.handoff import Attempt, Job
from pdray.protocol.plan import PENDING_TOKEN, RowKind, SlotSetup, StepPlan, StepResult
from pdray.sim import model

_GARBAGE: model.Cell = (1, -1)


class HashRunner:
    """A recurrent state is the newest cell of the chain of hashes. With states, the next cell follows from that alone.

    So the right output is the same with or without, and a state that is lost, stale or advanced twice changes it.
    """

    def __init__(self, geometry: PoolGeometry) -> None:
        self.pages = [[model.BLANK] * PAGE_TOKENS for _ in range(geometry.num_pages)]
        self.host_pages = [[model.BLANK] * PAGE_TOKENS for _ in range(geometry.num_host_pages)]
        self.states = [_GARBAGE] * geometry.num_states
        self.host_states = [_GARBAGE] * geometry.num_host_states
        self.lent_to: dict[int, Attempt] = {}  # the pages whose latest use is as a job's destination
        self.states_lent_to: dict[int, Attempt] = {}
        self._tables: defaultdict[int, list[int]] = defaultdict(list)
        self._setups: dict[int, SlotSetup] = {}
        self._last_sampled: dict[int, int] = {}

    def lose_memory(self) -> None:
        """All but the host tier."""
        for cells in self.pages:
            cells[:] = [model.BLANK] * PAGE_TOKENS
        self.states = [_GARBAGE] * len(self.states)
        self.lent_to.clear()
        self.states_lent_to.clear()
        self.lose_slots()

    def lose_slots(self) -> None:
        for by_slot in self._tables, self._setups, self._last_sampled:
            by_slot.clear()

    def num_prompt_tokens(self, slot: int) -> int:
        return self._setups[slot].num_prompt_tokens

    def lend(self, job: Job) -> None:
        self.lent_to |= dict.fromkeys(job.pages, job.attempt)
        if job.state is not None:
            self.states_lent_to[job.state] = job.attempt

    def run(self, plan: StepPlan, weights: int) -> StepResult:
        self._setups |= {setup.slot: setup for setup in plan.setups}
        for grant in plan.grants:
            self._tables[grant.slot][grant.first :] = grant.pages
        for source, destination in plan.forks:
            self._write(destination, self.pages[source])
        _check_states(plan, len(set(plan.slots)) if self.states else 0)
        for source, destination in plan.state_forks:
            self._write_state(destination, self.states[source])

        sampled: list[tuple[int, float]] = []
        last_sampled: dict[int, int] = {}
        has_held = True  # every draft of this sample so far
        tokens = iter(plan.token_ids)
        for row, (slot, start, count) in enumerate(zip(plan.slots, plan.starts, plan.counts, strict=True)):
            table, context = self._tables[slot], self._cells(slot, start)
            chained = context
            if is_draft := plan.kinds[row] is RowKind.DRAFT:
                assert plan.slots[row - 1] == slot and plan.starts[row - 1] + 1 == start, f"a stray draft: {plan}"
            elif plan.states:
                chained = [self.states[plan.states[row]]] if start else []
            has_held = not is_draft or (has_held and plan.token_ids[row] == sampled[-1][0])
            for position in range(start, start + count):
                token, page = next(tokens), table[position // PAGE_TOKENS]
                token = self._last_sampled[slot] if token == PENDING_TOKEN else token
                context.append(model.next_cell(chained, token, weights))
                chained = context
                self.pages[page][position % PAGE_TOKENS] = context[-1]
                self.lent_to.pop(page, None)
            if plan.states and has_held:
                self._write_state(plan.states[row], context[-1])
            if row in plan.sampled_rows:
                setup = self._setups[slot]
                sampled.append(model.sample(context, weights, setup.sampling.seed, setup.sample_index))
                last_sampled[slot] = sampled[-1][0]
                if is_draft:
                    del last_sampled[slot]  # a device would keep any one of them
        self._last_sampled = last_sampled
        # These run beside the rows, so the worst is that they come last.
        for source, destination in plan.saves:
            self.host_pages[destination] = list(self.pages[source])
        for source, destination in plan.loads:
            self._write(destination, self.host_pages[source])
        for source, destination in plan.state_saves:
            self.host_states[destination] = self.states[source]
        for source, destination in plan.state_loads:
            self._write_state(destination, self.host_states[source])
        routes = [model.routes(self._cells(read.slot, read.end)[read.start :]) for read in plan.route_reads]
        return StepResult([token for token, _ in sampled], [logprob for _, logprob in sampled], routes=routes)

    def _cells(self, slot: int, end: int) -> list[model.Cell]:
        return list(chain.from_iterable(self.pages[page] for page in self._tables[slot][: pages_for(end)]))[:end]

    def _write(self, page: int, cells: list[model.Cell]) -> None:
        self.pages[page] = list(cells)
        self.lent_to.pop(page, None)

    def _write_state(self, state: int, cell: model.Cell) -> None:
        self.states[state] = cell
        self.states_lent_to.pop(state, None)


def _check_states(plan: StepPlan, num_samples: int) -> None:
    """A device makes a step's copies in any order."""
    owned = [state for state, kind in zip(plan.states, plan.kinds, strict=False) if kind is not RowKind.DRAFT]
    assert len(set(plan.states)) == len(owned) == num_samples, f"each sample must own a state: {plan}"
    sources, destinations = ({pair[side] for pair in plan.state_forks} for side in (0, 1))
    assert len(destinations) == len(plan.state_forks) and sources.isdisjoint(destinations), f"copies race: {plan}"
    beside = [state for state, _ in plan.state_saves] + [state for _, state in plan.state_loads]
    assert destinations.union(plan.states).isdisjoint(beside), f"the host tier races with the rows: {plan}"
