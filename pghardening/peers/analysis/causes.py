"""Finds the cause of a hang or of a failed wait in the ranks' snapshots."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any

from ...core import text
from ..records.snapshot import ALIVE, DEAD, LOST, STOPPED, UNSEEN, Snapshot
from . import waits
from .waits import Snapshots, Wait

_MOST_CALLS = 64


class Role(Enum):
    """The part that a rank can have in a hang. The first that any rank has is the cause, but for bystanders."""

    MISMATCHED = auto()  # it knows of a mismatch, which makes ranks fail and leave as well as wait
    DEAD = auto()
    CUT_OFF = auto()  # silent, like all of its host, after a connection was lost
    STOPPED = auto()
    LEFT = auto()
    ABSENT = auto()  # others wait for it, and it waits for nobody. A healthy device may be waiting for such a rank.
    IDLE_BESIDE_SILENT = auto()  # it has long made no call, and peers in compiled code may be waiting for it
    IDLE_BESIDE_A_DEVICE = auto()  # the same, and a peer's device may be, in a graph's replay
    DEVICE_BEHIND = auto()  # it has launched the call, and its device has not come to it
    DEADLOCKED = auto()
    AWAITED_AND_SILENT = auto()
    UNKNOWN = auto()  # others wait for it, and it has never published a status
    UNCOUNTED = auto()  # in a call of a group whose counts are out of step, so the calls may differ
    BLIND = auto()  # in a call that all have launched, on a device that we can't follow
    ALL_STARTED = auto()  # in a call that all have started, and none has completed
    UNFINISHED = auto()  # in a call that all have started
    LATE = auto()  # others wait for it, while it waits in a call that may yet complete
    WAITING = auto()


_EXCUSABLE = Role.ABSENT, Role.IDLE_BESIDE_SILENT, Role.AWAITED_AND_SILENT


class Analysis:
    def __init__(self, snapshots: Snapshots, failure: str) -> None:
        self.snapshots = snapshots
        self.failure = failure
        self.waits = waits.find_waits(snapshots)
        self.roles: dict[Role, list[int]] = {}
        self.silent: list[int] = []  # they gave no answer, and may be healthy
        self.cause: Role | None = None  # None if nothing is wrong

    @property
    def calls(self) -> list[list[Any]]:
        """The calls that are waited for, as [channel, position]."""
        return [[wait.call.channel, wait.call.position] for wait in self.waits[:_MOST_CALLS]]

    @property
    def culprits(self) -> list[Snapshot]:
        ranks = self.roles[self.cause] if self.cause else []
        return [self.snapshots[rank] for rank in ranks if rank in self.snapshots]

    @property
    def is_expected(self) -> bool:
        """Whether the job has said that the absent ranks' work, or the wait for them, may take long."""
        if self.cause is Role.DEADLOCKED and self.ways_out:
            return all(each.is_expected for wait in self.waits for each in wait.variants)
        if self.cause not in _EXCUSABLE:
            return False
        calls = [call for wait in self.waits[:1] for call in wait.variants]
        if calls and all(each.is_expected for each in calls):
            return True
        waited = max((each.seconds for each in calls), default=0)
        return all(_expects_its_work(each, waited) for each in self.culprits)

    @property
    def is_at_work(self) -> bool:
        return self.cause in _EXCUSABLE and all(each.observed.is_at_work for each in self.culprits)

    @property
    def is_proven(self) -> bool:
        """Whether the job can't go on, however long it waits."""
        if self.cause is Role.DEAD:
            return not set(self.roles[Role.DEAD]).isdisjoint(rank for wait in self.waits for rank in wait.missing)
        if self.cause is not Role.DEADLOCKED or self.ways_out:
            return False
        return all(wait.call.is_blocked for wait in self.waits if wait.missing)

    @property
    def ways_out(self) -> dict[int, list[str]]:
        """By deadlocked rank: the stack of a thread that may yet make a call that others wait for."""
        deadlocked = set(self.roles[Role.DEADLOCKED])
        found = {}
        for wait in self.waits:
            for rank in sorted(deadlocked.intersection(wait.missing)):
                snapshot = self.snapshots[rank]
                if snapshot.observed.free_thread and not waits.has_launched(snapshot, wait.call):
                    found[rank] = snapshot.observed.free_thread
        return found


def _expects_its_work(snapshot: Snapshot, waited: float) -> bool:
    if snapshot.has_answered:
        return snapshot.observed.is_expected
    return waited < snapshot.status.expected_seconds


def analyze(snapshots: Snapshots, failure: str = "") -> Analysis:
    """`snapshots` lacks the ranks of which nothing is known. `failure` says how a wait has failed, if one has."""
    analysis = Analysis(snapshots, failure)
    roles = analysis.roles
    awaited = {rank for wait in analysis.waits for rank in wait.missing}
    roles[Role.MISMATCHED] = [rank for rank in sorted(snapshots) if snapshots[rank].mismatch]
    _sort_the_unheard(analysis, awaited)
    _sort_the_waiting(analysis)
    _sort_the_awaited(analysis, awaited)
    _sort_the_idle(analysis)
    causes = [role for role in Role if roles[role] and not _is_a_bystander(analysis, role, awaited)]
    if analysis.waits or failure or roles[Role.IDLE_BESIDE_SILENT]:
        analysis.cause = causes[0] if causes else None
    return analysis


