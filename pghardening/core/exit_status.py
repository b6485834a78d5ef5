"""Keeps a job from ending with status 0 when we have stopped one of its calls, and nothing has made up for that."""

from __future__ import annotations

import sys

reason = ""  # the message of such a refusal


def is_exiting() -> bool:
    return not sys.modules["threading"].main_thread().is_alive()


def enforce(is_known: bool) -> None:
    """From an exit hook. The status changes only after the interpreter has run the other hooks and closed all files.

    That also skips torch's last destructors, which wait for a device that a mismatch may have left stuck.
    """
    if reason:
        import ctypes

        if not is_known:
            print(f"pghardening: the exit status is 1, because of this refusal:\n{reason}", file=sys.stderr)
        libc = ctypes.CDLL(None)
        for function, argument in ((libc._exit, ctypes.c_void_p(1)), (libc.fflush, None)):  # they run last first
            libc["__cxa_atexit"](function, argument, None)
