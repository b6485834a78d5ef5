"""Looks at this process for a snapshot. It runs on our own thread, while the job's threads may be stuck."""

from __future__ import annotations

import os
import threading
import time
from functools import partial
from typing import Any

from ..core import background, callsite, host, memory, paths, reports
from ..core.callsite import Place
from ..core.limits import LIMITS
from . import effort, events, expected, free_threads
from .effort import Effort
from .protocol.machine import RankMachine
from .protocol.roll import RollCall
from .records.letters import AskProcess
from .records.snapshot import Observation

_SAVERS = (f"distributed{os.sep}checkpoint", f"torch{os.sep}serialization.py", "safetensors", "dist_checkpointing")


def metrics() -> dict[str, float]:
    found: dict[str, float] = {}
    for numbers in events.MEASURED.emit():
        found.update(numbers)
    return found


def examine(question: AskProcess) -> Any:
    """The answer may take files, and a dead disk must not keep our thread from answering other questions."""
    answers = background.within(LIMITS.disk, partial(events.QUESTIONED.emit, question.topic, question.subject))
    return answers[0] if answers else None


def _threads() -> list[int]:
    """Returns the job's threads. `threading` does not know of ours."""
    return [each.ident for each in threading.enumerate() if each.ident]


class Observer:
    def __init__(self, machine: RankMachine, roll_call: RollCall) -> None:
        self._machine = machine
        self._roll_call = roll_call
        self._effort = Effort()
        self._oom_kills = memory.oom_kills()

    def working_thread(self) -> int:
        """Returns the thread that stands for the rank: the one that trains, or else the main one.

        If that only waits for other threads, it is the one that has last made a call.
        """
        calls = self._machine.calls
        main = threading.main_thread().ident or 0
        trainer = calls.training.thread
        if trainer is not None and (trainer == main or _runs_the_jobs_code(background.places_of(trainer))):
            return trainer
        if not calls.last or calls.last.thread == main or calls.last.thread not in _threads():
            return main
        return calls.last.thread if _waits_for_threads(background.places_of(main)) else main

    def poll(self) -> None:
        self._effort.sample()
        working = self.working_thread()
        self._machine.calls.note_threads(working, {working, *_threads()})
        self._machine.publisher.note_expected_work(expected.seconds_left(working))

    def oom_kills(self) -> int | None:
        """Counts those since the session began."""
        return memory.oom_kills_since(self._oom_kills)

    def observe(self, is_brief: bool) -> Observation:
        """A brief one is taken twice a second in a healthy job, for its last state."""
        calls = self._machine.calls
        thread = self.working_thread()
        places = background.places_of(thread)
        observed = Observation(
            stack=callsite.stack(places),
            place=callsite.user_place(places),
            small_shared_memory=memory.describe_shared_memory(only_if_small=True),
        )
        if is_brief:
            return observed
        absentees = self._roll_call.absentees
        observed.notes = [note for notes in events.OBSERVED.emit(thread) for note in notes]
        observed.absentees = absentees.problem.splitlines()[1:] if absentees else []
        observed.oom_kills = self.oom_kills() or 0
        observed.findings = dict(reports.counts)
        observed.metrics = metrics()
        observed.is_expected = expected.seconds_left(thread) > 0
        observed.is_saving = self._may_be_saving()
        observed.free_thread = self._free_thread(thread)
        observed.has_just_run_out = self._has_just_run_out()
        if thread not in calls.blocked:
            backward = calls.backward if thread == calls.training.thread else None
            observed.trail = calls.training.trail(paths.of(places, backward))
            observed.is_at_work = self._is_idle() and self._effort.is_at_work(places, self._has_a_gpu())
        return observed

    def _has_a_gpu(self) -> bool:
        return bool(self._machine.device.name)

    def _free_thread(self, working: int) -> list[str]:
        """Returns the stack of a thread that may yet make a call, if there is one."""
        if not self._is_waiting(working):
            return callsite.stack(background.places_of(working))
        # A deadlock accounts for the working thread's wait alone. Another's may be for a rank that is only slow.
        return callsite.stack(free_threads.find([each for each in _threads() if each != working]))

    def _is_waiting(self, thread: int) -> bool:
        """Whether the thread waits for a call or for the device."""
        calls = self._machine.calls
        if thread in calls.blocked or (calls.backward and thread == calls.training.thread):
            return True
        return effort.is_surely_in_a_wait(thread, self._has_a_gpu())

    def _has_just_run_out(self) -> bool:
        calls = self._machine.calls
        counts = calls.training.counts
        if counts.ran_out_after is None or counts.batches:
            return False
        return not calls.last or calls.last.training.counts != counts

    def _is_idle(self) -> bool:
        """Whether the rank has no call to blame for its use of the CPU."""
        last = self._machine.calls.last_of_the_work
        return not self._machine.device.heads and (not last or time.monotonic() - last.time > LIMITS.still)

    def _may_be_saving(self) -> bool:
        """A child that is no daemon may be writing a checkpoint, as Megatron's does."""
        savers = [pid for pid, is_daemon in host.workers().items() if not is_daemon]
        if any(host.process_state(pid) not in ("", "Z") for pid in savers):
            return True
        free = [each for each in _threads() if each not in self._machine.calls.blocked]
        files = {code.co_filename for thread in free for code, _ in background.places_of(thread)}
        return any(saver in file for file in files for saver in _SAVERS)


def _runs_the_jobs_code(places: list[Place]) -> bool:
    """False for a thread that has ended, or that is idle in a pool."""
    return any(callsite.owner_of(code.co_filename) <= callsite.FRAMEWORK for code, _ in places)


def _waits_for_threads(places: list[Place]) -> bool:
    return not callsite.has_user_code(places) or free_threads.is_joining(places)
