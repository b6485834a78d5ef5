"""All that one rank knows."""

from __future__ import annotations

import json
from collections import deque
from typing import Callable, Hashable, Optional, Sequence

from .actions import Message, Procedure, read, read_many
from .channel import MODULUS, Channel, Entry

Handler = Callable[["Node", Message], Procedure[Optional[Message]]]

_REQUESTS_A_SECOND = 1900  # of the whole job, in its audits


class Node:
    """`mode` is that of rank_agreement. `stall_seconds` is None where no hang is to be reported."""

    def __init__(self, run: str, rank: int, world: int, mode: str = "on", stall_seconds: float | None = 60) -> None:
        self.run, self.rank, self.world, self.mode, self.stall_seconds = run, rank, world, mode, stall_seconds
        self.now = 0.0  # set by whoever runs a procedure, before each of its steps
        self.started_at = 0.0
        self.name = str(rank)  # for replies
        self.about: Message = {}  # its host and process, for peers' reports
        self.sees_every_launch = True
        self.audit_seconds = 0.5
        self.patience = 1.5 + world / 2000  # how long a live rank may take to answer

        self.channels: dict[str, Channel] = {}
        self.last: Entry | None = None
        self.blocked: dict[int, tuple[Entry, float]] = {}  # by thread: what it waits for, and since when
        self.unchecked: dict[Hashable, str] = {}  # by cause, for as long as that lasts

        self.states: dict[int, Message] = {}  # as peers last published them
        self.published = ""
        self.suspected_at: dict[str, object] = {}  # by channel: how far the ranks were at the last suspicion
        self.questions = 0
        self.silent_until: dict[int, float] = {}  # peers that have let a question go unanswered
        self.open_inquiries = 0
        self.outcomes: dict[str, Message] = {}  # of the latest inquiry on each subject

        self.must_ask_until: dict[str, int] = {}  # by channel: a peer has left the predicted path at this position
        self.slots: deque[tuple[str, int, str]] = deque()  # the gate's keys, each with its channel and position
        self.slow_requests = 0  # in a row
        self.verdicts: deque[Message] = deque(maxlen=32)
        self.due: list[Message] = []  # verdicts to raise or warn of, on the job's own thread
        self.doubts: set[str] = set()  # that some rank has warned of
        self.failed_at = float("-inf")  # when a wait last failed
        self.failures: dict[str, Message] = {}  # the job's first that was uncaught, and that was being handled

    @property
    def period(self) -> float:
        """Between audits, in each of which a rank makes two requests."""
        stall = min([self.stall_seconds or 60, *(each.timeout / 2 for each in self.channels.values())])
        return max(2 * self.world / _REQUESTS_A_SECOND, min(self.audit_seconds, stall / 6), 0.02)

    def stop_comparing(self, channel: Channel, why: str) -> None:
        channel.is_compared = channel.is_audited = False
        self.unchecked[channel.name] = why

    def close_channel(self, name: str) -> None:
        channel = self.channels.pop(name)
        channel.log.clear()
        for table in (self.unchecked, self.must_ask_until, self.suspected_at):
            table.pop(name, None)

    def encode(self, message: Message) -> str:
        return json.dumps({**message, "run": self.run}, separators=(",", ":"))

    def decode(self, text: str) -> Message | None:
        """None for anything that this run did not write."""
        try:
            message = json.loads(text or "0")
        except (ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) and message.get("run") == self.run else None

    def read_states(self, ranks: Sequence[int]) -> Procedure[None]:
        known = [rank for rank in ranks if rank in self.states]
        unknown = [rank for rank in ranks if rank not in self.states]
        requests = [read(f"state/{rank}") for rank in unknown]
        if known:
            *texts, more = yield [*requests, read_many([f"state/{rank}" for rank in known])]
        else:
            texts, more = (yield requests) if requests else [], []
        for rank, text in zip(unknown + known, texts + more):
            state = self.decode(text)
            if state:
                self.states[rank] = state

    def present(self, ranks: Sequence[int], fresh: bool = False) -> Procedure[list[int]]:
        """Those of the ranks, other than this one, that run pghardening and have not left."""
        others = [rank for rank in ranks if rank != self.rank]
        yield from self.read_states([rank for rank in others if fresh or rank not in self.states])
        return [rank for rank in others if rank in self.states and "left" not in self.states[rank]]

    def reached(self) -> str:
        last = self.last
        return f"{last.describe()} at {last.site}" if last else str(self.about.get("last", ""))

    def hosts(self, ranks: Sequence[int]) -> dict[str, str]:
        known = {**self.states, self.rank: self.about}
        return {str(rank): known[rank]["host"] for rank in ranks if "host" in known.get(rank, ())}

    # What the peers' published states say of a channel

    def _summary_of(self, channel: Channel, rank: int) -> Message:
        """Empty unless that rank's positions stand for the same calls as ours."""
        channels = self.states.get(rank, {}).get("channels", {})
        unopened = {"position": 0, "offset": 0} if channel.group in channels else {}  # its first message opens it
        summary: Message = channels.get(channel.name, unopened)
        return summary if summary.get("offset") is not None else {}

    def position_of(self, channel: Channel, rank: int) -> int | None:
        return self._summary_of(channel, rank).get("position")

    def behind(self, channel: Channel) -> list[int]:
        positions = {rank: self.position_of(channel, rank) for rank in channel.neighbours}
        return [rank for rank, position in positions.items() if position is not None and position < channel.position]

    def differs_from(self, channel: Channel, rank: int) -> bool:
        """At the latest position of which both know the digest."""
        for count, digest in reversed(self._summary_of(channel, rank).get("digests", ())):
            mark = channel.mark(count)
            if mark:
                return bool(mark[0] != digest)
        return False

    def sums(self, channel: Channel) -> dict[int, int]:
        """The balances of this rank and its descendants, after those numbers of calls at which all are known."""
        below = [dict(self._summary_of(channel, rank).get("sums", ())) for rank in channel.children]
        counts = set(below[0]).intersection(*below) if below else channel.marks()
        marks = {count: channel.mark(count) for count in sorted(counts)}
        return {
            count: (mark[1] + sum(each[count] for each in below)) % MODULUS for count, mark in marks.items() if mark
        }

    def is_unbalanced(self, channel: Channel) -> bool:
        return channel.has_splits and channel.index == 0 and any(self.sums(channel).values())
