"""Puts the parts of one rank's protocol together, and has the inputs that involve several of them.

A job's session and the tests' simulator both drive it. They let one thread in at a time, call the parts' methods, and
never write a field. An input that returns a procedure takes effect as that is run, by `resume`.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Callable, Sequence

from ...core.finding import Finding
from ...core.limits import LIMITS
from ...core.paths import Path
from ..analysis import hang_wording
from ..records.outcomes import Verdict
from ..records.snapshot import ABORTED, LOST, TIMED_OUT
from ..records.status import Posting, Process
from .actions import Procedure, Sleep, StoreDown, add, delete, read
from .audit import Audit
from .calls import Calls
from .channel import Channel
from .device_progress import DeviceProgress
from .directory import Directory
from .disputes import Disputes
from .echoes import Echoes
from .endings import Endings
from .entries import Entry, Signature
from .fact import FactLog
from .facts import Facts
from .failures import HANDLED_KEY, UNCAUGHT_KEY, Failures
from .gate import Gate
from .hangs import Hangs
from .judging import Judging
from .mail import Mail
from .member import Checks, Member
from .open_waits import OpenWaits
from .publisher import Publisher
from .questions import Questions
from .snapshots import SnapshotTaker
from .stalls import Stalls
from .tracing import Tracer
from .verdicts import Verdicts


class RankMachine:
    def __init__(self, run: str, rank: int, process: Process, checks: Checks, now: float, origin: str = "") -> None:
        me = Member(run, rank, process, checks, now)
        self.me = me
        self.resume = me.resume
        self.directory = Directory(me)
        self.mail = Mail(me, self.directory, str(rank))
        self.echoes = Echoes(self.directory, self.mail)
        self.questions = Questions(me, self.directory, self.mail)
        self.calls = Calls(me, origin)
        self.device = DeviceProgress(self.calls, now)
        self.facts = Facts(me, self.directory)
        self.failures = Failures(me, self.directory, self.mail, self.calls)
        self._add_the_parts_for_mismatches(me, self.directory, self.mail, self.calls)
        self._add_the_parts_for_hangs(me, self.directory, self.mail, self.calls)

    def _add_the_parts_for_mismatches(self, me: Member, directory: Directory, mail: Mail, calls: Calls) -> None:
        disputes = Disputes(me, directory, mail, calls, self.questions)
        self.verdicts = Verdicts(me, calls, self.echoes)
        mail.handle(Verdict, self.verdicts.hear)
        self.gate = Gate(me, directory, mail, calls, disputes, self.verdicts)
        self._tracer = Tracer(me, directory, mail, calls, disputes)
        self._judging = Judging(me, directory, mail, self.facts, self.verdicts, self.questions, self.echoes)
        self.publisher = Publisher(me, mail, calls, self.device, self._tracer, self.facts)
        self._audit = Audit(me, directory, mail, calls, self.publisher, self._tracer, self._judging, self.verdicts)

    def _add_the_parts_for_hangs(self, me: Member, directory: Directory, mail: Mail, calls: Calls) -> None:
        waits = OpenWaits(me, directory, calls, self.device)
        self.snapshots = SnapshotTaker(
            me, mail, calls, self.device, waits, self.publisher, self.verdicts, self.failures
        )
        self.hangs = Hangs(me, directory, mail, self.snapshots, self.failures, self.questions)
        endings = Endings(me, self.device, self.verdicts, self.hangs)
        self.stalls = Stalls(
            me, directory, mail, calls, self.device, waits, self.hangs, self.failures, self.gate, endings, self.echoes
        )

    def validate(self) -> None:
        """Checks the parts' invariants. The simulator does so after every input."""
        for part in (self.directory, self.calls, self.facts, self.verdicts, self._audit, self.stalls):
            part.validate()

    # The run and the store

    def joined(self, run: str) -> Procedure[None]:
        """Enters a run. This happens at the start, and again if the first run turns out to be a dead attempt's."""
        self.me.run = run
        self.directory.forget()
        self.publisher.forget()
        yield from self.publisher.publish()

    def store_answered(self, seconds: float, has_held_up_the_job: bool, now: float) -> None:
        pace = self.me.store_pace
        pace.note_answer(seconds, has_held_up_the_job, now)
        is_skipped = pace.is_too_costly(now) and self.me.checks.mode != "strict"
        why = "the store is slow, so calls are compared only after their launch"
        self.me.note_unchecked("slow", why if is_skipped else "")

    def background(self) -> list[Callable[[], Procedure[None]]]:
        """Returns the functions that start the procedures which run for as long as the rank lives."""
        return [self.mail.answer_for_ever, self._run_the_rounds]

    def _run_the_rounds(self) -> Procedure[None]:
        me = self.me
        # Rounds are spread evenly, higher ranks first, so that sums climb the tree within one round.
        next_round = me.now + self.calls.period * (me.world - me.rank) / me.world
        while True:
            yield Sleep(max(0, next_round - me.now))
            if me.now >= next_round:  # an early wake-up leaves the schedule as it is
                next_round = max(next_round + self.calls.period, me.now)
            try:
                yield from self._audit.run_a_round()
                yield from self.gate.slots.tidy()
                are_statuses_fresh = True
            except StoreDown:
                self.publisher.forget()
                are_statuses_fresh = False
            if me.checks.stall_seconds:
                yield from self.stalls.check(are_statuses_fresh)

    # Launches

    def launch_asked(self, channel: Channel, signature: Signature, path: Path, thread: int, now: float) -> Entry:
        """Returns a new call's entry. If that is HELD, `gate.compare` comes next, and otherwise it is allowed.

        Both happen in one step, so a peer that asks about this position either finds the call or sends it to the gate.
        """
        entry = self.calls.begin(channel, signature, path, thread, now)
        if self.gate.must_compare(entry):
            self.calls.hold(entry)
        else:
            self.calls.allow(entry)
        return entry

    def launch_made(self, entry: Entry) -> None:
        self.calls.launched(entry)
        if self.verdicts.unmended:
            self.verdicts.note_launch(entry)

    def verdict_raised(self, verdict: Verdict) -> Procedure[None]:
        self.verdicts.note_raised(verdict)
        yield from self.mail.stay_for_outcomes()

    def wait_failed(self, entry: Entry | None, how: str) -> Procedure[Finding | None]:
        """Returns the cause of a failed wait, if one is found. `entry` is None if we don't know which call it was."""
        self.failures.note_a_failed_wait()
        finding = None
        verdict = yield from self.verdicts.cause_of(entry, how)
        if not verdict:
            what = f"{entry.describe() if entry else 'a collective'} {how} on rank {self.me.rank}"
            finding = yield from self._failure_behind(entry, how, what)
            if not finding:
                finding = yield from self._hang_behind(entry, how, what)
                verdict = yield from self.verdicts.cause_of(entry, how)  # it may have come meanwhile
        if not verdict or not verdict.finding:
            yield from self.mail.stay_for_outcomes()
            return finding
        yield from self.verdict_raised(verdict)
        is_raised_there = verdict.is_held_back and verdict.leader != self.me.rank and self.me.checks.mode != "warn"
        return replace(verdict.finding, is_brief=is_raised_there)

    def _failure_behind(self, entry: Entry | None, how: str, what: str) -> Procedure[Finding | None]:
        if not self.me.checks.tells_failures:
            return None
        first = yield from self.failures.cause_of(entry or self.calls.last, how)
        if not first:
            return None
        problem = f"{first.finding.problem}\n  As a consequence, {what}"
        return replace(first.finding, problem=problem, is_brief=first.is_uncaught)

    def _hang_behind(self, entry: Entry | None, how: str, what: str) -> Procedure[Finding | None]:
        if not self.me.checks.stall_seconds or how == ABORTED:  # a job may abort a communicator on purpose
            return None
        report = yield from self.hangs.explain(entry, how)
        if how == LOST and not entry and not (report.finding and report.finding.suspects):
            return hang_wording.of_an_unknown_call(what, self.me.rank)
        if not report.finding:
            return None
        if how == LOST and report.failure == TIMED_OUT:
            what += f", after a wait on rank {report.leader} had timed out"
        return replace(report.finding, problem=what + report.finding.problem)

    # Facts

    def read_postings(self, fact: FactLog, ranks: Sequence[int]) -> Procedure[dict[int, Posting]]:
        """Returns those ranks' postings that have the number of this rank's latest, and its own."""
        yield from self.directory.read([rank for rank in ranks if rank != self.me.rank])
        found = {rank: self.facts.latest_of(fact, rank) for rank in (self.me.rank, *ranks)}
        return {rank: each for rank, each in found.items() if each and each.number == fact.count - 1}

    # The end

    def channel_closed(self, channel: Channel) -> None:
        self.calls.close(channel)
        self._tracer.forget(channel)

    def group_is_ending(self, channels: Sequence[Channel], with_facts: bool) -> Procedure[None]:
        # On Gloo the gate has compared every call, so a last audit is needed only if something went unchecked.
        is_needed = self.me.unchecked or any(each.backend != "gloo" for each in channels)
        if channels and is_needed and not self.failures.is_job_failing:
            yield from self._audit.finish(channels, with_facts)

    def process_ending(self, how: str, has_last_audit: bool) -> Procedure[None]:
        # An awaited posting may be about to explain the job's error.
        if (has_last_audit or self._judging.has_an_awaited_posting()) and not self.failures.is_job_failing:
            yield from self._audit_for_the_last_time()
        self.publisher.note_left(how)
        with suppress(StoreDown):
            yield from self._stay_for_the_meeting()
        yield from self.publisher.publish()
        yield from self.mail.stay_for_outcomes()

    def _audit_for_the_last_time(self) -> Procedure[None]:
        self.publisher.note_leaving()
        yield from self._audit.finish(list(self.calls.channels.values()), with_facts=True)
        yield from self._judging.show_the_overviews(self.calls.period, is_last=True)
        yield from self.stalls.log_the_ends([each.entry for each in self.calls.blocked.values()])
        yield from self._audit.leave_the_last_calls()

    def _stay_for_the_meeting(self) -> Procedure[None]:
        """Rank 0 may host the store, so it stays a moment for peers that are still finishing the meeting."""
        me = self.me
        while me.rank == 0 and me.now - me.started_at < LIMITS.joining and len(self.directory.statuses) < me.world - 1:
            yield from self.directory.present(range(me.world))
            yield Sleep(0.001)

    def delete_keys(self) -> Procedure[None]:
        """Deletes this rank's keys. The last rank to leave also deletes the keys that peers needed until then.

        This rank must read nothing after that: a request for several keys would wait for one that is gone.
        """
        if self.failures.is_job_failing or self.verdicts.unmended or self.verdicts.undelivered:
            return  # peers may still need them
        own = self.mail.used_keys | self.gate.slots.used_keys | self.verdicts.used_keys
        *_, departures = yield [*map(delete, sorted(own)), add("left"), read("left")]
        if departures != str(self.me.world):
            return
        shared = [UNCAUGHT_KEY, HANDLED_KEY, "left"]
        for kind in ("status", "last_calls", "wake", "inbox"):
            shared += [f"{kind}/{rank}" for rank in range(self.me.world)]
        yield list(map(delete, shared))
