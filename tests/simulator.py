"""Runs the real state machines on simulated ranks, with a virtual clock, a model of the store and one of the backend.

A rank gives its machine the same inputs as a Session does, and never writes its state. The machine's invariants are
checked after every input.
"""

import heapq
import itertools
import random
from collections import Counter, deque
from typing import NamedTuple

from pghardening.core import text
from pghardening.core.finding import Finding
from pghardening.core.parties import minority
from pghardening.core.paths import Path
from pghardening.patches.training import _stragglers
from pghardening.peers.protocol.actions import AwaitKey, End, Examine, Log, LookUp, Observe, Sleep, StoreDown
from pghardening.peers.protocol.channel import COLLECTIVES, CREATIONS, MESSAGES
from pghardening.peers.protocol.device_progress import Marker, StreamProgress
from pghardening.peers.protocol.entries import Shares, Signature
from pghardening.peers.protocol.fact import Lasting, Rules
from pghardening.peers.protocol.machine import RankMachine
from pghardening.peers.protocol.meeting import Meeting
from pghardening.peers.protocol.member import Checks
from pghardening.peers.protocol.roll import ROLL
from pghardening.peers.records.calls import HELD, Description
from pghardening.peers.records.outcomes import FAILURE, Failure
from pghardening.peers.records.snapshot import LOST, Observation
from pghardening.peers.records.status import Posting, Process

STORE_SECONDS = 1 / 50_000  # for one request, or ten keys of a read_many
COUNTERS = "counters"  # in place of a run's name, for the job's own store object
SITE, THREAD = "train.py:7", 1
PATH = Path(SITE)
ONE_LOG = "the log of all ranks"
DIE, SYNCHRONIZE, HOLD_THE_LOCK = "die", "synchronize", "hold the interpreter lock"


# What a program may yield, besides those three and a number for seconds of other work


class Collective(NamedTuple):
    group: str
    what: object  # a Description or an Exchange
    is_rejected: bool = False  # by upstream, after we have let it through


class Exchange(NamedTuple):
    what: Description
    shares: Shares


class Message(NamedTuple):
    """Yielded by both ends."""

    source: int
    destination: int
    size: int


class NewGroup(NamedTuple):
    name: str
    members: list


class Values(NamedTuple):
    """Of this rank's replica."""

    digests: list


class Kernel(NamedTuple):
    """Work for the device, which the host only queues."""

    seconds: float


class Post(NamedTuple):
    """A posting with a score."""

    group: str
    rules: Rules
    value: float
    details: dict


class Raise(NamedTuple):
    error: str


def _tensor(call, family, size, dtype="float32", **more):
    return Description(call, family, f"{dtype}[{size}] {more.get('op', '')}", dtype=dtype, bytes=4 * size, **more)


def all_reduce(size, op="SUM"):
    return _tensor("all_reduce", "all_reduce", size, op=op, is_reduction=True)


def all_gather(size, dtype):
    return _tensor("all_gather", "all_gather", size, dtype)


def all_to_all(sent, expected):
    what = _tensor("all_to_all", "all_to_all", sum(sent), width=4)
    return Exchange(what, Shares(sent, expected))


def pace(group, step, own_seconds, step_seconds):
    """What slow_ranks posts."""
    details = {"at_least": own_seconds, "total": step_seconds, "mean": step_seconds, "steps": [step - 31, step]}
    details.update(loading=0, collecting=0, gpu="cuda:0", collections=[], stage="", lines={}, on_host=0)
    details.update(busy=own_seconds / step_seconds, samples=256, with_work=int(256 * own_seconds / step_seconds))
    return Post(group, Rules(on_overview=_stragglers.Judge(), repeats=True), own_seconds, details)


class Run(NamedTuple):
    """A rank's own thread runs a procedure, and is sent its result: None if the store is down."""

    owner: object
    procedure: object
    space: str = ""  # of its keys, if not the owner's run
    is_background: bool = False


