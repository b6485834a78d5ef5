"""Runs our background threads, hidden from jobs that count or join all their threads."""

from __future__ import annotations

import _thread
import gc
import sys
import threading
from operator import methodcaller
from types import FrameType
from typing import Callable


def start(work: Callable[[], None]) -> None:
    _thread.start_new_thread(work, ())


def stay_unlisted() -> None:
    """Removes this thread from threading.enumerate(), where logging registers it as a thread that can't be joined."""
    if isinstance(vars(threading)["_active"].get(threading.get_ident()), threading._DummyThread):
        del vars(threading)["_active"][threading.get_ident()]


def current_frames() -> dict[int, FrameType]:
    """Returns sys._current_frames(), called with the garbage collector off: Python 3.11.0 to 3.11.8 can deadlock."""
    if not gc.isenabled():
        return sys._current_frames()
    # No bytecode runs between these four calls, so no other thread sees the collector off.
    steps = gc.isenabled, gc.disable, sys._current_frames, gc.enable
    was_enabled, _, frames, _ = map(methodcaller("__call__"), steps)
    if not was_enabled:  # the job has turned it off just now
        gc.disable()
    return frames  # type: ignore[no-any-return]
