"""Holds the job's signal handlers back while our code runs, and runs them as soon as it has finished.

Python can run a handler between any two lines, but stock PyTorch runs no Python within a launch or between DDP's
buckets. If a handler ran there, its collective would be paired with the wrong call on a peer, and its exception would
look like a bug of ours.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any, Callable, TypeVar

from . import callsite

Function = TypeVar("Function", bound=Callable[..., Any])

held: list[tuple[Callable[..., Any], int]] = []  # postponed handlers, each with its signal number
# Per-thread state of the call in progress. It is cleared while a handler runs, whose calls are no part of that call.
thread_states: list[threading.local] = []
_holding: set[CodeType] = set()
_kernels: set[CodeType] = set()


class _Thread(threading.local):
    is_in_native_code = False  # in C++ that launches many calls before it returns, as a backward pass does


thread = _Thread()
_main_thread = 0  # the native id of the thread that runs handlers. Under gevent, get_ident() names a greenlet.


def holds(function: Function) -> Function:
    """Postpones signal handlers while the function runs. It must be brief, and its caller must then call `release`."""
    _holding.add(function.__code__)
    return function


def holds_within_native_code(function: Function) -> Function:
    _kernels.add(function.__code__)
    return function


def release(frame: FrameType | None = None) -> None:
    caller = frame or sys._getframe(1)
    outer = caller
    if threading.get_native_id() != _main_thread:
        return
    while outer:
        if outer.f_code in _holding or (thread.is_in_native_code and outer.f_code in _kernels):
            return
        outer = outer.f_back  # type: ignore[assignment]
    if held:
        handler, number = held.pop(0)
        interrupted = [(vars(each), dict(vars(each))) for each in thread_states]
        try:
            for fields, _ in interrupted:
                fields.clear()
            handler(number, caller)
        finally:
            for fields, before in interrupted:
                fields.clear()
                fields.update(before)
            release(caller)


class _Held:
    """The wrapper that the interpreter calls in place of a job's handler. The job only ever sees its own handler."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _main_thread
        _main_thread = threading.get_native_id()
        if (self.handler, number) not in held:
            held.append((self.handler, number))
        release(frame)


def is_in_a_handler() -> bool:
    """Whether the caller runs within one of the job's handlers."""
    return any(code is release.__code__ for code, _ in callsite.places_from(sys._getframe(1)))


def is_from_a_handler(error: BaseException) -> bool:
    """Whether a handler that was not held has raised the error inside our code, whose frame it got as an argument."""
    for frame, _ in walk_tb(error.__traceback__):
        if callsite.is_ours(frame.f_code.co_filename):
            continue
        values = list(frame.f_locals.values())
        values += [item for each in values if type(each) is tuple for item in each]  # as in *args
        if any(each is frame.f_back for each in values if type(each) is FrameType):
            return True
    return False


def wrapped(handler: Any) -> Any:
    if not callable(handler) or isinstance(handler, _Held):
        return handler
    # asyncio's handler does nothing: its event loop learns of the signal through a file descriptor.
    if getattr(handler, "__module__", "") == "asyncio.unix_events":
        return handler
    return _Held(handler)


def unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Held) else handler


def convert_installed_handlers(convert: Callable[[Any], Any]) -> None:
    """Replaces each installed handler with `convert(handler)`, in Python's table only.

    The operating system keeps its flags, and any native handler that was installed on top of Python's.
    """
    if os.name != "posix":
        return
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if convert(handler) is not handler:
            action = native_action(number)
            with suppress(ValueError):  # off the main thread
                signal.signal(number, convert(handler))
                set_native_action(number, action)


def native_action(number: int) -> ctypes.Array[ctypes.c_char]:
    """Returns what the kernel has for that signal. Python does not know of native handlers."""
    action = ctypes.create_string_buffer(512)
    ctypes.CDLL(None).sigaction(int(number), None, action)
    return action


def set_native_action(number: int, action: ctypes.Array[ctypes.c_char]) -> None:
    ctypes.CDLL(None).sigaction(int(number), action, None)
