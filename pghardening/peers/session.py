"""The *session* is a rank's part in the protocol while the default group lives. It drives the state machine."""

from __future__ import annotations

import os
import shlex
import time
from functools import partial
from typing import TYPE_CHECKING, Sequence
from weakref import WeakKeyDictionary

from ..calls import groups, operators
from ..core import background, callsite, device, exit_status, log, reports, text
from ..core.finding import Finding
from ..core.limits import LIMITS
from ..core.patch import fault
from ..core.upstream import c10d
from . import polling, users
from .io import rendezvous
from .io.runner import Runner
from .io.store import LATEST_RUN, Store
from .io.tcp import Address, TcpStore
from .observer import Observer, examine
from .protocol.actions import Procedure, put
from .protocol.channel import Channel
from .protocol.entries import Entry
from .protocol.machine import RankMachine
from .protocol.member import Checks
from .records.encoding import encode
from .records.letters import Echo
from .records.outcomes import FAILURE, HANG, MISMATCH, Verdict
from .records.profiles import PROFILE
from .records.status import LatestRun
from .routes import Routes
from .signposts import Signpost
from .startup import Startup
from .streams import Streams

if TYPE_CHECKING:
    from torch.distributed import Work

_FEW_RANKS = 256
_MOST_EARLY_AUDITS = 256  # for new paths

current: Session | None = None


def _address(store: Store) -> Address | None:
    return store.address if isinstance(store, TcpStore) else None


def _checks(store: Store) -> Checks:
    address = _address(store)
    judge = users.speaker(MISMATCH)
    reporter = users.speaker(HANG)
    return Checks(
        mode=judge.mode if judge else "off",
        stall_seconds=reporter.settings.stall_seconds if reporter else None,
        tells_failures=users.speaker(FAILURE) is not None,
        ends_hopeless_jobs=reporter is not None and reporter.mode == "strict",
        sees_launches=operators.is_possible(),
        audit_seconds=LIMITS.file_audit if store.grows else LIMITS.audit,
        compares_profiles=users.speaker(PROFILE) is not None,
        inspect_command=f"pghardening inspect {shlex.quote(text.printable(str(address)))}" if address else "",
    )


def _on_fault(error: Exception) -> None:
    fault(users.active(), error)


def _log(finding: Finding, unless_in: Sequence[str]) -> list[str]:
    patch = users.speaker(finding.topic)
    logs = log.destinations()
    is_there_already = bool(logs) and set(logs) <= set(unless_in)
    if patch and not is_there_already:
        patch.log(finding)
    return logs


class Launching:
    """What launches leave for the waits that follow them."""

    def __init__(self) -> None:
        self.handles: WeakKeyDictionary[Work, Entry] = WeakKeyDictionary()  # of async calls
        self.last_async: Entry | None = None  # which other code will wait for
        self.expects_a_final_wait = False  # at the end of the running backward pass
        self.tells_of_reductions = False  # see events.REDUCING


