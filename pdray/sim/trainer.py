"""A trainer, which sends one set of weights in any of the ways that the engine offers."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

from pdray.core.controller.controller import Controller
from pdray.core.controller.operation import Steps
from pdray.protocol.adapter import AdapterShare
from pdray.protocol.cluster import PauseMode
from pdray.protocol.errors import PdrayError, WeightUpdateError
from pdray.protocol.updates import Bucket, Commit, GrantId, JointCall, Part, Writer, Written
from pdray.protocol.weight_layout import Window
from pdray.sim.clock import Process, Script
from pdray.sim.control import ControlCall, ControlCalls
from pdray.sim.weight_store import ROWS, TENSORS
from pdray.sim.world import World

T = TypeVar("T")
Rows = Sequence[tuple[str, int]]
Story = Generator[float | ControlCall, None, T]
"""Code that yields the seconds for which it sleeps, or a call for which it waits."""

_RENEW_SECONDS = 1.0


class Trainer(Process):
    """Its weights have a number of their own, which is also their version's name. `play` runs any of its stories."""

    def __init__(self, world: World, control: ControlCalls, weights: int, owner: str | None = None) -> None:
        super().__init__(world.clock, f"trainer{weights}")
        self.weights, self.owner = weights, owner or self.name
        self.row_seconds = 0.002
        self.num_rows_sent = 0
        self.base: int | None = None  # with one, it has a PEFT model, and `weights` are those of the merged policy
        self.cut_off_from: set[str] = set()  # the nodes that its writes do not reach
        self._world, self._control = world, control
        self._stories: list[ControlCall] = []
        self._calls: list[ControlCall] = []

    @property
    def is_at_work(self) -> bool:
        """The controller goes on with a call whose trainer has died."""
        return not all(each.done for each in (*self._stories, *self._calls))

    def play(self, story: Story[None]) -> ControlCall:
        def proceed() -> None:
            try:
                awaited = next(story)
            except StopIteration:
                outcome.end(self._world.clock.now)
            except PdrayError as error:
                outcome.end(self._world.clock.now, error)
            else:
                if isinstance(awaited, ControlCall):
                    awaited.when_done(partial(self.after, self._world.network.delay(), proceed))
                else:
                    self.after(awaited, proceed)

        self._stories.append(outcome := ControlCall(self._world.clock.now))
        self.run(proceed)
        return outcome

    def kill(self) -> None:
        super().kill()
        for story in self._stories:
            story.end(self._world.clock.now)

    # Whole updates

    def update(self, mode: PauseMode | None = None) -> Story[None]:
        yield from self._committing(self.write(ROWS, Bucket(self.owner, Commit(str(self.weights), mode=mode))))

    def update_jointly(self, call: JointCall, rows: Rows) -> Story[None]:
        """As one rank of a sharded trainer, which holds these rows."""
        yield from self._committing(self.write(rows, Bucket(call.owner, Commit(str(self.weights)), joint=call)))

    def update_from_disk(self, mode: PauseMode | None = None, *, is_overwritten: bool = False) -> Story[None]:
        """A checkpoint that `is_overwritten` holds other weights once its first reader has read it."""
        contents = iter([self.weights] if is_overwritten else [])
        self._world.checkpoints[self.name] = lambda: next(contents, -1 if is_overwritten else self.weights)
        bucket = Bucket(self.owner, Commit(str(self.weights), mode=mode))
        yield from self._committing(self._ask(lambda controller: controller.read_checkpoint(bucket, self.name)))

    def update_in_buckets(
        self, writers: Sequence[Sequence[Rows]], mode: PauseMode, *, paused: bool, is_broadcast: bool = False
    ) -> Story[None]:
        """The writers send their buckets at the same time. A continue commits if it is `paused`."""
        if paused:
            yield from self._wait(self._control.pause(mode))
        if is_broadcast:  # with no pause, its last bucket commits it, and anyone may lift the pause
            self._world.history.offered.add(self.weights)
        try:
            sending = [self.play(self.stage(*buckets, is_broadcast=is_broadcast)) for buckets in writers]
            yield from sending
            for writer in sending:
                yield from self._wait(writer)
        except PdrayError:
            yield self._control.start(lambda controller: controller.discard_update(self.owner))
            yield self._control.resume() if paused else 0.0
            raise
        if paused:
            yield from self.continue_generation()
        elif not is_broadcast:
            yield from self.commit(mode)
        elif self.weights not in self._world.history.weights.values():  # another caller's pause came between
            yield from self.continue_generation()

    # Their parts

    def stage(self, *buckets: Rows, is_broadcast: bool = False) -> Story[None]:
        for rows in buckets:
            yield from self.write(rows, Bucket(self.owner, None, str(self.weights), is_broadcast))

    def commit(self, mode: PauseMode | None = None) -> Story[None]:
        commit = Commit(mode=mode)
        yield from self._committing(self._ask(lambda controller: controller.commit_update([self.owner], commit)))

    def continue_generation(self) -> Story[None]:
        self._world.history.offered.add(self.weights)
        yield from self._wait(self._control.resume([self.owner]))
        self._world.history.confirm(self.weights)

    def write(self, rows: Rows, bucket: Bucket) -> Story[None]:
        grant = yield from self._ask(lambda controller: controller.open_write(bucket, Writer("", 0)))
        writing, unreached = [grant.id], dict[str, None]()
        self.spawn(self._renew(writing))
        try:
            if self.base is not None:
                rows = yield from self._differing(rows, self.base, grant.id, bucket.joint)
            for row in rows:
                yield self.row_seconds
                for rank in grant.ranks:
                    node, buffer = self._world.buffers[rank.agent]
                    if node.alive and node.name not in self.cut_off_from:
                        buffer[row] = self.weights if self.base is None else self.base
                    else:
                        unreached[rank.agent] = None
                self.num_rows_sent += 1
        finally:
            writing.clear()
        parts = [Part(name, Window(range(row, row + 1), range(1))) for name, row in rows]
        share = None if self.base is None else AdapterShare(self.name, (self.weights, self.base))
        written = Written(parts, list(unreached), adapter=share)
        yield from self._ask(lambda controller: controller.finish_write(bucket, grant.id, written))

    def _differing(self, rows: Rows, base: int, grant: GrantId, joint: JointCall | None) -> Story[Rows]:
        sums = {name: base if (name, 0) in rows else 0 for name in TENSORS}
        names = yield from self._ask(lambda controller: controller.compare_base(grant, joint, sums))
        return [row for row in rows if row[0] in names]

    def _committing(self, story: Story[None]) -> Story[None]:
        history = self._world.history
        history.offered.add(self.weights)
        try:
            yield from story
        except WeightUpdateError:
            history.refuse(self.weights)
            raise
        history.confirm(self.weights)

    def _renew(self, writing: list[GrantId]) -> Script:
        while writing:
            self._control.renew(self, writing[0], self.num_rows_sent)
            yield _RENEW_SECONDS

    def _ask(self, task: Callable[[Controller], Steps[T]]) -> Story[T]:
        result: T = yield from self._wait(self._control.start(task))
        return result

    def _wait(self, call: ControlCall) -> Story[Any]:
        self._calls.append(call)
        yield call
        if call.error:
            raise call.error
        return call.value
