"""Decides when a wait has lasted so long that it is a *stall*, and logs the report on it and its end."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Container, NamedTuple

from ...core.finding import Finding
from ...core.limits import LIMITS
from ..records.letters import AskToPublish
from ..records.outcomes import HANG, HangReport
from .actions import Procedure, StoreDown
from .calls import Calls
from .device_progress import DeviceProgress
from .directory import Directory
from .echoes import Echoes
from .endings import Endings
from .entries import Entry
from .failures import Failures
from .gate import Gate
from .hangs import Excuses, Hangs
from .mail import Mail
from .member import Member
from .open_waits import OpenWaits

_MOST_LINES = 1024
# Shares of a watchdog's timeout. Past the first, no wait counts as expected, and past the second none as usual.
_LAST_EXCUSE = 0.7
_LAST_CHANCE = 0.9
_MOST_PAUSES = 16
_WORK_FACTOR = 5  # for an absent rank that is plainly at work
_SILENT_FACTOR = 5  # for peers that are silent, and not known to wait at all
_BLIND_FACTOR = 5  # a device that we can't follow may be working through a long queue


class _Pause(NamedTuple):
    began: float
    ended: float


@dataclass
class _Idleness:
    """The time after this rank's last call."""

    last: Entry | None = None
    probes: int = 0
    silent: list[int] = field(default_factory=list)  # the neighbours that have answered no probe


