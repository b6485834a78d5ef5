"""Sees the errors that end a rank without reaching the top of its main thread."""

from __future__ import annotations

import sys
import threading
import time
from functools import partial
from typing import Any, Callable, Iterator

from ..core import signals
from ..core.guards import Invocation
from . import events, session

_WITNESS = "_pghardening"


class _Exit:
    """How `sys.exit` has ended the main thread, if it has done so with a status other than 0."""

    has_failed = False
    error: BaseException | None = None  # that was being handled


last = _Exit()


def is_a_failure(passing: BaseException | None) -> bool:
    if not isinstance(passing, SystemExit) or passing.code is None:
        return False
    return not isinstance(passing.code, int) or passing.code != 0


def error_behind(passing: BaseException | None) -> Exception | None:
    """An exit or an interrupt is no error, but a runner may log one and then exit."""
    if isinstance(passing, SystemExit):
        witness = vars(passing).get(_WITNESS)
        return witness.error if witness else None
    return passing if isinstance(passing, Exception) else None


class _Witness:
    """Lives as long as a SystemExit does. If that is freed with no frame left on the stack, nothing has caught it."""

    def __init__(self, error: Exception | None) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the exit may be pickled for another process

    def __del__(self) -> None:
        if sys._getframe().f_back is None:
            last.has_failed = True
            last.error = self.error


def on_exit(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error and is_a_failure(invocation.error) and threading.current_thread() is threading.main_thread():
        # A signal may come while any harmless exception is being handled.
        handled = None if signals.is_in_a_handler() else invocation.error.__context__
        vars(invocation.error)[_WITNESS] = _Witness(error_behind(handled))


def on_thread_made(invocation: Invocation) -> Iterator[None]:
    """Each thread has its own caller of `threading.excepthook`, so the job's hook stays as it is."""
    yield
    if invocation.error is None:
        invocation.result = partial(_see_a_threads_error, invocation.result, time.monotonic())


def _see_a_threads_error(call_the_hook: Callable[[Any], None], made_at: float, thread: Any) -> None:
    calls = session.current.machine.calls if session.current else None
    error = error_behind(sys.exc_info()[1])
    if calls and calls.last and error:
        has_made_calls = thread.ident in (calls.training.thread, calls.last.thread)
        if has_made_calls and calls.last.time > made_at:  # or else an earlier thread with its id has
            events.THREAD_FAILING.emit(error)
    call_the_hook(thread)
