"""All that one rank knows. Only the protocol's own modules write it."""

from __future__ import annotations

from collections import deque
from typing import Any, Hashable, NamedTuple, Optional, Sequence, Tuple

from . import records
from .actions import Clocked, Procedure, read, read_many
from .channel import MODULUS, Channel, Entry
from .records import Failure, Outcome, Process, Progress, Record, Status, Verdict

_REQUESTS_A_SECOND = 1900  # of the whole job, in its audits
_UNOPENED = Progress()

# A place in a device's stream: a call, whether it is that call's end or its beginning, and the session's event.
# Without a call it only marks a moment, such as the beginning of a wait.
Marker = Tuple[Optional[Entry], bool, Any]


class StreamProgress(NamedTuple):
    passed: Sequence[Marker]  # since the last poll
    pending: Sequence[Marker]


class Checks(NamedTuple):
    """What this rank is to look for, and what it can see."""

    mode: str = "on"  # for mismatches
    stall_seconds: float | None = 60  # None where no hang is to be reported
    tells_failures: bool = True
    sees_every_launch: bool = True
    audit_seconds: float = 0.5


class RankState(Clocked):
    def __init__(self, run: str, rank: int, process: Process, checks: Checks, now: float = 0) -> None:
        self.run, self.rank, self.world, self.process, self.checks = run, rank, process.world, process, checks
        self.now = self.started_at = now
        self.address = str(rank)  # for replies
        self.answer_seconds = 1.5 + self.world / 2000  # how long a live rank may take to answer

        self.channels: dict[str, Channel] = {}
        self.last: Entry | None = None
        self.origin = ""  # where it was before its first call, in words
        self.is_leaving, self.left = False, ""
        self.blocked: dict[int, tuple[Entry, float]] = {}  # by thread: what it waits for, and since when
        self.heads: dict[Hashable, tuple[Marker, float]] = {}  # by stream: its first pending marker, and since when
        self.unreached: dict[Channel, int] = {}  # the first launched call that the device has not come to
        self.device_moved_at = now
        self.log = ""  # the same for ranks whose standard error goes to one place
        self.gpu, self.is_compiled = "", False
        self.unchecked: dict[Hashable, str] = {}  # by cause, for as long as that lasts

        self.peers: dict[int, Status] = {}  # as they last published it
        self.published = ""
        self.own_keys: set[str] = set()  # to be deleted when it leaves
        self.suspected_at: dict[str, object] = {}  # by channel: how far the ranks were at the last suspicion
        self.questions = 0
        self.silent_until: dict[int, float] = {}  # peers that have let a question go unanswered
        self.open_inquiries = 0
        self.outcomes: dict[type, Outcome] = {}  # the latest of each kind

        self.must_ask_until: dict[str, int] = {}  # by channel: a peer has left the predicted path at this position
        self.slots: list[tuple[str, int, str]] = []  # the gate's keys, each with its channel and position
        self.kept_slots = 0  # by the last tidying
        self.slow_requests = 0  # in a row
        self.verdicts: deque[Verdict] = deque(maxlen=32)  # that are errors
        self.undelivered: list[Verdict] = []  # to raise or warn of, on the job's own thread
        self.unmended: Verdict | None = None  # the latest that this rank has raised, until it makes the right call
        self.doubts: set[str] = set()  # that some rank has warned of
        self.failed_at = float("-inf")  # when a wait last failed
        self.failures: dict[bool, Failure] = {}  # the job's first that was uncaught, and that was being handled
        self.reported_stalls: set[Entry] = set()
        self.probes: tuple[Entry | None, int, list[int]] = None, 0, []  # since that call: how many, and who was silent
        self.long_waits: dict[Entry, float] = {}  # that are still open, each with its beginning
        self.usual_waits: dict[str, float] = {}  # by line: the longest that has ended well
        self.logged_stalls: dict[Entry, float] = {}  # by this rank, each with its beginning

    @property
    def period(self) -> float:
        """Between audits, in each of which a rank makes two requests."""
        stall = min([self.checks.stall_seconds or 60, *(each.timeout / 2 for each in self.channels.values())])
        return max(2 * self.world / _REQUESTS_A_SECOND, min(self.checks.audit_seconds, stall / 6), 0.02)

    def has_reached(self, entry: Entry) -> bool:
        return entry.position < self.unreached.get(entry.channel, entry.position + 1)

    def stop_comparing(self, channel: Channel, why: str) -> None:
        channel.is_compared = channel.is_audited = False
        self.unchecked.update({channel.name: why} if why else {})

    def encode(self, record: object) -> str:
        return records.encode(self.run, record)

    def decode(self, text: str, kind: type[Record]) -> Record | None:
        return records.decode(self.run, text, kind)

    def status(self, channels: dict[str, Progress]) -> Status:
        last = f"{self.last.describe()} at {self.last.site}" if self.last else self.origin
        return Status(self.process, last, channels, self.is_leaving, self.left, self.gpu, self.is_compiled)

    def read_peers(self, ranks: Sequence[int]) -> Procedure[None]:
        run, known = self.run, [rank for rank in ranks if rank in self.peers]
        unknown = [rank for rank in ranks if rank not in self.peers]
        requests = [read(f"status/{rank}") for rank in unknown]
        if known:
            *texts, more = yield [*requests, read_many([f"status/{rank}" for rank in known])]
        else:
            texts, more = (yield requests) if requests else [], []
        for rank, text in zip(unknown + known, texts + more):
            status = self.decode(text, Status)
            if status and run == self.run:
                self.peers[rank] = status

    def present(self, ranks: Sequence[int], fresh: bool = False) -> Procedure[list[int]]:
        """Those of the ranks, other than this one, that run pghardening and have not left."""
        others = [rank for rank in ranks if rank != self.rank]
        yield from self.read_peers([rank for rank in others if fresh or rank not in self.peers])
        return [rank for rank in others if rank in self.peers and not self.peers[rank].left]

    def hosts(self, ranks: Sequence[int]) -> dict[str, str]:
        known = {rank: self.peers[rank].process.host for rank in ranks if rank in self.peers}
        return {str(rank): host for rank, host in {**known, self.rank: self.process.host}.items() if rank in ranks}

    # What the peers' statuses say of a channel

    def progress_of(self, channel: Channel, rank: int) -> Progress | None:
        """None unless that rank compares the channel."""
        channels = self.peers[rank].channels if rank in self.peers else {}
        progress = channels.get(channel.name, _UNOPENED if channel.group in channels else None)  # as before a message
        return progress if progress and progress.offset is not None else None

    def behind(self, channel: Channel) -> dict[int, int]:
        """The neighbours that have made fewer calls, with their positions."""
        every = {rank: self.progress_of(channel, rank) for rank in channel.neighbours}
        return {rank: each.position for rank, each in every.items() if each and each.position < channel.position}

    def not_compared_yet(self, channel: Channel) -> set[int]:
        """Those, and the neighbours that were still launching their last call when they published their digests."""
        digests = {rank: (self.progress_of(channel, rank) or _UNOPENED).digests for rank in channel.neighbours}
        return {
            *self.behind(channel),
            *(rank for rank, own in digests.items() if own and own[-1][0] < channel.launched),
        }

    def difference_to(self, channel: Channel, rank: int) -> tuple[int, int] | None:
        """After the most calls of which both know the digest: their number, and the difference, if that is new."""
        explained_count, explained = channel.explained.get(rank, (0, 0))
        for count, digest in reversed((self.progress_of(channel, rank) or _UNOPENED).digests):
            mark = channel.mark(count)
            if mark and count >= explained_count:
                difference = (mark[0] - digest) % MODULUS
                return None if difference == explained else (count, difference)
        return None

    def sums(self, channel: Channel) -> dict[int, int]:
        """The balances of this rank and its descendants, after those numbers of calls at which all are known."""
        children = (self.progress_of(channel, rank) or _UNOPENED for rank in channel.children)
        below = [{pair[0]: pair[1] for pair in each.sums} for each in children]
        counts = set(below[0]).intersection(*below) if below else channel.marks()
        marks = {count: channel.mark(count) for count in sorted(counts)}
        return {
            count: (mark[1] + sum(each[count] for each in below)) % MODULUS for count, mark in marks.items() if mark
        }

    def is_unbalanced(self, channel: Channel) -> bool:
        return channel.has_splits and channel.index == 0 and any(self.sums(channel).values())