class Stalls:
    def __init__(
        self,
        me: Member,
        directory: Directory,
        mail: Mail,
        calls: Calls,
        device: DeviceProgress,
        waits: OpenWaits,
        hangs: Hangs,
        failures: Failures,
        gate: Gate,
        endings: Endings,
        echoes: Echoes,
    ) -> None:
        self._long_waits: dict[Entry, float] = {}  # that are still open, each with its start
        self._usual_waits: dict[str, float] = {}  # by line of code: the longest wait that has ended well
        self._reported: set[Entry] = set()  # by any rank
        self._reported_alone: set[Entry] = set()  # of those, while the store was down
        self._pauses: deque[_Pause] = deque(maxlen=_MOST_PAUSES)
        self._logged: dict[Entry, float] = {}  # by this rank, each with its start
        self._idleness = _Idleness()
        self._me = me
        self._directory = directory
        self._mail = mail
        self._calls = calls
        self._device = device
        self._waits = waits
        self._hangs = hangs
        self._failures = failures
        self._gate = gate
        self._endings = endings
        self._echoes = echoes
        mail.handle(HangReport, self._hear)

    def check(self, are_statuses_fresh: bool) -> Procedure[None]:
        """Runs once in each round of the audit."""
        waits = self._current_waits(are_statuses_fresh)
        yield from self.log_the_ends(waits)
        self._reported.intersection_update(waits)
        if are_statuses_fresh:
            self._reported -= self._reported_alone
            self._reported_alone.clear()
        self._follow_the_long_waits(waits)
        stalled = next((entry for entry, since in waits.items() if self._is_due(entry, since)), None)
        if stalled:
            yield from self._report(stalled, waits[stalled])
        elif are_statuses_fresh and self._calls.last and not waits:
            with suppress(StoreDown):
                yield from self._look_for_silent_waiters(self._calls.last)
        for entry, since in waits.items():
            waited = self._waited(since)
            if are_statuses_fresh and waited >= self._limit(entry):
                yield from self._endings.end_if_hopeless(entry, waited, freshness=self._limit(entry) / 4)

    def note_a_pause(self, began: float, ended: float) -> None:
        self._pauses.append(_Pause(began, ended))

    def _waited(self, since: float) -> float:
        """Leaves out the time in which this process has not run, since its peers may not have either."""
        paused = sum(each.ended - max(each.began, since) for each in self._pauses if each.ended > since)
        return self._me.now - since - paused

    def _current_waits(self, are_statuses_fresh: bool) -> dict[Entry, float]:
        """Old statuses only keep up the waits that have been reported."""
        waits = self._waits.unjoined()
        if not are_statuses_fresh:
            waits = {entry: since for entry, since in waits.items() if entry in self._reported}
        waits.update(self._waits.blocked())
        return waits

    def _limit(self, entry: Entry) -> float:
        """Returns how long the call may wait before it counts as stalled."""
        timeout = self._calls.deadline_of(entry.channel)
        stall_seconds = self._me.checks.stall_seconds or 0
        if self._may_be_behind_a_queue(entry):
            stall_seconds *= _BLIND_FACTOR
        clearly_longer = min(2 * self._usual_waits.get(entry.path.site, 0), _LAST_CHANCE * timeout)
        oldest_status = 2.5 * self._calls.period
        return max(min(stall_seconds, timeout / 2), clearly_longer, oldest_status)

    def _may_be_behind_a_queue(self, entry: Entry) -> bool:
        is_blind = entry.signature.awaits_a_device if entry.channel.backend == "gloo" else self._device.why_blind
        if not is_blind:
            return False
        return all(position > entry.position for position in self._directory.behind(entry.channel).values())

    def _is_due(self, entry: Entry, since: float) -> bool:
        limit = self._limit(entry)
        if self._waited(since) < limit or entry in self._reported or self._hangs.covers(entry):
            return False
        latest = self._hangs.latest
        is_put_off = latest and latest.is_expected and self._me.now - latest.heard_at < limit / 4
        return not is_put_off

    def _report(self, entry: Entry, since: float) -> Procedure[None]:
        waited = self._me.now - since
        with suppress(StoreDown):
            yield from self._gate.compare_a_stalled_call(entry)
        report = yield from self._hangs.inquire(excuses=self._excuses(entry, since))
        if not report.is_expected:
            self._reported.add(entry)
        if report is not self._hangs.latest:
            self._reported_alone.add(entry)
        is_a_repeat = entry in self._logged and entry in self._reported_alone
        if report.leader == self._me.rank and report.finding and not is_a_repeat:
            self._logged[entry] = since
            what = f"{entry.describe()} has waited {waited:.0f} s"
            yield from self._log(report.finding, what, keeps_waiting=not self._endings.reason(entry))

    def _log(self, finding: Finding, what: str, keeps_waiting: bool = True) -> Procedure[None]:
        fix = finding.fix
        if keeps_waiting:
            fix += " The job keeps waiting."
        if keeps_waiting and self._me.checks.inspect_command:
            fix += f" To look again: {self._me.checks.inspect_command}"
        yield from self._echoes.log(replace(finding, problem=what + finding.problem, fix=fix))

    def _excuses(self, entry: Entry, since: float) -> Excuses:
        waited = self._me.now - since
        for_work = min(_WORK_FACTOR * self._limit(entry), self._calls.timeout_of(entry.channel) / 2)
        return Excuses(waited < _LAST_EXCUSE * self._calls.deadline_of(entry.channel), waited < for_work)

    def _hear(self, report: HangReport) -> Procedure[None]:
        yield from ()
        if report.failure:
            self._failures.note_a_failed_wait()
        if not report.is_expected:
            waits = self._current_waits(are_statuses_fresh=True)
            self._reported.update(entry for entry, since in waits.items() if self._me.now - since > LIMITS.still)

    def log_the_ends(self, open_waits: Container[Entry]) -> Procedure[None]:
        for entry in [each for each in self._logged if each not in open_waits]:
            since = self._logged.pop(entry, None)
            if since is not None and self._failures.wait_failed_at < since:
                problem = f"{entry.describe()} completed after about {self._me.now - since:.0f} s"
                yield from self._echoes.log(Finding(problem, "", "recovery", HANG, identity=problem))

    # A long wait that has ended well, such as for one rank's evaluation, is usual for its line.

    def _follow_the_long_waits(self, waits: dict[Entry, float]) -> None:
        now = self._me.now
        for entry, since in self._long_waits.items():
            if entry not in waits:
                self._learn(entry.path.site, since, now)
        self._long_waits = {entry: since for entry, since in waits.items() if now - since > self._limit(entry) / 2}

    def _learn(self, site: str, since: float, until: float) -> None:
        if self._failures.wait_failed_at < since and len(self._usual_waits) < _MOST_LINES:
            self._usual_waits[site] = max(until - since, self._usual_waits.get(site, 0))

    # Ranks that wait in compiled code can't report, so a rank that has long made no call probes them twice.

    def _look_for_silent_waiters(self, last: Entry) -> Procedure[None]:
        idleness = self._idleness_after(last)
        idle_seconds = self._waited(last.time)
        limit = self._limit(last)
        if not self._is_any_neighbour_ahead():
            limit = max(limit, min(_SILENT_FACTOR * limit, self._calls.deadline_of(last.channel) / 2))
        if idleness.probes == 2 or idle_seconds < limit * (idleness.probes + 1) / 2:
            return
        if self._hangs.latest and self._hangs.latest.heard_at > last.time:
            return
        probed = idleness.silent if idleness.probes else self._compiled_neighbours()
        replies = yield from self._mail.ask(probed, AskToPublish())
        idleness.probes += 1
        idleness.silent = [rank for rank in probed if rank not in replies]
        if idleness.probes == 2 and idleness.silent and self._calls.last is last:
            report = yield from self._hangs.inquire(excuses=Excuses(expected=True))
            if report.leader == self._me.rank and report.finding:
                yield from self._log(report.finding, f"rank {self._me.rank} has made no call for {idle_seconds:.0f} s")

    def _is_any_neighbour_ahead(self) -> bool:
        for channel in self._calls.channels.values():
            progresses = [self._directory.progress_of(channel, rank) for rank in channel.tree.neighbours]
            if any(each and each.position > channel.position for each in progresses):
                return True
        return False

    def _idleness_after(self, last: Entry) -> _Idleness:
        before = self._idleness
        if before.last is not last:
            if before.last and before.probes == 2:
                self._learn(before.last.path.site, before.last.time, last.time)
            self._idleness = _Idleness(last)
        return self._idleness

    def _compiled_neighbours(self) -> list[int]:
        channels = [each for each in self._calls.channels.values() if each.position and each.is_queued]
        neighbours = {rank for each in channels for rank in each.tree.neighbours}
        statuses = self._directory.statuses.items()
        return [rank for rank, status in statuses if rank in neighbours and status.is_compiled and not status.left]

    def validate(self) -> None:
        assert len(self._usual_waits) <= _MOST_LINES
        assert self._idleness.probes <= 2
