"""One seed's run: a random cluster under random use and random faults."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from math import inf
from random import Random

from msgspec import structs

from pdray.core.dispatcher import MAX_NODES_LOST
from pdray.policies.balancing import MovePolicy
from pdray.protocol.aborts import BY_A_PAUSE, CUT_BY_AN_UPDATE, ON_REQUEST
from pdray.protocol.cluster import PAUSE_MODES, PauseMode
from pdray.protocol.errors import QueueFullError
from pdray.protocol.geometry import PAGE_TOKENS
from pdray.protocol.grammar import Grammar
from pdray.protocol.plan import Sampling
from pdray.protocol.requests import FinishReason, Request
from pdray.protocol.sleep import MEMORY, SCHEDULING, TAGS, Dropping, Tags
from pdray.sim.client_process import ABORTED_BY_OWNER, Stream
from pdray.sim.clock import Script
from pdray.sim.cluster import Cluster
from pdray.sim.control import ControlCall
from pdray.sim.faults import Faults, Kind
from pdray.sim.model import LAUNCH_WEIGHTS, VOCABULARY
from pdray.sim.node_process import NodeProcess
from pdray.sim.setup import HANDOFF, Setup
from pdray.sim.trainer import Story, Trainer
from pdray.sim.weight_store import ROWS

_LONG_DRAIN = 120.0  # a backlog on a pool of four pages runs one request at a time


def random_setup(random: Random) -> Setup:
    return Setup(
        prefill=random.choice([0, 1, 1, 2, 2]),
        decode=random.choice([1, 2, 2, 3]),
        transport=random.choice(["direct", "tcp", "mixed"]),
        num_pages=random.choice([4, 8, 12, 32]),
        num_host_pages=random.choice([0, 0, 3, 64]),
        num_dp_ranks=random.choice([1, 1, 2, 3]),
        max_sequences=random.choice([1, 3, 8]),
        chunk_tokens=random.choice([7, 16, 40, 128]),
        steps_in_flight=random.choice([1, 2]),
        handoff=replace(HANDOFF, min_tokens=random.choice([1, 16, 32]), credits=random.choice([1, 2, 8])),
        moves=MovePolicy(least_gap=random.choice([1, 2, 8]), long_run=random.choice([1, 8, 512])),
        max_queued_requests=random.choice([1, 4, 64, 64]),
        prefill_decode_interval=random.choice([0, 0, 2]),
        interval_chunked_only=random.random() < 0.5,
        look_up_tokens_per_turn=random.choice([1, 1 << 19, 1 << 19]),
        step_seconds=random.choice([0.005, 0.03, 0.1]),
        longest_delay=random.choice([0.0, 0.05, 0.8]),
        duplication=random.choice([0.0, 0.2]),
        num_states=(num_states := random.choice([0, 0, 0, 0, 2, 5, 32])),
        num_host_states=random.choice([0, 2, 32]) if num_states else 0,
        start_asleep=random.random() < 0.05,
        load_weights=random.random() > 0.05,
        episode_kv_versions=random.choice([0, 1, 3]),
    )


def run_seed(seed: int, setup: Setup | None = None, num_moves: int = 30) -> Cluster:
    """Raises if a promise is broken."""
    random = Random(seed)
    cluster = Cluster(setup or replace(random_setup(random), speculation=seed % 2 == 1), seed)
    Chaos(cluster, random).play(num_moves)
    return cluster


def _is_sound(node: NodeProcess) -> bool:
    return node.alive and node.status.state == "serving" and not node.is_suspect


class Chaos:
    def __init__(self, cluster: Cluster, random: Random) -> None:
        self._cluster, self._random, self._world = cluster, random, cluster.world
        self._stems = [random.choices(range(VOCABULARY), k=128) for _ in range(2)]
        self._numbers = count(1)
        self._is_resizing = False
        self._other_client = cluster.connect()
        self._faults = Faults()
        self._trainers: dict[Trainer, ControlCall] = {}
        self._world.outside.spawn(self._note_healing())

    def play(self, num_moves: int) -> None:
        cluster, random = self._cluster, self._random
        weights: dict[Callable[[], object], int] = {
            self._abort: 3,
            self._pause: 2,
            cluster.resume: 2,
            self._sleep: 2,
            self._wake: 1,
            self._take_turns: 1,
            self._update: 4,
            self._disturb_trainer: 2,
            cluster.flush_cache: 1,
            lambda: cluster.rename("renamed"): 1,
            self._resize: 1,
            self._crash: 2,
            self._stop: 2,
            self._crash_controller: 2,
            self._stop_controller: 1,
            self._spoil_write: 3,
            self._cut: 1,
            self._lose_client: 1,
            self._stop_client: 1,
            self._crash_in_a_pause: 2,
            self._disturb_move: 3,
        }
        # Each seed leaves some moves out, since a few kinds repeated reach deeper than all kinds mixed.
        moves = {move: weight for move, weight in weights.items() if random.random() < 0.6}
        moves[self._submit] = max(4, 2 * sum(moves.values()) // 3)
        for move in random.choices(list(moves), list(moves.values()), k=num_moves):
            move()
            cluster.run_for(random.choice([0, 0.005, 0.02, 0.1, 0.5]) * random.random())
        for _ in range(random.choice([0, 1, 2])):
            self._disturb_relay()
        self._recover()
        cluster.check_ending()
        for stream in cluster.streams:
            assert stream.succeeded or stream.abandoned or self._was_fair(stream), f"it ended with {stream.ending}"
        for call in cluster.calls:
            assert not call.error or self._faults.excuse(call), f"no fault excuses this: {call.error}"

    def _recover(self) -> None:
        """Does what an operator would: wakes, continues, and sends weights again if no node holds them."""
        cluster = self._cluster
        cluster.run_until(lambda: not self._is_resizing)
        cluster.run_until(lambda: all(call.done for call in cluster.calls))
        for _ in range(20):
            self._world.short_of.clear()
            cluster.finish(woken := cluster.wake(), resumed := cluster.resume())
            view = cluster.controller.view
            if view.weights_dropped or any("full update" in problem for problem in view.problems):
                cluster.finish(cluster.update(next(self._numbers)))
            if not (woken.error or resumed.error) and self._world.clock.run(5, cluster.is_whole):
                cluster.run_until(lambda: all(call.done for call in cluster.calls))
                if cluster.controller.view.gate == "open":
                    return
            cluster.run_for(1)  # a refusal may come at once, while its cause has yet to pass

    def _was_fair(self, stream: Stream) -> bool:
        if not isinstance(stream.ending, FinishReason):
            return isinstance(stream.ending, QueueFullError)
        message = stream.ending.message or ""
        if message.startswith("given up"):
            return any(client.num_nodes_lost >= MAX_NODES_LOST for client in self._cluster.clients)
        if message == CUT_BY_AN_UPDATE:
            committed = max(self._world.history.unspanned_epochs, default=0)
            is_older = any(output.token_ids and output.version.epoch < committed for output in stream.outputs)
            return is_older and any(cause == "lost" for _, cause in stream.route)
        audited = ON_REQUEST, BY_A_PAUSE, ABORTED_BY_OWNER
        return message in audited or (stream.request.timeout is not None and "timeout" in message)

    def _submit(self) -> None:
        random, capacity = self._random, self._world.setup.num_pages * PAGE_TOKENS
        length = min(random.choice([1, 15, 16, 17, 33, 48, 49, random.randint(1, 110)]), capacity - 1)
        shared = random.choice([0, length, random.randint(0, length)])
        prompt = random.choice(self._stems)[:shared] + random.choices(range(VOCABULARY), k=length - shared)
        episode = random.choice(["", f"episode{next(self._numbers)}"])
        if (earlier := self._any_stream()) and random.random() < (0.5 if earlier.request.episode else 0.2):
            episode = random.choice([episode, *[earlier.request.episode] * 3])
            prompt = (earlier.request.prompt + earlier.tokens + prompt[:5])[: capacity - 1]
        stops = frozenset(random.sample(range(VOCABULARY), random.choice([0, 4])))
        sampling, rid = Sampling(seed=random.getrandbits(32), stop_token_ids=stops), f"rid{next(self._numbers)}"
        if sampling.seed % 4 == 0:
            sampling = structs.replace(sampling, grammar=Grammar("regex", ".*"))
        max_new_tokens = min(random.choice([0, 1, 3, 8, 18, 36]), capacity - len(prompt))
        salt, stream, waits = random.choice(["", "", "", "salt"]), random.random() < 0.5, random.random() < 0.5
        timeout = random.choice([None] * 8 + [0.1, 2.0])
        routes_from, hint = random.choice([None, 0, len(prompt) - 1]), random.choice([None, None, 5])
        first = Request(prompt, sampling, max_new_tokens, 0, rid, salt, stream, waits, timeout, None, routes_from, hint)
        priority = random.choice([0, 0, 0, -1, 2])
        samples = [
            structs.replace(first, sample_index=index, priority=priority, episode=episode)
            for index in range(random.choice([1, 1, 1, 2, 4, 6]))
        ]
        random.choice([self._cluster.client, self._other_client]).submit(samples)

    def _abort(self) -> None:
        client = self._random.choice([self._cluster.client, self._other_client])
        if streams := [stream for stream in client.streams if not stream.done]:
            stream = self._random.choice(streams)
            self._random.choice([client.abort, client.disconnect, self._abort_by_rid])(stream)

    def _abort_by_rid(self, stream: Stream) -> None:
        client = self._random.choice([self._cluster.client, self._other_client])
        client.abort_matching(stream.request.rid if self._random.random() < 0.7 else None)

    def _stop_client(self) -> None:
        """As when its program holds the GIL: it hears nothing, and may make requests before it has caught up."""
        (client := self._other_client).stop()
        self._world.outside.after(seconds := self._random.choice([0.3, 2]), client.resume)
        if self._random.random() < 0.5:
            self._cluster.client.abort_matching(None)
            self._cluster.run_for(0.9 * seconds)
            self._submit()

    def _crash_in_a_pause(self) -> None:
        cluster, random = self._cluster, self._random
        sampling = Sampling(seed=random.getrandbits(32))
        cluster.client.submit([Request([1], sampling, 24, rid=f"rid{next(self._numbers)}", stream=True)])
        cluster.run_for(3 * self._world.setup.step_seconds)
        decoders = [node for node in cluster.nodes.values() if node.role == "decode"]
        node = max(decoders, key=lambda node: node.counters.load)
        cluster.pause(self._mode(), drain_timeout=_LONG_DRAIN).when_done(self._update_and_resume)
        cluster.run_for(random.choice([0, 0.003, 0.05]))
        if node.name in cluster.nodes and self._can_spare(node):
            cluster.kill(node.name)
            self._fault("node")

    def _disturb_move(self) -> None:
        """A group lands on one node, and the moves that spread it are over in milliseconds."""
        cluster, random = self._cluster, self._random
        client, sampling = random.choice([cluster.client, self._other_client]), Sampling(seed=random.getrandbits(32))
        first = Request([2, 3], sampling, 0, rid=f"rid{next(self._numbers)}", stream=random.random() < 0.5)
        lengths = random.choices([2, 6, 20], k=random.choice([4, 10]))
        streams = client.submit(
            [structs.replace(first, sample_index=index, max_new_tokens=length) for index, length in enumerate(lengths)]
        )
        self._world.clock.run(0.3, lambda: any(node.counters.queues.get("moving") for node in cluster.nodes.values()))
        cluster.run_for(random.uniform(0, 0.006))
        aborts = [partial(abort, random.choice(streams)) for abort in (client.abort, self._abort_by_rid)]
        faults: list[Callable[[], object]] = [self._pause, self._pause, self._update, self._crash, self._stop, *aborts]
        random.choice([*faults, self._sleep])()

    def _disturb_relay(self) -> None:
        """A relay is over in milliseconds, so faults at random times seldom meet one."""
        cluster, random = self._cluster, self._random
        if len(cluster.nodes) > 2:
            self._update()
            self._world.clock.run(0.5, lambda: bool(cluster.controller.controller.transaction.leases))
            self._world.clock.run(0.5, lambda: not cluster.controller.controller.transaction.leases)
            cluster.run_for(random.uniform(0, 0.012))
            for _ in range(random.choice([1, 1, 2])):
                random.choice([self._crash, self._stop, self._cut, self._cut, self._crash_controller])()

    def _update_and_resume(self) -> None:
        trainer = self._cluster.trainer(next(self._numbers))
        self._train(trainer, trainer.update(None)).when_done(self._cluster.resume)

    def _lose_client(self) -> None:
        self._other_client.kill()
        self._other_client = self._cluster.connect()

    def _pause(self) -> None:
        call = self._cluster.pause(self._mode(), drain_timeout=(timeout := self._random.choice([0.2, _LONG_DRAIN])))
        if timeout < 1:
            self._fault_during(call, "drain")
        if self._random.random() < 0.7:
            self._world.outside.after(self._random.uniform(0, 0.5), self._cluster.resume)

    def _sleep(self) -> None:
        tags = self._random.choice([MEMORY, MEMORY, SCHEDULING, self._one_tag()])
        call = self._cluster.sleep(tags, self._dropping(), self._mode())
        if self._random.random() < 0.7:
            call.when_done(partial(self._world.outside.after, self._random.uniform(0, 0.5), self._wake))

    def _wake(self) -> None:
        random, short_of = self._random, self._world.short_of
        call = self._cluster.wake(random.choice([MEMORY, MEMORY, self._one_tag()]))
        if random.random() < 0.2:
            short_of[name := self._any_node().name] = random.choice(sorted(MEMORY))
            call.when_done(lambda: short_of.pop(name, None) and None)
            self._fault_during(call, "memory")

    def _take_turns(self) -> None:
        """A colocated trainer's step, with its calls in any order."""
        cluster, trainer = self._cluster, self._cluster.trainer(next(self._numbers))
        calls = [partial(cluster.wake, frozenset([tag])) for tag in sorted(MEMORY)]
        calls.append(partial(self._train, trainer, trainer.update(None)))
        self._random.shuffle(calls)

        def go_on() -> None:
            if calls:
                calls.pop()().when_done(go_on)

        cluster.sleep(MEMORY, self._dropping(), self._mode()).when_done(go_on)

    def _one_tag(self) -> Tags:
        return frozenset([self._random.choice(TAGS)])

    def _dropping(self) -> Dropping:
        choices: list[Dropping] = ["no", "no", "yes", "unless_asleep"]
        return self._random.choice(choices)

    def _update(self) -> None:
        random, trainer = self._random, self._cluster.trainer(next(self._numbers))
        trainer.row_seconds, is_overwritten = random.choice([0.002, 0.002, 0.1]), False
        mode, way = random.choice([None, "in_place", self._mode()]), random.random()
        if not 0.25 <= way < 0.4 and random.random() < 0.4:
            trainer.base = random.choice([LAUNCH_WEIGHTS, LAUNCH_WEIGHTS, -2])
        if way < 0.25 or trainer.base is not None:
            story = trainer.update(mode)
        elif way < 0.4:
            is_overwritten = len(self._cluster.nodes) > 1 and random.random() < 0.3
            story = trainer.update_from_disk(mode, is_overwritten=is_overwritten)
        else:
            rows, num_writers = random.sample(ROWS, len(ROWS)), random.choice([1, 2, 3])
            shares = [rows[index::num_writers] for index in range(num_writers)]
            writers = [[share[:1], share[1:]] if share[1:] and random.random() < 0.5 else [share] for share in shares]
            paused, is_broadcast = random.random() < 0.5, random.random() < 0.5
            story = trainer.update_in_buckets(writers, mode or "retract", paused=paused, is_broadcast=is_broadcast)
        call = self._train(trainer, story)
        if is_overwritten:
            self._fault_during(call, "checkpoint")

    def _train(self, trainer: Trainer, story: Story[None]) -> ControlCall:
        has_rival = any(other.is_at_work for other in self._trainers)
        call = self._trainers[trainer] = self._cluster.train(trainer, story)
        if has_rival:
            self._fault_during(call, "rival")
        return call

    def _disturb_trainer(self) -> None:
        if trainers := [trainer for trainer, call in self._trainers.items() if not call.done]:
            trainer, seconds = self._random.choice(trainers), self._random.choice([1, 12, None])
            if seconds:
                trainer.stop()
                self._world.outside.after(seconds, trainer.resume)
            else:
                trainer.kill()
            if seconds != 1:  # the news waits for the next continue
                self._fault("trainer", inf)

    def _fault(self, kind: Kind, seconds: float = 0.0) -> None:
        self._faults.add(kind, self._cluster.now, seconds + 2 * self._world.setup.longest_delay + 0.1)

    def _fault_during(self, call: ControlCall, kind: Kind) -> None:
        fault = self._faults.add(kind, self._cluster.now, inf)
        call.when_done(lambda: setattr(fault, "lasts_until", self._cluster.now))

    def _note_healing(self) -> Script:
        while True:
            yield 0.5
            if self._faults.needs_healing(self._cluster.now) and self._cluster.is_whole():
                self._faults.heal(self._cluster.now)

    def _mode(self) -> PauseMode:
        return self._random.choice(PAUSE_MODES)

    def _resize(self) -> None:
        cluster = self._cluster
        if self._is_resizing:
            return
        node = self._random.choice(list(cluster.nodes.values()))
        decoders = [other for other in cluster.nodes.values() if other.role == "decode" and other is not node]
        if decoders and self._can_spare(node) and self._random.random() < 0.5:
            self._world.outside.spawn(self._supervise(partial(cluster.remove_node, node.name)))
        else:
            name = f"{node.name[0]}x{next(self._numbers)}"
            self._world.outside.spawn(self._supervise(partial(cluster.add_node, name, node.role)))

    def _supervise(self, resize: Callable[[], ControlCall]) -> Script:
        """Sees a resize through, whatever becomes of the controller."""
        self._is_resizing = True
        while self._is_resizing:
            call = resize()
            while not call.done:
                yield 0.25
            self._is_resizing = call.error is not None and "would leave" not in str(call.error)

    def _crash(self) -> None:
        if self._can_spare(node := self._any_node()):
            self._cluster.kill(node.name)
            self._fault("node")

    def _stop(self) -> None:
        node = self._any_node()
        node.stop()
        self._world.outside.after(seconds := self._random.choice([0.1, 1, 3.5, 5, 12]), node.resume)
        self._fault("node", seconds)

    def _crash_controller(self) -> None:
        if any(map(_is_sound, self._cluster.nodes.values())):
            self._cluster.kill_controller(restart_after=self._random.choice([0.05, 1.0]))
            self._fault("controller")

    def _stop_controller(self) -> None:
        controller = self._cluster.controller
        controller.stop()
        self._world.outside.after(self._random.choice([0.5, 6]), controller.resume)

    def _spoil_write(self) -> None:
        trap = self._cluster.trap_next_write(self._random.choice(["stall", "fail"]))
        if seconds := self._random.choice([0.3, 2, 7, None]):
            self._world.outside.after(seconds, trap.release)
        if trap.kind == "stall" and seconds in (7, None):  # its writer may be evicted
            self._fault("node", seconds or inf)

    def _cut(self) -> None:
        restore = self._cluster.cut(self._any_node().name, self._any_node().name)
        self._world.outside.after(seconds := self._random.choice([0.5, 3, 12]), restore)
        self._fault("node", seconds)

    def _can_spare(self, node: NodeProcess) -> bool:
        """The cluster state lives only in the controller and the nodes, so some process must outlast each crash."""
        return any(_is_sound(other) for other in self._cluster.nodes.values() if other is not node)

    def _any_node(self) -> NodeProcess:
        return self._random.choice(list(self._cluster.nodes.values()))

    def _any_stream(self) -> Stream | None:
        streams = self._cluster.client.streams
        return self._random.choice(streams) if streams else None
