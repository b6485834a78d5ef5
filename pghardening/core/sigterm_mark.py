"""Lets a process that SIGTERM ends leave a mark in a file, and end as it would have.

A handler in Python would wait for the main thread, which may be stuck in a call. So `faulthandler` writes the mark, a
stack, from C, and passes the signal on. It is installed only while SIGTERM has no handler, and one that the job
installs later simply replaces it.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
from contextlib import suppress

from . import signals


class _Mark:
    descriptor: int | None = None  # it stays open once `faulthandler` has it
    handler = 0  # the address of `faulthandler`'s


_mark = _Mark()


def _installed_handler() -> int:
    return ctypes.c_size_t.from_buffer(signals.native_action(signal.SIGTERM)).value


def install() -> None:
    """The mark goes nowhere until `direct_to` is called."""
    ignores_the_default = os.getpid() == 1
    if sys.platform != "linux" or ignores_the_default or _mark.handler or _installed_handler():
        return
    if _mark.descriptor is None:
        _mark.descriptor = os.open(os.devnull, os.O_WRONLY)
    faulthandler.register(signal.SIGTERM, _mark.descriptor, all_threads=False, chain=True)
    _mark.handler = _installed_handler()


def is_installed() -> bool:
    return bool(_mark.handler) and _installed_handler() == _mark.handler


def direct_to(descriptor: int) -> None:
    """The mark is written at that descriptor's position."""
    if _mark.descriptor is not None:
        os.dup2(descriptor, _mark.descriptor, inheritable=False)


def silence() -> None:
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        direct_to(nowhere.fileno())


def uninstall() -> None:
    if not _mark.handler:
        return
    action = signals.native_action(signal.SIGTERM)
    is_the_jobs = _installed_handler() != _mark.handler
    _mark.handler = 0
    faulthandler.unregister(signal.SIGTERM)
    if is_the_jobs:  # that has removed it
        signals.set_native_action(signal.SIGTERM, action)
    silence()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=uninstall)
