"""Gets one report on a hang for the whole job: one rank gathers the snapshots, analyses them, and tells the others."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from ...core.finding import Finding
from ...core.limits import LIMITS
from ..analysis import hang_wording
from ..analysis.causes import Role, analyze
from ..records.outcomes import HangReport
from ..records.snapshot import LOST, TIMED_OUT, Snapshot
from .actions import Procedure, Sleep, StoreDown
from .directory import Directory
from .entries import Entry
from .failures import Failures
from .gathering import gather
from .mail import Investigation, Mail
from .member import Member
from .questions import Questions
from .snapshots import SnapshotTaker


class Excuses(NamedTuple):
    """What may still put a report off."""

    expected: bool = False  # the job has said that the wait may be long
    at_work: bool = False  # the absent ranks are


NO_EXCUSES = Excuses()


class Hangs:
    def __init__(
        self,
        me: Member,
        directory: Directory,
        mail: Mail,
        snapshots: SnapshotTaker,
        failures: Failures,
        questions: Questions,
    ) -> None:
        self._me = me
        self._directory = directory
        self._mail = mail
        self._snapshots = snapshots
        self._failures = failures
        self._questions = questions

    @property
    def latest(self) -> HangReport | None:
        return self._mail.latest(HangReport)

    def covers(self, entry: Entry) -> bool:
        """Whether the latest report is about that call."""
        if not self.latest or not entry.channel.name:
            return False
        return [entry.channel.name, entry.position] in self.latest.covered

    def explain(self, entry: Entry | None, failure: str) -> Procedure[HangReport]:
        """Returns the report for a wait that has timed out or lost a connection. Ranks that fail together share it."""
        yield Sleep(LIMITS.gathering)
        latest = self.latest
        if latest and latest.failure and self._me.now - latest.heard_at < LIMITS.report_reuse:
            is_the_same_event = failure == LOST or not entry or self.covers(entry)
            if is_the_same_event:
                return latest
        return (yield from self.inquire(failure))

    def inquire(self, failure: str = "", excuses: Excuses = NO_EXCUSES) -> Procedure[HangReport]:
        """Unless the store has failed, the result is also the `latest`."""
        before = self.latest
        with suppress(StoreDown):
            yield from self._mail.inquire(HangReport, "hang", partial(self._investigate, failure, excuses))
        if self.latest and self.latest is not before:
            return self.latest
        own = yield from self._snapshots.take()
        finding = hang_wording.without_the_store(self._me.rank, own, self._directory.statuses.get(0), failure)
        return HangReport(leader=self._me.rank, finding=finding, failure=failure)

    def _investigate(self, failure: str, excuses: Excuses) -> Investigation[HangReport]:
        snapshots = yield from gather(self._directory, self._mail, range(self._me.world))
        audience = [rank for rank, each in snapshots.items() if each.has_answered]
        snapshots[self._me.rank] = yield from self._snapshots.take()
        analysis = analyze(snapshots, failure)
        report = HangReport(failure=failure, is_proven=analysis.is_proven)
        report.is_any_saving = any(each.observed.is_saving for each in snapshots.values())
        if (excuses.expected and analysis.is_expected) or (excuses.at_work and analysis.is_at_work):
            report.is_expected = True
        elif analysis.cause:
            report.finding = hang_wording.finding(analysis, analysis.cause, excuses.expected)
            report.covered = analysis.calls
            if analysis.cause is not Role.MISMATCHED:
                yield from self._add_the_differences(report.finding, snapshots)
            if failure == TIMED_OUT and self._me.checks.inspect_command:
                report.finding.fix += (
                    f" To look again, if the store's host still runs: {self._me.checks.inspect_command}"
                )
            handled = self._failures.first_handled
            if handled:  # that rank may be stuck in destroy_process_group, its error not yet printed
                report.finding.problem += f"\n  Before that, {handled.finding.problem}"
        return report, audience

    def _add_the_differences(self, finding: Finding, snapshots: dict[int, Snapshot]) -> Procedure[None]:
        answered = [rank for rank in sorted(snapshots) if snapshots[rank].has_answered]
        if finding.suspects and finding.suspects[0] in answered:
            yield from self._questions.add_the_differences(finding, [answered])
