"""A series of calls that its members make in one order, as one rank has made them so far."""

from __future__ import annotations

import zlib
from collections import Counter
from functools import cached_property
from typing import Callable, Optional, Sequence

from .actions import Message
from .prediction import Predictor

# A group's collectives on one backend; the messages from one rank to another under one tag; the calls of new_group;
# values that should be equal, such as replicas' digests; a call that no peer could tell its counterpart of.
COLLECTIVES, MESSAGES, CREATIONS, VALUES, UNNUMBERED = "collectives", "messages", "creations", "values", "unnumbered"

MODULUS = 2**61 - 1
LOG_LENGTH = 2048
_SHORT_LOG_LENGTH = 256  # for channels that are many, or whose entries are large
_MARK_STEPS = 8, 64, 512, 4096
_KEPT_MARKS = 2048
_FAN_OUT = 32
_EQUAL = "family", "root", "op", "sparse", "parts", "label", "values"

# Given every rank's record where values began to differ and where they last did: the problem and the fix.
Diagnosis = Callable[[Sequence[Message], Sequence[Message]], Optional[Message]]


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


class Signature:
    """What one rank says of a call. Calls that differ only in their tensors' contents share one."""

    def __init__(self, facts: Message, index: int = 0) -> None:
        self.facts = facts
        self.has_splits = facts["family"] == "all_to_all"
        equal = [facts.get(name) for name in _EQUAL]
        equal += [] if self.has_splits else [facts.get("bytes"), facts.get("order")]
        equal += [facts.get("dtype")] if "op" in facts else []
        self.key = _checksum(equal)  # the same on every rank of a correct call
        self.pattern = _checksum([self.key, facts.get("dtype"), facts.get("known_op")])
        # What each rank sends, less what it expects. Over a correct all-to-all this sums to zero.
        self.balance = sum(
            hash((index, peer, sent * facts["width"])) - hash((peer, index, expected * facts["width"]))
            for peer, (sent, expected) in enumerate(zip(facts.get("sent", ()), facts.get("expected", ())))
        )


class Entry:
    """One call. It is "held" while it is compared, then "launching", then "launched"."""

    __slots__ = ("attempt", "balance", "channel", "digest", "offset", "position", "signature", "site", "state", "time")

    def __init__(self, channel: Channel, signature: Signature, site: str, time: float) -> None:
        self.channel, self.signature, self.site, self.time = channel, signature, site, time
        self.position, self.offset, self.attempt = channel.position, channel.offset, channel.rejections
        self.state = "held"
        self.digest = self.balance = 0  # the channel's, after this call

    def describe(self) -> str:
        return self.channel.describe(self.signature.facts["call"], self.position)

    def record(self, rank: int) -> Message:
        place = {"position": self.position, "offset": self.offset, "attempt": self.attempt, "state": self.state}
        return {**self.signature.facts, **place, "rank": rank, "site": self.site, "note": self.channel.note}


class Channel:
    def __init__(self, name: str, kind: str, label: str, members: Sequence[int], rank: int, backend: str = "") -> None:
        self.name, self.kind, self.label, self.members, self.backend = name, kind, label, members, backend
        self.index = members.index(rank)
        self.position = 0  # of the next call
        # What may have shifted the positions, such as launches that we didn't see. Ranks with different offsets can't
        # tell which of their calls belong together.
        self.offset = 0
        self.rejections = 0  # calls at this position that upstream has refused to launch
        self.held: Entry | None = None
        self.log: dict[int, Entry] = {}
        self.digest = self.balance = 0
        self.has_splits = False
        self.is_compared = True
        # Gloo's messages may have any number of tags, and need never be received. The gate sees to those that are.
        self.is_gloo_stream = (kind, backend) == (MESSAGES, "gloo")
        self.is_audited = kind in (COLLECTIVES, MESSAGES, VALUES) and not self.is_gloo_stream
        self.unjoined: tuple[int, Entry] | None = None  # a neighbour's position, and the call that it has not made
        self.predictor = Predictor()
        self.known_lines: set[object] = set()
        self.group = name  # for messages: the channel of their group's collectives
        self.timeout = float("inf")  # after which a watchdog ends the process
        self.note = ""  # a call of this rank that did nothing
        self.published: Counter[str] = Counter()  # how often, by topic
        self.common_patches: list[str] | None = None  # that all members run, once that is agreed
        self.diagnose: Diagnosis | None = None
        self._marks: dict[int, tuple[int, int]] = {}  # that have left the log

    def append(self, entry: Entry) -> None:
        signature = entry.signature
        # Values may differ for a moment and then agree again, so theirs is no running digest.
        entry.digest = self.digest = signature.key if self.kind == VALUES else hash((self.digest, signature.key))
        entry.balance = self.balance = (31 * self.balance + signature.balance) % MODULUS
        entry.state, self.held, self.rejections = "launching", None, 0
        self.has_splits |= signature.has_splits
        self.predictor.learn(signature.pattern)
        self.log[entry.position], self.position = entry, entry.position + 1
        is_short = self.kind == MESSAGES or len(signature.facts.get("values", ())) > 64
        old = self.log.pop(entry.position - (_SHORT_LOG_LENGTH if is_short else LOG_LENGTH), None)
        if old and (old.position + 1) % _MARK_STEPS[2] == 0:
            self._marks[old.position + 1] = old.digest, old.balance
            self._marks.pop(old.position + 1 - _KEPT_MARKS * _MARK_STEPS[2], None)

    def retract(self, entry: Entry) -> None:
        """For a call that upstream has refused to launch: the next one takes its position."""
        if self.position == entry.position + 1:
            self.digest, self.balance = self.mark(entry.position) or (0, 0)
            self.position, self.rejections = entry.position, entry.attempt + 1
            del self.log[entry.position]

    @property
    def latest_time(self) -> float:
        return self.log[self.position - 1].time if self.position - 1 in self.log else 0.0

    def entry_at(self, position: int) -> Entry | None:
        return self.held if self.held and self.held.position == position else self.log.get(position)

    def mark(self, count: int) -> tuple[int, int] | None:
        """The digest and the balance after that many calls, if they are still known."""
        entry = self.log.get(count - 1)
        return (entry.digest, entry.balance) if entry else self._marks.get(count)

    def marks(self) -> dict[int, tuple[int, int]]:
        """The latest, and at round numbers, of which ranks that have come unequally far will share some."""
        counts = {self.position, *((self.position // step - back) * step for step in _MARK_STEPS for back in (0, 1))}
        return {count: mark for count in sorted(counts) for mark in [self.mark(count)] if mark}

    @cached_property
    def children(self) -> list[int]:
        """In a tree over the members, in which a rank stands before its descendants."""
        found: list[int] = []
        step = 1
        while step < len(self.members) and self.index % (step * _FAN_OUT) == 0:
            found += self.members[self.index + step : self.index + step * _FAN_OUT : step]
            step *= _FAN_OUT
        return found

    @cached_property
    def neighbours(self) -> list[int]:
        """Those whom this rank audits. Both sides in a ring, since only the rank that is ahead can compare."""
        ring = (self.members[(self.index + side) % len(self.members)] for side in (-1, 1))
        return sorted({*self.children, *ring} - {self.members[self.index]})

    def describe(self, call: str, position: int) -> str:
        number = "" if self.kind == UNNUMBERED else f" #{position + 1}"
        return f"{call}{number} {'from' if self.kind == MESSAGES else 'of'} {self.label}"
