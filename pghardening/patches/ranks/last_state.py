from __future__ import annotations

import math
import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...core import background, host, reports, sigterm_mark
from ...core.guards import Invocation
from ...core.limits import LIMITS
from ...core.patch import STOPPING, Harm, Kind, Patch, Target, contained
from ...core.upstream import C10D, dist
from ...peers import job
from ...peers.records.last_states import LastState
from ...steps import counting
from ._memory_history import MemoryHistory
from ._state_file import StateFile

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom="A rank is killed, the launcher stops the others at once, and no log says which went first, or where.",
    cause="A killed process writes nothing, and its peers get no time to.",
    remedy="With `PGHARDENING_REPORT_DIR`, each rank keeps its step, last calls, place and memory in a small file "
    "there, which a good end removes. `pghardening report` tells from those files who went first.",
    affected="Every torch release, under any launcher. The patch needs torch 2.4 or later.",
    link="https://docs.kernel.org/admin-guide/cgroup-v2.html#memory-interface-files",
    pasted=r"\boom\b|oom.kill|SIGKILL|\bkilled\b|signal 9|mpirun|\bsrun\b|slurmstepd",
)
PATCH.uses(job.launches_and_waits, job.quiet_endings, counting.counted)

_WRITES_A_SECOND = 500  # of the whole job
_CALLS = 6


class _Ending(NamedTuple):
    """These are fields of the last state."""

    ending: str
    is_consequence: bool = False
    has_lost_a_peer: bool = False


class _Writer:
    """Writes the state again and again, on a thread of its own."""

    def __init__(self, world: int) -> None:
        self.pid = os.getpid()
        self.writing_since = math.inf
        self.is_disk_slow = False
        self._period = max(LIMITS.last_state, world / _WRITES_A_SECOND)
        self._start_ticks = host.start_ticks(self.pid)
        self.file = StateFile(reports.folder)
        self._memory = MemoryHistory()
        self._ending: _Ending | None = None
        self._is_ending = threading.Event()
        self._has_ended = threading.Event()

    def run(self) -> None:
        try:
            latest = self._write_until_the_end()
            if latest and self._ending:
                self.file.write(replace(latest, time=time.time(), **self._ending._asdict()))
                self.file.close()
            else:
                self.file.remove()
        finally:
            self._has_ended.set()
            background.stay_unlisted()

    def _write_until_the_end(self) -> LastState | None:
        """Returns the last state that it has written."""
        while True:
            state = self._state()
            if not state:  # the session has ended without our hearing of it
                return None
            self.writing_since = time.monotonic()
            self.file.write(state)
            self.writing_since = math.inf
            background.stay_unlisted()
            if self._is_ending.wait(self._period):
                return state

    def _state(self) -> LastState | None:
        snapshot = job.brief_snapshot()
        if not snapshot or reports.rank is None:
            return None
        if self.is_disk_slow:  # it may have been so before the file was open
            sigterm_mark.silence()
        return LastState(
            run=reports.run,
            rank=reports.rank,
            command=reports.command(),
            job=reports.job_id(),
            started=reports.started,
            time=time.time(),
            period=self._period,
            start_ticks=self._start_ticks,
            snapshot=snapshot,
            calls=job.recent_calls(_CALLS),
            memory=self._memory.sample(snapshot.status.counts.steps),
            would_mark_sigterm=sigterm_mark.is_installed() and not self.is_disk_slow,
        )

    def end(self, ending: _Ending | None) -> None:
        """Without an `ending`, the file is removed."""
        self._ending = ending
        self._is_ending.set()
        self._has_ended.wait(LIMITS.disk)


class _State:
    def __init__(self) -> None:
        self.writer: _Writer | None = None
        self.survivable: list[_Writer] = []  # that have ended at an error which the job was handling
        self.reserve: background.Reserve | None = None  # to remove their files at the exit


state = PATCH.keeps(_State)


@PATCH.on(job.OPENED)
def begin() -> None:
    _end()
    if reports.folder and PATCH.is_active(C10D):
        sigterm_mark.install()
        state.writer = _Writer(dist.get_world_size())
        background.start(partial(contained, [PATCH], state.writer.run))


def _end(ending: _Ending | None = None) -> None:
    writer = state.writer
    state.writer = None
    if writer and writer.pid == os.getpid():  # a forked child is no rank
        writer.end(ending)


def _end_well() -> None:
    _end()
    for writer in state.survivable:
        if writer.pid == os.getpid():
            background.within(LIMITS.disk, writer.file.remove)
    state.survivable.clear()


@PATCH.on(job.ENDING)
def end(error: BaseException | None, is_uncaught: bool) -> None:
    if error and job.is_consequence(error):
        _end(_Ending("Ended at a call that failed", is_consequence=True, has_lost_a_peer=job.has_lost_a_peer(error)))
    elif error and is_uncaught:
        _end(_Ending(f"Ended with {type(error).__name__}"))
    elif error and state.writer:
        state.survivable.append(state.writer)
        state.reserve = state.reserve or background.Reserve()
        _end(_Ending(f"Left the job while handling {type(error).__name__}"))
    elif job.has_exited_badly():
        _end(_Ending("Exited with a status other than 0"))
    elif is_uncaught:
        _end_well()
    else:
        _end()


@PATCH.guard(Target("os", "_exit", optional=True))
def end_at_once(invocation: Invocation) -> None:
    if any(invocation.args) or invocation.kwargs.get("status"):
        _end(_Ending("Called os._exit with a status other than 0"))
    else:
        _end_well()


@PATCH.guard(Target("os", "execv", optional=True), Target("os", "execve", optional=True))
def end_for_another_program(invocation: Invocation) -> None:
    _end_well()


@PATCH.on(job.POLLED)
def keep_sigterm_from_a_slow_disk() -> None:
    writer = state.writer
    if writer and not writer.is_disk_slow and time.monotonic() - writer.writing_since > LIMITS.disk:
        writer.is_disk_slow = True
        background.start(sigterm_mark.silence)  # which lets go of the file, and so may block too


@PATCH.guard(Target("faulthandler", "register", optional=True), Target("faulthandler", "unregister", optional=True))
def make_way(invocation: Invocation) -> None:
    """`faulthandler` has one place for each signal, and the job's own use of it comes first."""
    if signal.SIGTERM in (*invocation.args[:1], invocation["signum"]):
        sigterm_mark.uninstall()


@PATCH.on(STOPPING)
def stop() -> None:
    _end()
    if state.reserve:
        state.reserve.close()
    sigterm_mark.uninstall()
