"""Runs a rank's procedures: some on the thread that needs their result, the rest on one thread of its own."""

from __future__ import annotations

import socket
import threading
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from ..protocol import gate
from ..protocol.actions import Action, AwaitKey, Log, Message, Observe, Procedure, Result, Sleep, StoreDown
from ..protocol.node import Node
from .store import TIMEOUT, Store
from .tcp import await_readable

Start = Callable[[], Procedure[None]]


class _Task:
    def __init__(self, start: Start) -> None:
        self.start, self.procedure = start, start()
        self.due, self.key = 0.0, ""  # when it goes on, or the key that it waits for


class Driver:
    def __init__(self, node: Node, store: Store) -> None:
        self.node, self.store = node, store
        self.lock = threading.RLock()  # held for each step of a procedure, and for any other change to the node
        self.observe: Callable[[], Message] = dict
        self.log: Callable[[Message], None] = print
        self._thread: threading.Thread | None = None
        self._interrupt: Sequence[socket.socket] = ()
        self._is_stopping = False

    def run(self, procedure: Procedure[Result]) -> Result:
        """On the calling thread."""
        try:
            while True:
                time.sleep(self._advance(procedure, in_background=False)[0])
        except StopIteration as end:
            result: Result = end.value
            return result

    def _advance(self, procedure: Procedure[Any], in_background: bool) -> tuple[float, str]:
        """Runs it until it sleeps. Returns for how long, or until which key exists."""
        result: Any = None
        while True:
            with self.lock:
                self.node.now = time.monotonic()
                action: Action = procedure.throw(result) if isinstance(result, StoreDown) else procedure.send(result)
            if isinstance(action, Sleep):
                return action.seconds, ""
            if isinstance(action, AwaitKey):
                return float("inf"), action.key
            if isinstance(action, Observe):
                result = self.observe()
            elif isinstance(action, Log):
                result = self.log(action.finding)
            else:
                try:
                    result = self.store.request(action, retry=in_background)
                    if self.node.slow_requests or not in_background:
                        gate.note_latency(self.node, self.store.seconds)
                except StoreDown as reason:
                    result = reason

    def start(self, procedures: Sequence[Start], on_fault: Callable[[Exception], None], name: str) -> None:
        """The thread ends when one of them does, or at `stop`."""
        self._interrupt = socket.socketpair()
        self._interrupt[1].setblocking(False)
        tasks = list(map(_Task, procedures))
        self._thread = threading.Thread(target=self._work, args=(tasks, on_fault), name=name, daemon=True)
        self._thread.start()

    def _work(self, tasks: list[_Task], on_fault: Callable[[Exception], None]) -> None:
        interrupt = self._interrupt[0]
        while not self._is_stopping:
            task = min(tasks, key=lambda each: each.due)
            waiter, seconds = next((each for each in tasks if each.key), None), task.due - time.monotonic()
            try:
                if seconds <= 0:
                    seconds, task.key = self._advance(task.procedure, in_background=True)
                    task.due = time.monotonic() + seconds
                    continue
                with suppress(StoreDown):
                    if waiter and not self.store.down:
                        if self.store.wait(waiter.key, seconds, interrupt):
                            waiter.due, waiter.key = 0.0, ""
                        seconds = 0
                if await_readable([interrupt], seconds):
                    interrupt.recv(4096)
                    for each in tasks:
                        each.due = each.due if each.key else 0.0
            except StopIteration:
                break
            except Exception as fault:
                on_fault(fault)
                task.procedure, task.due, task.key = task.start(), time.monotonic() + 1, ""
        self.store.close()
        for end in self._interrupt:
            end.close()

    def wake(self) -> None:
        """Ends the background procedures' sleep."""
        with suppress(OSError, IndexError):
            self._interrupt[1].send(b"!")

    def stop(self, wait: bool = True) -> None:
        self._is_stopping = self.store.is_closed = True
        self.wake()
        if not self._thread:
            self.store.close()
        elif wait:
            self._thread.join(TIMEOUT)