def _is_a_bystander(analysis: Analysis, role: Role, awaited: set[int]) -> bool:
    """A rank that nobody waits for may have finished with `os._exit`, while others wait for an absent one."""
    if role not in (Role.DEAD, Role.STOPPED) or analysis.failure:
        return False
    return bool(analysis.roles[Role.ABSENT]) and awaited.isdisjoint(analysis.roles[role])


def _sort_the_unheard(analysis: Analysis, awaited: set[int]) -> None:
    snapshots = analysis.snapshots
    roles = analysis.roles
    unheard = [rank for rank in sorted(snapshots) if not snapshots[rank].has_answered]
    staying = [rank for rank in unheard if not snapshots[rank].status.left]
    roles[Role.UNKNOWN] = sorted(awaited.difference(snapshots))
    roles[Role.LEFT] = [rank for rank in unheard if rank in awaited and snapshots[rank].status.left]
    roles[Role.DEAD] = [rank for rank in staying if snapshots[rank].fate == DEAD]
    roles[Role.STOPPED] = [rank for rank in staying if snapshots[rank].fate == STOPPED]
    # Silence alone is no proof of death: a healthy rank may hold its interpreter lock.
    silent = [rank for rank in staying if snapshots[rank].fate in (ALIVE, UNSEEN)]
    roles[Role.CUT_OFF] = []
    if analysis.failure == LOST and not roles[Role.DEAD]:
        unseen = [rank for rank in silent if snapshots[rank].fate == UNSEEN]
        roles[Role.CUT_OFF] = [rank for rank in unseen if not snapshots[rank].status.is_compiled]
    analysis.silent = sorted(set(silent) - set(roles[Role.CUT_OFF]))
    roles[Role.AWAITED_AND_SILENT] = [rank for rank in analysis.silent if rank in awaited]


def _sort_the_waiting(analysis: Analysis) -> None:
    roles = analysis.roles
    joined = [wait for wait in analysis.waits if not wait.missing and wait.call.holds_up]
    unanimous = [wait for wait in joined if set(text.unpack(wait.call.members)) <= {*wait.ranks, *analysis.silent}]
    roles[Role.WAITING] = _ranks_in(analysis.waits)
    roles[Role.UNFINISHED] = _ranks_in(joined)
    roles[Role.UNCOUNTED] = _ranks_in([wait for wait in joined if not _is_counted(wait, analysis.snapshots)])
    roles[Role.ALL_STARTED] = _ranks_in(unanimous)
    roles[Role.BLIND] = [rank for rank in roles[Role.UNFINISHED] if analysis.snapshots[rank].why_blind]
    roles[Role.DEADLOCKED] = sorted(waits.deadlocked(analysis.waits, analysis.snapshots))


def _sort_the_awaited(analysis: Analysis, awaited: set[int]) -> None:
    snapshots = analysis.snapshots
    roles = analysis.roles
    answered = {rank for rank, each in snapshots.items() if each.has_answered}
    held_up = set(_ranks_in([wait for wait in analysis.waits if wait.missing or wait.call.holds_up]))
    queued = set()
    for wait in analysis.waits:
        queued |= {rank for rank in wait.missing if rank in answered and waits.has_launched(snapshots[rank], wait.call)}
    roles[Role.DEVICE_BEHIND] = sorted(queued - held_up)
    roles[Role.ABSENT] = sorted((awaited & answered) - held_up - queued)
    roles[Role.LATE] = sorted((awaited & answered) - set(roles[Role.DEADLOCKED]))


def _sort_the_idle(analysis: Analysis) -> None:
    """Finds the ranks that others may be waiting for where we can't see it."""
    snapshots = analysis.snapshots
    roles = analysis.roles
    involved = {*roles[Role.WAITING], *roles[Role.DEVICE_BEHIND]}
    idle = [rank for rank in sorted(snapshots) if snapshots[rank].has_answered and not snapshots[rank].is_busy]
    idle = [rank for rank in idle if rank not in involved]
    may_wait_in_silence = any(snapshots[rank].status.is_compiled for rank in analysis.silent)
    is_all_quiet = not analysis.waits and not analysis.failure
    roles[Role.IDLE_BESIDE_SILENT] = idle if may_wait_in_silence and is_all_quiet else []
    unseen = {name for rank in roles[Role.DEVICE_BEHIND] for name in _uncounted_channels(snapshots[rank])}
    roles[Role.IDLE_BESIDE_A_DEVICE] = [rank for rank in idle if not unseen.isdisjoint(snapshots[rank].status.channels)]


def _uncounted_channels(snapshot: Snapshot) -> list[str]:
    return [name for name, progress in snapshot.status.channels.items() if progress.offset is None]


def _is_counted(wait: Wait, snapshots: Snapshots) -> bool:
    return all(waits.is_in_step(snapshots[rank], wait.call) for rank in wait.ranks)


def _ranks_in(some: list[Wait]) -> list[int]:
    return sorted({rank for wait in some for rank in wait.ranks})
