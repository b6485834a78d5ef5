"""Runs our background threads, hidden from jobs that count or join all theirs, and looks safely at other threads."""

from __future__ import annotations

import _thread
import gc
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from itertools import chain, compress, takewhile
from operator import attrgetter, methodcaller
from queue import SimpleQueue
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

from .callsite import Place
from .upstream import torch_release

GREEN_THREADS = "gevent or eventlet has replaced Python's threads or sockets"
_call = methodcaller("__call__")


def start(work: Callable[[], None]) -> None:
    """Starts a thread, unless `why_no_thread` has a reason."""
    if why_no_thread():
        return
    if "torch" in sys.modules and torch_release() < (2, 8):
        work = partial(_unseen_by_profilers, work)
    _thread.start_new_thread(work, ())


def _unseen_by_profilers(work: Callable[[], None]) -> None:
    """Runs the work as a profiler's callback, within which Python reports no calls to any profiler.

    torch's fails if a thread begins a wait during one recording and ends it in the next: pytorch#101632.
    """

    def callback(*event: Any) -> None:
        sys.setprofile(None)
        work()

    sys.setprofile(callback)  # this function's own return is the first event


def within(seconds: float, work: Callable[[], Any]) -> Any:
    """Returns the result of work that may block, as on a dead disk, or None if it takes longer than that.

    Where no thread can be started and none is in reserve, the work is not done.
    """
    results: list[Any] = []
    is_done = threading.Event()

    def run() -> None:
        try:
            results.append(work())
        finally:
            is_done.set()
            stay_unlisted()

    if not why_no_thread():
        start(run)
    elif _reserves:
        _reserves[-1].tasks.put(run)
    else:
        return None
    is_done.wait(seconds)
    return results[0] if results else None


class Reserve:
    """Keeps an idle thread for `within` on Python 3.12, which starts none once the main thread has ended."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        if sys.version_info[:2] == (3, 12) and not why_no_thread():
            start(self._serve)
            _reserves.append(self)

    def _serve(self) -> None:
        try:
            for task in iter(self.tasks.get, None):
                task()
        finally:
            self.close()

    def close(self) -> None:
        with suppress(ValueError):
            _reserves.remove(self)
        self.tasks.put(None)


_reserves: list[Reserve] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reserves.clear)


def why_no_thread() -> str:
    if has_green_threads():
        return GREEN_THREADS
    try:
        _thread.start_new_thread(int, ())
    except RuntimeError as error:  # Python 3.12 refuses once the main thread has ended
        return f"no thread can be started ({error})"
    return ""


def has_green_threads() -> bool:
    """Whether gevent or eventlet has replaced what we wait with. A wait of ours would then switch the job's tasks."""
    waits = _thread.start_new_thread, socket.socket, time.sleep
    return any(str(getattr(each, "__module__", "")).startswith(("gevent", "eventlet")) for each in waits)


def stay_unlisted() -> None:
    """Removes this thread from threading.enumerate(), where logging registers it as a thread that can't be joined."""
    if isinstance(vars(threading)["_active"].get(threading.get_ident()), threading._DummyThread):
        del vars(threading)["_active"][threading.get_ident()]


def is_on_a_python_thread() -> bool:
    """False on a thread that native code has started."""
    thread = vars(threading)["_active"].get(threading.get_ident())
    return thread is not None and not isinstance(thread, threading._DummyThread)


def places_of(thread: int) -> list[Place]:
    """Returns where a thread is, from its innermost frame outwards, or nothing if it has ended."""
    return _frames_of(thread, "f_lineno")


def instructions_of(thread: int) -> list[tuple[CodeType, int]]:
    """Like `places_of`, with the offset that each frame has reached in place of its line."""
    return _frames_of(thread, "f_lasti")


def _frames_of(thread: int, position: str) -> list[tuple[CodeType, int]]:
    """The thread must not run on meanwhile. A frame that we held would keep its variables alive, and on Python 3.11 a
    collection could deadlock in `sys._current_frames()`, or crash in `f_back`.
    """
    frames: list[FrameType] = []
    innermost = map(methodcaller("get", thread), map(_call, [sys._current_frames]))
    outwards = takewhile(bool, chain(innermost, map(attrgetter("f_back"), frames)))  # reads `frames` as it grows
    return _uninterrupted(frames, outwards, map(attrgetter("f_code", position), frames))


def instances_of(kind: type) -> list[Any]:
    """Scans every Python object. No thread may run meanwhile: one that builds a tuple fails if we refer to it."""
    objects: list[Any] = []
    every = chain.from_iterable(map(_call, [gc.get_objects]))
    return _uninterrupted(objects, every, compress(objects, map(kind.__subclasscheck__, map(type, objects))))


def _uninterrupted(scratch: list[Any], source: Iterator[Any], picked: Iterator[Any]) -> list[Any]:
    """Fills `scratch` from `source`, lists what `picked` takes from it, and empties it again.

    Both iterators must be lazy and built in. Then no bytecode runs, and so no other thread, with the collector off.
    """
    result: list[Any] = []
    steps: list[Any] = [partial(scratch.extend, source), partial(result.extend, picked), scratch.clear]
    is_collecting = gc.isenabled()
    try:
        was_enabled, *_ = map(_call, [gc.isenabled, *([gc.disable, *steps, gc.enable] if is_collecting else steps)])
    except Exception:  # as from an audit hook that forbids this
        if is_collecting:
            gc.enable()
        raise
    if is_collecting and not was_enabled:  # the job has turned it off just now
        gc.disable()
    return result
