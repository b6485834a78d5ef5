"""Sees the errors that end a rank without reaching the top of its main thread."""

from __future__ import annotations

import sys
import threading
from functools import partial
from typing import Any, Callable, Iterator

from ..core.guards import Invocation
from . import events, session


class _Exit:
    """How `sys.exit` has ended the main thread, if it has done so with a status other than 0."""

    has_failed = False
    error: BaseException | None = None  # that was being handled


last = _Exit()


def is_a_failure(passing: BaseException | None) -> bool:
    return isinstance(passing, SystemExit) and passing.code not in (None, 0)


def error_behind(passing: BaseException | None) -> Exception | None:
    """An exit or an interrupt is no error, but a runner may log one and then exit."""
    if passing is not None and is_a_failure(passing):
        passing = passing.__context__
    return passing if isinstance(passing, Exception) else None


class _Witness:
    """Lives as long as a SystemExit does. If that is freed with no frame left on the stack, nothing has caught it."""

    def __init__(self, error: Exception | None) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the exit may be pickled for another process

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            last.has_failed = True
            last.error = self._error


def on_exit(invocation: Invocation) -> Iterator[None]:
    yield
    if is_a_failure(invocation.error) and threading.current_thread() is threading.main_thread():
        vars(invocation.error)["_pghardening"] = _Witness(error_behind(invocation.error))


def on_thread_made(invocation: Invocation) -> Iterator[None]:
    """Each thread has its own caller of `threading.excepthook`, so the job's hook stays as it is."""
    yield
    if invocation.error is None:
        invocation.result = partial(_see_a_threads_error, invocation.result)


def _see_a_threads_error(call_the_hook: Callable[[Any], None], thread: Any) -> None:
    calls = session.current.machine.calls if session.current else None
    error = error_behind(sys.exc_info()[1])
    if calls and calls.last and error and thread.ident in (calls.training.thread, calls.last.thread):
        events.THREAD_FAILING.emit(error)
    call_the_hook(thread)
