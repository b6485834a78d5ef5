"""This rank's channels, and the calls that its threads launch and wait for."""

from __future__ import annotations

import heapq
from itertools import islice
from typing import Container, NamedTuple, Sequence

from ...core.paths import Path
from ..records.calls import HELD, LAUNCHED, RecentCall
from ..records.trails import Counts
from .channel import Channel
from .entries import Entry, Signature
from .member import Member
from .training import Training

_MOST_PATHS = 1024  # that a channel remembers
_REQUESTS_A_SECOND = 1900  # the most store requests that the audits of the whole job may make
_SHORTEST_PERIOD = 0.02


class Blocked(NamedTuple):
    entry: Entry
    since: float


class Calls:
    def __init__(self, me: Member, origin: str) -> None:
        self.channels: dict[str, Channel] = {}
        self.last: Entry | None = None
        self.blocked: dict[int, Blocked] = {}  # by thread
        self.last_by_thread: dict[int, Entry] = {}
        self.training = Training()
        self.backward: Path | None = None  # of the pass that is running, as autograd's threads have none of their own
        # The thread that stands for the rank, as against a listener or a heartbeat. None until it is known.
        self.working_thread: int | None = None
        self._origin = origin  # where the rank was before its first call, in words
        self._me = me

    @property
    def period(self) -> float:
        """The seconds between rounds of the audit. In each round a rank makes two store requests."""
        checks = self._me.checks
        stall = checks.stall_seconds or 60
        for channel in self.channels.values():
            if channel.is_queued:
                stall = min(stall, channel.timeout / 2)
        wanted = min(checks.audit_seconds, stall / 6)
        return max(wanted, 2 * self._me.world / _REQUESTS_A_SECOND, _SHORTEST_PERIOD)

    def describe_the_last(self) -> str:
        if not self.last:
            return self._origin
        return f"{self.last.describe()} at {self.last.path.site}"

    def recent(self, most: int, clock_offset: float) -> list[RecentCall]:
        """Returns the latest calls, in their order. `clock_offset` turns our times into seconds since 1970."""
        logs = [reversed(each.log.entries.values()) for each in self.channels.values()]
        latest = islice(heapq.merge(*logs, key=lambda entry: -entry.time), most)
        return [entry.as_recent(clock_offset) for entry in latest][::-1]

    def timeout_of(self, channel: Channel) -> float:
        return self.channels.get(channel.group, channel).timeout

    def deadline_of(self, channel: Channel) -> float:
        """Returns the seconds within which a stall must be reported. Gloo's timeout raises, which carries a report."""
        return self.timeout_of(channel) if channel.is_queued else float("inf")

    # Training and threads

    def backward_began(self, path: Path, thread: int) -> None:
        self.backward = path
        if path is not self.training.backward or thread != self.training.thread:
            self.training = self.training._replace(backward=path, thread=thread)

    def backward_ended(self) -> None:
        self.backward = None

    def note_a_step(self, path: Path, steps: int) -> None:
        counts = self.training.counts
        self.training = self.training._replace(step=path, counts=Counts(steps, counts.batches, counts.ran_out_after))

    def note_batches(self, batches: int, has_run_out: bool) -> None:
        before = self.training.counts
        after = Counts(before.steps, 0, batches) if has_run_out else Counts(before.steps, batches, before.ran_out_after)
        self.training = self.training._replace(counts=after)

    def note_threads(self, working: int, alive: Container[int]) -> None:
        self.working_thread = working
        self.last_by_thread = {thread: entry for thread, entry in self.last_by_thread.items() if thread in alive}

    def is_the_ranks_own(self, entry: Entry) -> bool:
        return self.working_thread in (None, entry.thread)

    @property
    def last_of_the_work(self) -> Entry | None:
        """The working thread's last call."""
        return self.last if self.working_thread is None else self.last_by_thread.get(self.working_thread)

    def expect(self, entry: Entry, until: float) -> None:
        entry.expected_until = max(entry.expected_until, until)

    # Channels

    def open(
        self, name: str, kind: str, label: str, members: Sequence[int], backend: str = "", parent: Channel | None = None
    ) -> Channel:
        """Returns a new channel. One without a name serves a single call.

        For a channel of messages, `parent` is the channel of their group's collectives.
        """
        channel = Channel(name, kind, label, members, self._me.rank, backend)
        if parent:
            channel.group = parent.name
        if name:
            self.channels[name] = channel
        return channel

    def close(self, channel: Channel) -> None:
        channel.log.entries.clear()
        channel.is_audited = False
        self.channels.pop(channel.name, None)
        self._me.note_unchecked(channel.name, "")

    def stop_comparing(self, channel: Channel, why: str) -> None:
        """`why` is shown by `status()`, unless it is empty."""
        channel.is_compared = False
        self.stop_auditing(channel, why)

    def stop_auditing(self, channel: Channel, why: str) -> None:
        channel.is_audited = False
        if why:
            self._me.note_unchecked(channel.name, why)

    def shift(self, channel: Channel, unseen: int) -> None:
        """Notes launches that we did not see, or that peers may count differently."""
        channel.offset += unseen

    def set_timeout(self, channel: Channel, seconds: float, ends_the_process: bool = False) -> None:
        channel.timeout = seconds
        channel.timeout_ends_the_process = ends_the_process

    def set_note(self, channel: Channel, note: str) -> None:
        channel.note = note

    def note_uncounted_messages(self, group: Channel) -> None:
        group.traffic.has_uncounted_messages = True

    # Launches

    def begin(self, channel: Channel, signature: Signature, path: Path, thread: int, now: float) -> Entry:
        """Returns a new call's entry. `hold` or `allow` comes next."""
        if channel.held:
            self.stop_comparing(channel, f"calls of {channel.label} have interrupted each other")
        entry = Entry(channel, signature, path, self.training, thread, now)
        if path not in channel.known_paths and len(channel.known_paths) < _MOST_PATHS:
            channel.known_paths.add(path)
            entry.is_new_path = True
        return entry

    def hold(self, entry: Entry) -> None:
        entry.channel.held = entry

    def allow(self, entry: Entry) -> None:
        channel = entry.channel
        signature = entry.signature
        channel.held = None
        channel.log.append(entry)
        if channel.backend == "gloo":
            channel.predictor.learn(signature.pattern)
        channel.traffic.bytes += signature.size
        if signature.what.is_reduction:
            channel.traffic.reduced_bytes += signature.size
        self.last = entry
        self.last_by_thread[entry.thread] = entry
        self.blocked[entry.thread] = Blocked(entry, entry.time)  # NCCL's first launch waits for its peers

    def launched(self, entry: Entry) -> None:
        log = entry.channel.log
        log.launched = log.position
        entry.stage = LAUNCHED
        self.blocked.pop(entry.thread, None)

    def withdraw(self, entry: Entry) -> None:
        """Takes back a call that pghardening or torch has refused."""
        if entry.stage == HELD:
            entry.channel.held = None
            return
        entry.channel.log.retract(entry)
        self.blocked.pop(entry.thread, None)

    def skip(self, channel: Channel) -> None:
        """Advances the position past a call for which this rank has nothing to compare."""
        channel.log.position += 1

    # Waits

    def wait_began(self, entry: Entry, thread: int, now: float, expected_until: float = 0) -> None:
        self.blocked[thread] = Blocked(entry, now)
        if expected_until:
            self.expect(entry, expected_until)

    def wait_ended(self, thread: int) -> None:
        self.blocked.pop(thread, None)

    def completed(self, entry: Entry) -> None:
        log = entry.channel.log
        if log.completed <= entry.position:
            log.completed = entry.position + 1

    def validate(self) -> None:
        for name, channel in self.channels.items():
            assert channel.name == name
            assert channel.is_compared or not channel.is_audited
            assert not channel.held or channel.held.stage == HELD
            channel.log.validate()
        assert all(each.entry.stage != HELD for each in self.blocked.values())
