"""Who this rank is, and what all parts of the protocol share."""

from __future__ import annotations

from typing import Hashable, NamedTuple

from ...core.limits import LIMITS
from ..records import encoding
from ..records.encoding import Record
from ..records.status import Process
from .actions import Clocked
from .store_pace import StorePace


class Checks(NamedTuple):
    """What this rank is to look for."""

    mode: str = "on"  # the mode of the check for mismatches
    stall_seconds: float | None = 60  # None where no hang is to be reported
    tells_failures: bool = True
    ends_hopeless_jobs: bool = False  # at a proven deadlock or death
    sees_launches: bool = True  # False before torch 2.4
    audit_seconds: float = LIMITS.audit
    compares_profiles: bool = False
    inspect_command: str = ""  # empty for a store that can't be reached from outside


class Member(Clocked):
    def __init__(self, run: str, rank: int, process: Process, checks: Checks, now: float = 0) -> None:
        self.run = run
        self.rank = rank
        self.process = process
        self.world = process.world
        self.checks = checks
        self.now = now
        self.started_at = now
        self.store_pace = StorePace()
        self.unchecked: dict[Hashable, str] = {}  # by cause: why something is going unchecked at present

    @property
    def answer_seconds(self) -> float:
        """How long a live rank may take to answer."""
        return LIMITS.answer + self.world / 2000 + self.store_pace.allowance

    def note_unchecked(self, cause: Hashable, why: str) -> None:
        """An empty `why` says that the cause has passed."""
        if why:
            self.unchecked[cause] = why
        else:
            self.unchecked.pop(cause, None)

    def encode(self, record: object) -> str:
        return encoding.encode(self.run, record)

    def decode(self, text: str, kind: type[Record]) -> Record | None:
        return encoding.decode(self.run, text, kind)
