"""A device that runs steps of the hash model against a paged KV pool."""

from collections import defaultdict
from itertools import chain

from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.handoff import Attempt
from pdray.protocol.plan import PENDING_TOKEN, SlotSetup, StepPlan, StepResult
from pdray.sim import model


class HashRunner:
    def __init__(self, num_pages: int, num_host_pages: int) -> None:
        self.pages = [[model.BLANK] * PAGE_TOKENS for _ in range(num_pages)]
        self.host_pages = [[model.BLANK] * PAGE_TOKENS for _ in range(num_host_pages)]
        self.lent_to: dict[int, Attempt] = {}  # the pages whose latest use is as a job's destination
        self._tables: defaultdict[int, list[int]] = defaultdict(list)
        self._setups: dict[int, SlotSetup] = {}
        self._last_sampled: dict[int, int] = {}

    def lose_memory(self) -> None:
        """All but the host tier."""
        for cells in self.pages:
            cells[:] = [model.BLANK] * PAGE_TOKENS
        self.lent_to.clear()
        self.lose_slots()

    def lose_slots(self) -> None:
        for by_slot in self._tables, self._setups, self._last_sampled:
            by_slot.clear()

    def run(self, plan: StepPlan, weights: int) -> StepResult:
        self._setups |= {setup.slot: setup for setup in plan.setups}
        for grant in plan.grants:
            self._tables[grant.slot][grant.first :] = grant.pages
        for source, destination in plan.forks:
            self._write(destination, self.pages[source])

        sampled: dict[int, tuple[int, float]] = {}
        tokens = iter(plan.token_ids)
        for row, (slot, start, count) in enumerate(zip(plan.slots, plan.starts, plan.counts, strict=True)):
            table, context = self._tables[slot], self._cells(slot, start)
            for position in range(start, start + count):
                token, page = next(tokens), table[position // PAGE_TOKENS]
                token = self._last_sampled[slot] if token == PENDING_TOKEN else token
                context.append(model.next_cell(context, token, weights))
                self.pages[page][position % PAGE_TOKENS] = context[-1]
                self.lent_to.pop(page, None)
            if row in plan.sampled_rows:
                setup = self._setups[slot]
                sampled[slot] = model.sample(context, weights, setup.sampling.seed, setup.sample_index)
        self._last_sampled = {slot: token for slot, (token, _) in sampled.items()}
        # These run beside the rows, so the worst is that they come last.
        for source, destination in plan.saves:
            self.host_pages[destination] = list(self.pages[source])
        for source, destination in plan.loads:
            self._write(destination, self.host_pages[source])
        routes = [model.routes(self._cells(read.slot, read.end)[read.start :]) for read in plan.route_reads]
        token_ids, logprobs = [token for token, _ in sampled.values()], [logprob for _, logprob in sampled.values()]
        return StepResult(token_ids, logprobs, routes=routes)

    def _cells(self, slot: int, end: int) -> list[model.Cell]:
        return list(chain.from_iterable(self.pages[page] for page in self._tables[slot][: pages_for(end)]))[:end]

    def _write(self, page: int, cells: list[model.Cell]) -> None:
        self.pages[page] = list(cells)
        self.lent_to.pop(page, None)
