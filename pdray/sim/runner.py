"""A device that runs steps of the hash model against a paged KV pool."""

from collections import defaultdict
from itertools import chain

from pdray.protocol.geometry import PAGE_TOKENS, pages_for
from pdray.protocol.handoff import Attempt
from pdray.protocol.plan import PENDING_TOKEN, SlotSetup, StepPlan, StepResult
from pdray.sim import model


class Runner:
    def __init__(self, num_pages: int) -> None:
        self.weights: int | None = None  # None until they have been loaded, and while they are being replaced
        self.pages = [[model.BLANK] * PAGE_TOKENS for _ in range(num_pages)]
        self.lent_to: dict[int, Attempt] = {}  # the pages whose latest use is as a job's destination
        self._tables: defaultdict[int, list[int]] = defaultdict(list)
        self._setups: dict[int, SlotSetup] = {}
        self._last_sampled: dict[int, int] = {}

    def run(self, plan: StepPlan) -> StepResult:
        assert self.weights is not None, "a step ran on partial weights"
        self._setups |= {setup.slot: setup for setup in plan.setups}
        for grant in plan.grants:
            self._tables[grant.slot][grant.first :] = grant.pages

        sampled: dict[int, tuple[int, float]] = {}
        tokens = iter(plan.token_ids)
        for row, (slot, start, count) in enumerate(zip(plan.slots, plan.starts, plan.counts, strict=True)):
            table = self._tables[slot]
            context = list(chain.from_iterable(self.pages[page] for page in table[: pages_for(start)]))[:start]
            for position in range(start, start + count):
                token, page = next(tokens), table[position // PAGE_TOKENS]
                token = self._last_sampled[slot] if token == PENDING_TOKEN else token
                context.append(model.next_cell(context, token, self.weights))
                self.pages[page][position % PAGE_TOKENS] = context[-1]
                self.lent_to.pop(page, None)
            if row in plan.sampled_rows:
                setup = self._setups[slot]
                sampled[slot] = model.sample(context, self.weights, setup.sampling.seed, setup.sample_index)
        self._last_sampled = {slot: token for slot, (token, _) in sampled.items()}
        return StepResult([token for token, _ in sampled.values()], [logprob for _, logprob in sampled.values()])
