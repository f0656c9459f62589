"""Has a prefill node compute the KV that a generation lacks."""

from pdray.core.node.context import Context
from pdray.core.node.generated_pages import GeneratedPages
from pdray.core.node.generation import Generation, Stage
from pdray.core.node.handoff_receiver import HandoffReceiver
from pdray.core.node.stages import Stages
from pdray.core.scheduling.scheduler import Scheduler
from pdray.protocol.handoff import Settled


class RemotePrefill:
    """Decides for the generations. The receiver answers for their pages."""

    def __init__(
        self, context: Context, scheduler: Scheduler[Generation], receiver: HandoffReceiver[Generation], stages: Stages
    ) -> None:
        self.num_failures = 0
        self._context, self._scheduler, self._receiver, self._stages = context, scheduler, receiver, stages
        geometry = context.config.geometry
        self._generated = GeneratedPages(len(scheduler.ranks) * (geometry.num_pages + geometry.num_host_pages))

    @property
    def has_credit(self) -> bool:
        return bool(self._receiver.nodes_with_credit())

    def is_worthwhile(self, generation: Generation, num_cached: int) -> bool:
        return self._context.config.handoff.is_remote(
            tokens_missing=generation.num_reusable - num_cached,
            tokens_only_here=self.count_generated_here(generation, num_cached),
            failed_attempts=generation.failed_handoffs,
            num_prefill_nodes=len(self._context.members("prefill")),
        )

    def count_generated_here(self, generation: Generation, num_cached: int) -> int:
        """Of its cached tokens. They make it a conversation's next turn."""
        return self._generated.count_tokens(generation, num_cached)

    def start(self, generation: Generation) -> None:
        self._stages.move(generation, Stage.TRANSFER)
        self._generated.forget_prefix_of(generation)
        self._scheduler.ranks[generation.dp_rank].cache.expect_handoff(generation)
        self._receiver.request(generation)

    def complete(self, generation: Generation, message: Settled) -> None:
        generation.count_cached(max(generation.num_cached_tokens, message.num_cached_tokens))
        generation.scores = list(message.scores)
        fits = self._scheduler.ranks[generation.dp_rank].cache.receive(generation, message.spans)
        self._stages.move(generation, Stage.RUNNING if fits else Stage.WAITING)

    def retry(self, generation: Generation) -> None:
        generation.failed_handoffs += 1
        self.num_failures += 1
        self._context.journal.warn(generation.request.rid, "its handoff failed, and will be retried")
        self._stages.move(generation, Stage.WAITING)

    def remember_output_of(self, generation: Generation) -> None:
        """No prefill node has these pages, which makes a handoff dearer for the conversation's next turn."""
        self._generated.add_output_of(generation)