class Session:
    def __init__(self, startup: Startup, store: Store) -> None:
        meeting = startup.meeting
        origin = f"init_process_group at {callsite.user_line()}"
        self.startup = startup
        self.machine = RankMachine(meeting.run, meeting.rank, meeting.process, _checks(store), time.monotonic(), origin)
        self.observer = Observer(self.machine, meeting.roll_call)
        self.runner = Runner(self.machine.resume, store)
        self.runner.observe = self.observer.observe
        self.runner.examine = examine
        self.runner.log = _log
        self.runner.on_answer = self._note_an_answer
        self.runner.on_pause = self.machine.stalls.note_a_pause
        self.lock = self.runner.lock
        self.routes = Routes(self.machine)
        self.streams = Streams(_on_fault)
        self.launching = Launching()
        self.has_met_all = False  # the backend has connected this rank with every other
        self.signpost = Signpost(_address(store))
        self._reserve = background.Reserve()
        self._early_audits = 0
        self._job_store = c10d._get_default_store()  # keeps a store that this process hosts alive until we have left
        if startup.is_late and device.has_tensors():
            device.note_unseen_calls()
        self.routes.adopt_the_existing_groups()

    def start(self, has_met_all: bool) -> None:
        self.has_met_all = has_met_all
        self.startup.confirm(has_met_all)  # also for the agreement, which is best reached early
        self._enter_the_run()
        poll = partial(polling.poll_for_ever, self.machine, self.routes, self.streams, self.observer)
        self.runner.start([*self.machine.background(), poll], _on_fault)

    def _enter_the_run(self) -> None:
        meeting = self.startup.meeting
        reports.begin_a_run(meeting.run, meeting.rank)
        self._decide_on_the_connection()
        self.runner.store.change_run(meeting.run)
        self.runner.attempt(self._announce(meeting.run))

    def _announce(self, run: str) -> Procedure[None]:
        yield from self.machine.joined(run)
        if self.machine.me.rank == 0:  # for `pghardening inspect`
            yield [put(LATEST_RUN, encode("", LatestRun(run, self.machine.me.world)))]

    def note_first_launch(self, channel: Channel) -> None:
        """Confirms the run after a channel's first launch, which shows that all its members have joined the meeting."""
        self.has_met_all = len(channel.members) == self.machine.me.world
        if not self.runner.store.down and self.startup.confirm(self.has_met_all):
            self._enter_the_run()
        self._decide_on_the_connection()

    def _decide_on_the_connection(self) -> None:
        self.runner.store.keeps_connection = self.startup.meeting.is_complete or not rendezvous.is_hanging_up_safe()

    def audit_soon(self) -> None:
        """Brings the next round of the audit forward, unless that would overload the store."""
        if self.machine.me.world <= _FEW_RANKS:
            self.runner.wake()

    def note_a_new_path(self) -> None:
        """Publishes it soon, so that peers know of it should this rank die."""
        self._early_audits += 1
        if self._early_audits <= _MOST_EARLY_AUDITS:
            self.audit_soon()

    def _note_an_answer(self, seconds: float, in_background: bool) -> None:
        with self.lock:
            self.machine.store_answered(seconds, not in_background, time.monotonic())

    def deliver_verdicts(self) -> None:
        """Raises or warns of the verdicts that have come in. It runs on the job's own thread."""
        while self.machine.verdicts.undelivered:
            with self.lock:
                verdict = self.machine.verdicts.take()
            self.deliver(verdict)

    def deliver(self, verdict: Verdict | None) -> None:
        if not verdict or not verdict.finding:
            return
        finding = verdict.finding
        patch = users.speaker(finding.topic)
        if not patch:
            return
        if verdict.is_error and patch.mode != "warn":
            self.runner.run(self.machine.verdict_raised(verdict))
            patch.refuse(finding.problem, finding.fix, finding=finding)
        logs = patch.warn(finding.problem, finding.fix, finding.identity, finding)
        if logs is not None and not verdict.is_error and verdict.leader == self.machine.me.rank:
            self.runner.attempt(self.machine.echoes.send(Echo(finding, logs)))

    def why_unchecked(self) -> list[str]:
        reasons = [self.runner.store.down, *list(self.machine.me.unchecked.values())[:3]]
        reasons += self.routes.unknown_backends()
        reasons += self.streams.why_unchecked()
        return [each for each in reasons if each]

    def close(self, how: str, has_last_audit: bool) -> None:
        try:
            self.runner.attempt(self.machine.process_ending(how, has_last_audit))
            self.runner.store.is_closing = True
            if not self.runner.store.grows:
                self.runner.attempt(self.machine.delete_keys())
        finally:
            self.runner.stop()
            self._reserve.close()
            self.signpost.remove()
            self.startup.close()
            with self.lock:
                self.routes.drop(everything=True)
            self.streams.close()
            self._job_store = None


def _after_fork() -> None:
    global current
    exit_status.reason = ""
    if current:
        current.runner.store.abandon()
        current.signpost.remove()
        groups.inherited.append(current)  # freeing the session would free groups whose threads the child can't join
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
