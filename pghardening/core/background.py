"""Runs our background threads, hidden from jobs that count or join all their threads."""

from __future__ import annotations

import _thread
import gc
import sys
import threading
from functools import partial
from operator import methodcaller
from types import FrameType
from typing import Any, Callable


def start(work: Callable[[], None]) -> None:
    _thread.start_new_thread(work, ())


def stay_unlisted() -> None:
    """Removes this thread from threading.enumerate(), where logging registers it as a thread that can't be joined."""
    if isinstance(vars(threading)["_active"].get(threading.get_ident()), threading._DummyThread):
        del vars(threading)["_active"][threading.get_ident()]


def frames_of(thread: int) -> list[FrameType]:
    """Returns another thread's frames, innermost first, or none if it has ended. Never follow their `f_back`.

    Python 3.11 may collect garbage, and so let that thread run on, while it makes a frame object. That can deadlock
    in `sys._current_frames()`, and crash in `f_back`.
    """
    frames, frame = [], _without_collection(sys._current_frames).get(thread)
    while frame:
        frames.append(frame)
        frame = _without_collection(partial(getattr, frame, "f_back"))
    return frames


def _without_collection(builtin: Callable[[], Any]) -> Any:
    if not gc.isenabled():
        return builtin()
    # No bytecode runs between these four calls, so no other thread sees the collector off.
    was_enabled, _, result, _ = map(methodcaller("__call__"), (gc.isenabled, gc.disable, builtin, gc.enable))
    if not was_enabled:  # the job has turned it off just now
        gc.disable()
    return result
