"""Keeps a job from exiting with status 0 when we have refused one of its calls and it has not recovered."""

from __future__ import annotations

import sys

reason = ""  # the message of the refusal that must fail the job, if any


def is_exiting() -> bool:
    return not sys.modules["threading"].main_thread().is_alive()


def enforce(is_known: bool) -> None:
    """Makes the process exit with status 1 if `reason` is set, and prints it unless the failure `is_known`.

    Call it from an exit hook. The exit comes only after the interpreter has run the other hooks and closed all files.
    It skips torch's last destructors, which wait for a device that a mismatch may have left stuck.
    """
    if reason:
        import ctypes

        if not is_known:
            print(f"pghardening: the exit status is 1, because of this refusal:\n{reason}", file=sys.stderr)
        libc = ctypes.CDLL(None)
        for function, argument in ((libc._exit, ctypes.c_void_p(1)), (libc.fflush, None)):  # run in reverse order
            libc["__cxa_atexit"](function, argument, None)