class Stream:
    """A device's. It runs kernels and passes markers in order, and a call ends once all its members have started it."""

    def __init__(self, job):
        self.job, self.queue, self.passed = job, deque(), []

    def add(self, *items):
        was_idle = not self.queue
        self.queue.extend(items)
        if was_idle:
            self._begin()

    def _begin(self):
        head, job = self.queue[0], self.job
        if isinstance(head, Kernel) or not head[1]:
            job.schedule(getattr(head, "seconds", 0), self._end)
            return
        channel, place = head.entry.channel, (head.entry.channel.name, head.entry.position)
        started = job.started.setdefault(place, [])
        started.append(self)
        if len(started) == len(channel.members) and place != job.broken_link:
            for stream in job.started.pop(place):
                job.schedule(job.latency, stream._end)
        elif len(started) == len(channel.members):
            for stream in (each for each in started if each.queue[0].entry.channel.tree.index in job.finishes_anyway):
                job.schedule(job.latency, stream._end)

    def _end(self):
        ended = self.queue.popleft()
        self.passed += [] if isinstance(ended, Kernel) else [ended]
        if self.queue:
            self._begin()


class Rank:
    def __init__(self, job, rank, is_patched):
        self.job, self.rank, self.is_patched = job, rank, is_patched
        self.meeting = Meeting(rank, Process(f"host{rank // 8}", rank, job.world), job.draw.getrandbits(48))
        self.machine, self.channels = None, {}
        self.has_come, self.is_alive, self.has_met_all = False, True, False
        self.ending, self.error, self.warnings = None, None, []
        self.is_silent, self.stream = False, Stream(job)

    def main(self, program):
        yield self.job.start_seconds(self.rank)
        if self.rank in self.job.absent:
            self.is_alive, self.ending = False, "died"
            return
        yield from self._start()
        for step in program(self.rank):
            if step == DIE:
                self.is_alive, self.ending = False, "died"
                return
            self._take_verdicts()
            if not self.error:
                yield from self._perform(step)
            if self.error:
                break
        if self.is_patched:
            yield Run(self.machine, self.machine.process_ending("has exited", not self.error))
            yield Run(self.machine, self.machine.delete_keys())
        self._take_verdicts()
        self.is_alive, self.ending = False, "raised" if self.error else "returned"

    def validate(self):
        if self.machine:
            self.machine.validate()

    def _start(self):
        job, meeting = self.job, self.meeting
        if self.is_patched:
            yield Run(meeting, meeting.join(), COUNTERS)
        self.has_come = True
        job.arrivals += 1
        if job.calls_the_roll and self.is_patched:
            job.run(self, Run(meeting, meeting.roll_call.attend(), ROLL))
        if job.backend == "gloo":
            yield from self._connect()
        meeting.ended(self.has_met_all)
        checks = Checks(job.mode if self.is_patched else "off")
        machine = self.machine = RankMachine(meeting.run, self.rank, meeting.process, checks, job.now)
        self.channels["new_group"] = machine.calls.open("new_group", CREATIONS, "the job", range(job.world))
        for name, members in job.groups_of(self.rank).items():
            self._open(name, members)
        if self.is_patched:
            yield Run(machine, machine.joined(meeting.run))
            for start in machine.background():
                job.run(self, Run(machine, start(), is_background=True))
            if job.has_devices:
                machine.device.describe(f"cuda:{self.rank % 8}", job.is_compiled)
                job.run(self, Run(machine, self._poll()))

    def _poll(self):
        while True:
            yield Sleep(max(0.25, self.job.world / 4000))  # a job polls four times a second at any size
            markers = [each for each in self.stream.queue if not isinstance(each, Kernel)]
            passed, self.stream.passed = self.stream.passed, []
            self.machine.device.polled({0: StreamProgress(passed, markers)}, self.job.now)

    def _connect(self):
        """The backend's part, which Gloo does at the start and NCCL at the first launch."""
        while self.job.arrivals < self.job.world:
            yield 0.01 + self.job.world / 20_000
        self.has_met_all = True
        has_moved = self.is_patched and (yield Run(self.meeting, self.meeting.confirm(True), COUNTERS))
        if has_moved and self.machine:
            yield Run(self.machine, self.machine.joined(self.meeting.run))

    def _open(self, name, members):
        self.channels[name] = self.machine.calls.open(name, COLLECTIVES, f"group {name}", members, self.job.backend)
        if name in self.job.timeouts:
            self.machine.calls.set_timeout(self.channels[name], self.job.timeouts[name], self.job.has_a_watchdog)

    def _take_verdicts(self):
        for verdict in iter(self.machine.verdicts.take, None):
            if verdict.is_error:
                self.error = self.error or verdict.finding
            else:
                self.warnings.append(verdict.finding)

    def _perform(self, step):
        machine, world = self.machine, self.channels.get("world")
        if isinstance(step, Collective):
            yield from self._launch(self.channels[step.group], step.what, step.is_rejected)
        elif isinstance(step, Message):
            ends, name = step[:2], f"world-{step.source}-{step.destination}"
            if name not in self.channels:
                self.channels[name] = machine.calls.open(name, MESSAGES, name, ends, self.job.backend, world)
            sends = self.rank == step.source
            yield from self._launch(self.channels[name], _tensor("send", "message", step.size, sends=sends))
        elif isinstance(step, NewGroup):
            what = Description("new_group", "new_group", str(step.members), members=text.runs(step.members))
            yield from self._launch(self.channels["new_group"], what)
            if self.rank in step.members:
                self._open(step.name, step.members)
        elif isinstance(step, Values):
            self._post(machine.facts.open("values", world, Rules(on_disagreement=_diagnose)), step.digests, {}, 0)
        elif isinstance(step, Post):
            self._post(
                machine.facts.open("pace", self.channels[step.group], step.rules), None, step.details, step.value
            )
        elif isinstance(step, Kernel):
            self.stream.add(step)
        elif step in (SYNCHRONIZE, HOLD_THE_LOCK):
            self.is_silent = step == HOLD_THE_LOCK
            while self.stream.queue:
                yield max(0.01, self.job.world / 4000)
            self.is_silent = False
        elif isinstance(step, Raise):
            own = Finding(f"rank {self.rank} failed first: {step.error}", "mend it.", topic=FAILURE)
            first = yield Run(machine, machine.failures.announce(Failure(own, is_uncaught=True)))
            self.error = first.finding if first else own
        else:
            yield step

    def _post(self, fact, value, details, score):
        posting = Posting(self.rank, self.meeting.process.host, fact.count, value, details, score)
        self.machine.facts.post(fact, posting, self.job.now, Lasting(3, 3))

    def _launch(self, channel, what, is_rejected=False):
        machine = self.machine
        signature = Signature(*what) if isinstance(what, Exchange) else Signature(what)
        entry = machine.launch_asked(channel, signature, PATH, THREAD, self.job.now)
        machine.validate()
        if entry.stage == HELD:
            self.job.waited += 1
            verdict = yield Run(machine, machine.gate.compare(entry, is_async=False))
            if verdict:
                yield Run(machine, machine.verdict_raised(verdict))
                machine.calls.withdraw(entry)
                self.error, self.job.was_stopped = verdict.finding, True
                return
            machine.calls.allow(entry)
        if is_rejected:
            yield 1.0  # in which the audit runs
            machine.calls.withdraw(entry)
            return
        if not self.has_met_all:
            yield from self._connect()
        machine.launch_made(entry)
        if channel.backend == "gloo":
            yield from self._wait(entry)
        elif self.job.has_devices and channel.kind != CREATIONS:
            self.stream.add(Marker(entry, False, None), Marker(entry, True, None))

    def _wait(self, entry):
        """Gloo's part: it aborts on a mismatch, and a call ends once all have made it, or fails when one has gone."""
        job, machine, channel, what = self.job, self.machine, entry.channel, entry.record(self.rank)
        calls = job.launched.setdefault((channel.name, entry.position), {})
        calls[channel.tree.index] = what
        for index, other in calls.items():
            if _aborts(what, channel.tree.index, other, index) and not job.ranks[channel.members[index]].ending:
                job.aborts.append(entry.position)
        machine.calls.wait_began(entry, THREAD, job.now)
        pause = job.latency
        while len(calls) < len(channel.members) and not self.error:
            yield pause
            pause = min(1.5 * pause, 1)  # at twice, two ranks could overshoot each other for ever
            if any(index not in calls and job.ranks[each].ending for index, each in enumerate(channel.members)):
                cause = self.is_patched and (yield Run(machine, machine.wait_failed(entry, LOST)))
                self.error = cause or Finding("connection closed", "")
        machine.calls.wait_ended(THREAD)
        if not self.error:
            machine.calls.completed(entry)


