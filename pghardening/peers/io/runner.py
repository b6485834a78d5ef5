"""Runs a state machine's procedures: some on the thread that needs their result, the rest on one thread of its own."""

from __future__ import annotations

import math
import os
import socket
import threading
import time
from contextlib import suppress
from time import sleep  # the real one, should gevent replace it later
from typing import Any, Callable, Mapping, Sequence

from ...core import background, host
from ...core.finding import Finding
from ...core.limits import LIMITS
from ..protocol.actions import (
    Action,
    AwaitKey,
    End,
    Examine,
    Log,
    LookUp,
    Observe,
    Procedure,
    Request,
    Result,
    Sleep,
    StoreDown,
)
from ..records.letters import AskProcess
from ..records.snapshot import ALIVE, DEAD, STOPPED, Observation
from ..records.status import Process
from .store import Store
from .tcp import NO_SIGPIPE, await_readable

Start = Callable[[], Procedure[None]]
Resume = Callable[[Procedure[Any], Any, float], Action]


def _fates(processes: Mapping[int, Process]) -> dict[int, str]:
    own_space = host.pid_space()
    return {rank: _fate(each.pid) for rank, each in processes.items() if own_space and each.pid_space == own_space}


def _fate(pid: int) -> str:
    letter = host.process_state(pid)
    if letter in ("", "Z", "X"):
        return DEAD
    if letter in ("T", "t"):
        return STOPPED
    return ALIVE


class _Task:
    def __init__(self, start: Start) -> None:
        self._start = start
        self.restart(0.0)

    def restart(self, at: float) -> None:
        self.procedure = self._start()
        self.resume_at = at
        self.key = ""  # that it waits for, if any


class Runner:
    def __init__(self, resume: Resume, store: Store, lock: Any = None) -> None:
        self._resume = resume
        self.store = store
        self.lock = lock or threading.RLock()  # held for each step of a procedure, and for any other input
        self.observe: Callable[[bool], Observation] = lambda is_brief: Observation()
        self.examine: Callable[[AskProcess], Any] = lambda question: None
        self.log: Callable[[Finding, Sequence[str]], list[str]] = lambda finding, unless_in: []
        self.on_answer: Callable[[float, bool], None] = lambda seconds, in_background: None
        self.on_pause: Callable[[float, float], None] = lambda began, ended: None
        self.has_stopped = threading.Event()
        self._interrupt: Sequence[socket.socket] = ()
        self._is_stopping = False
        store.on_wake = self.wake

    def run(self, procedure: Procedure[Result]) -> Result:
        """Runs the procedure to its end on the calling thread, and returns its result."""
        try:
            while True:
                wanted = self._advance(procedure, in_background=False)
                if isinstance(wanted, Sleep):  # only background procedures wait for keys
                    sleep(wanted.seconds)
        except StopIteration as end:
            result: Result = end.value
            return result

    def attempt(self, procedure: Procedure[Result]) -> Result | None:
        """Runs the procedure as `run` does, but returns None if the store is down."""
        try:
            return self.run(procedure)
        except StoreDown:
            return None

    def _advance(self, procedure: Procedure[Any], in_background: bool) -> Sleep | AwaitKey:
        """Runs the procedure until it wants to wait."""
        answer: Any = None
        while True:
            with self.lock:
                action = self._resume(procedure, answer, time.monotonic())
            if isinstance(action, (Sleep, AwaitKey)):
                return action
            answer = self._perform(action, in_background)

    def _perform(self, action: Action, in_background: bool) -> Any:
        if isinstance(action, list):
            return self._request(action, in_background)
        if isinstance(action, Observe):
            return self.observe(action.is_brief)
        if isinstance(action, Examine):
            return self.examine(action.question)
        if isinstance(action, LookUp):
            return _fates(action.processes)
        if isinstance(action, Log):
            return self.log(*action)
        if isinstance(action, End):
            os._exit(1)
        return None

    def _request(self, requests: list[Request], in_background: bool) -> list[Any] | StoreDown:
        try:
            answers = self.store.request(requests, retry=in_background)
        except StoreDown as reason:
            return StoreDown(*reason.args)  # without the traceback, which holds the callers' frames
        self.on_answer(self.store.seconds, in_background)
        return answers

    def start(self, procedures: Sequence[Start], on_fault: Callable[[Exception], None]) -> None:
        """Runs the procedures on a background thread, which ends when any of them does, or at `stop`."""
        self._interrupt = socket.socketpair()
        self._interrupt[1].setblocking(False)
        tasks = list(map(_Task, procedures))
        background.start(lambda: self._work(tasks, on_fault))

    def _work(self, tasks: list[_Task], on_fault: Callable[[Exception], None]) -> None:
        while not self._is_stopping:
            if background.has_green_threads():
                self.store.down = background.GREEN_THREADS
                break
            background.stay_unlisted()
            task = min(tasks, key=lambda each: each.resume_at)
            seconds = task.resume_at - time.monotonic()
            try:
                if seconds <= 0:
                    self._continue(task)
                else:
                    due = task.resume_at
                    self._rest(tasks, seconds)
                    self._note_a_pause(due)
            except StopIteration:
                break
            except Exception as fault:
                on_fault(fault)
                task.restart(time.monotonic() + LIMITS.retry)
        self.store.close()
        for end in self._interrupt:
            end.close()
        self.has_stopped.set()

    def _note_a_pause(self, due: float) -> None:
        """A rest that ends far too late shows that this process has not run, as when the job is suspended."""
        now = time.monotonic()
        if now - due > LIMITS.still:
            with self.lock:
                self.on_pause(due, now)

    def _continue(self, task: _Task) -> None:
        wanted = self._advance(task.procedure, in_background=True)
        task.key = wanted.key if isinstance(wanted, AwaitKey) else ""
        seconds = wanted.seconds if isinstance(wanted, Sleep) else math.inf
        task.resume_at = time.monotonic() + self.store.rest_after(seconds)

    def _rest(self, tasks: list[_Task], seconds: float) -> None:
        """Waits until a task's key exists, `wake` is called, or the time is up."""
        interrupt = self._interrupt[0]
        waiter = next((each for each in tasks if each.key), None)
        if waiter and not self.store.down:
            with suppress(StoreDown):
                if self.store.wait(waiter.key, seconds, interrupt):
                    waiter.key = ""
                    waiter.resume_at = 0.0
                seconds = 0
        if await_readable([interrupt], seconds):
            interrupt.recv(4096)
            for task in tasks:
                if not task.key:
                    task.resume_at = 0.0

    def wake(self) -> None:
        """Ends the background procedures' sleep."""
        with suppress(OSError, IndexError):
            self._interrupt[1].send(b"!", NO_SIGPIPE)

    def stop(self, wait: bool = True) -> None:
        self._is_stopping = True
        self.store.is_closed = True
        self.wake()
        if not self._interrupt:
            self.store.close()
        elif wait:
            self.has_stopped.wait(LIMITS.store)