def _aborts(one, i, two, j):
    if one.sent and two.sent:
        return one.sent[j] != two.expected[i] or two.sent[i] != one.expected[j]
    one, two = one.what, two.what
    if one.family == two.family == "message":
        return (one.bytes > two.bytes) if one.sends else (two.bytes > one.bytes)
    return (one.family, one.bytes, one.op) != (two.family, two.bytes, two.op)


def _diagnose(disagreement):
    earliest, latest, _ = disagreement
    suspects = minority({each.rank: each.value for each in latest})
    return Finding(f"drifted from step {earliest[0].number}", "", "drift", identity="drift", suspects=suspects)


class Job:
    """`bare` ranks run without pghardening, and `absent` ones die before init_process_group."""

    def __init__(self, world, backend, seed=0, mode="on", bare=(), latency=0.0005, loss=0.0, store=None, **options):
        self.world, self.backend, self.mode, self.latency, self.loss = world, backend, mode, latency, loss
        self.draw = random.Random(seed)
        self.groups_of = options.get("groups_of", lambda rank: {"world": range(world)})
        self.start_seconds = options.get("start_seconds", lambda rank: self.draw.uniform(0, 0.01))
        self.absent, self.timeouts = options.get("absent", ()), options.get("timeouts", {})
        self.has_a_watchdog = options.get("has_a_watchdog", True)
        self.observed = options.get("observed", lambda rank, now: {})  # more fields of a rank's Observation
        self.store_delay = options.get("store_delay", lambda now: 0)
        self.calls_the_roll = options.get("calls_the_roll", False)
        self.has_devices, self.is_compiled = options.get("has_devices", False), options.get("is_compiled", False)
        self.started, self.broken_link = {}, options.get("broken_link")  # the call that never completes
        self.finishes_anyway = options.get("finishes_anyway", ())  # its members that do, as a broadcast's root can
        self.store = {} if store is None else store
        self.now = self._store_is_free_at = 0.0
        self.requests = Counter()  # by whole second
        self.logs, self.aborts, self.launched, self.was_stopped = [], [], {}, False
        self.arrivals = self.waited = 0  # `waited` counts the launches that were held
        self._events, self._order, self._waiters = [], itertools.count(), {}
        self.ranks = [Rank(self, rank, rank not in bare) for rank in range(world)]

    def start(self, program):
        for rank in self.ranks:
            self._continue(rank, rank.main(program), None)
        return self

    def advance(self, seconds, until=lambda: False):
        deadline = self.now + seconds
        while self._events and self._events[0][0] <= deadline and not until():
            self.now, _, act, arguments = heapq.heappop(self._events)
            act(*arguments)
        return self

    def errors(self):
        return [rank.error for rank in self.ranks if rank.error]

    def warnings(self):
        return [each for rank in self.ranks for each in rank.warnings]

    def run(self, rank, task, then=lambda result: None):
        self.schedule(0, self._step, rank, task, then, None)

    def schedule(self, delay, act, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._order), act, arguments))

    def _delay(self):
        """Mostly short, with a long tail, so that ranks overtake each other."""
        return self.latency * self.draw.choice([0.5, 1, 1, 2, 6]) * self.draw.random()

    def _continue(self, rank, main, result):
        try:
            step = main.send(result)
        except StopIteration:
            return
        rank.validate()
        if isinstance(step, Run):
            self.run(rank, step, lambda result: self._continue(rank, main, result))
        else:
            self.schedule(step, self._continue, rank, main, None)

    def _step(self, rank, task, then, answer):
        if not rank.is_alive:
            return
        if rank.is_silent:
            return self.schedule(1, self._step, rank, task, then, answer)
        try:
            action = task.owner.resume(task.procedure, answer, self.now)
        except (StopIteration, StoreDown) as end:
            then(getattr(end, "value", None))
            return
        rank.validate()
        if isinstance(action, Sleep):
            self.schedule(action.seconds, self._step, rank, task, then, None)
        elif isinstance(action, Observe):
            observed = Observation([f"{SITE} in step"], f"{SITE} in step", **self.observed(rank.rank, self.now))
            self.schedule(0, self._step, rank, task, then, observed)
        elif isinstance(action, Examine):
            self.schedule(0, self._step, rank, task, then, None)
        elif isinstance(action, LookUp):
            self.schedule(0, self._step, rank, task, then, {})
        elif isinstance(action, End):
            rank.is_alive, rank.ending = False, "ended"
        elif isinstance(action, Log):
            if ONE_LOG not in action.unless_in:
                self.logs.append((self.now, rank.rank, action.finding))
            self.schedule(0, self._step, rank, task, then, [ONE_LOG])
        else:
            self.schedule(self._delay(), self._serve, rank, task, then, action)

    def _serve(self, rank, task, then, action):
        requests, space = [action] if isinstance(action, AwaitKey) else action, task.space or task.owner.me.run
        keys = sum(len(each.arguments) for each in requests if getattr(each, "name", "") == "read_many")
        self._store_is_free_at = max(self.now, self._store_is_free_at) + STORE_SECONDS * (len(requests) + keys / 10)
        self.requests[int(self._store_is_free_at)] += len(requests)
        is_lost = space != COUNTERS and self.draw.random() < self.loss  # a job that loses its own connection ends
        if isinstance(action, AwaitKey):
            if f"{space}/{action.key}" not in self.store and not is_lost:
                self._waiters[f"{space}/{action.key}"] = rank, task, then
                return
            answers = None
        else:  # a connection may break before the store has acted, or after
            has_acted = not is_lost or self.draw.random() < 0.5
            answers = [self._answer(space, *each) for each in requests] if has_acted else None
            answers = StoreDown("lost") if is_lost else answers
        delay = self._store_is_free_at - self.now + self._delay() + self.store_delay(self.now)
        if not isinstance(action, AwaitKey) and task.owner is rank.machine:
            self.schedule(delay, rank.machine.store_answered, delay, not task.is_background, self.now + delay)
        self.schedule(delay, self._step, rank, task, then, answers)

    def _answer(self, space, name, key, arguments):
        key = f"{space}/{key}"
        if name == "read_many":
            return [self.store.get(f"{space}/{each}", "") for each in arguments]
        if name == "add":
            self.store[key] = str(int(self.store.get(key, 0)) + int(arguments[0]))
            return int(self.store[key]) if space == COUNTERS else ""
        if name == "delete":
            self.store.pop(key, None)
        elif name == "put" or (name == "swap" and self.store.get(key, "") == arguments[0]):
            self.store[key] = arguments[-1]
            if name == "put" and key in self._waiters:
                delay = self._store_is_free_at - self.now + self._delay()
                self.schedule(delay, self._step, *self._waiters.pop(key), None)
        return self.store.get(key, "")
