from __future__ import annotations

import faulthandler
import signal
from contextlib import suppress

from ...calls.table import INIT
from ...core.guards import Invocation
from ...core.patch import STOPPING, Harm, Kind, Patch

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom="A rank dies of SIGSEGV or SIGABRT, and nothing says where its Python code was.",
    cause="Python prints a stack at a crash only if `faulthandler` has been enabled.",
    remedy="Enables it at `init_process_group`, on Linux, unless another library handles one of those signals.",
    affected="Every torch release.",
    link="https://docs.python.org/3/library/faulthandler.html",
    pasted=r"SIGSEGV|SIGABRT|seg(mentation )?fault|core dumped|signal (6|11)\b",
)

_SIGNALS = "SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL"


class _State:
    def __init__(self) -> None:
        self.has_enabled = False


state = PATCH.keeps(_State)


def _are_unhandled() -> bool:
    """Returns whether none of the crash signals has a handler.

    It reads /proc, since Python doesn't know of native handlers. A Java runtime, for one, handles SIGSEGV routinely.
    """
    with suppress(OSError), open("/proc/self/status") as lines:
        caught = next((int(line.split()[1], 16) for line in lines if line.startswith("SigCgt:")), -1)
        return not any(caught >> getattr(signal, name) - 1 & 1 for name in _SIGNALS)
    return False


@PATCH.guard(INIT)
def enable(invocation: Invocation) -> None:
    if not faulthandler.is_enabled() and _are_unhandled():
        faulthandler.enable(file=2)  # not sys.stderr, which may be replaced or closed
        state.has_enabled = True


@PATCH.on(STOPPING)
def disable() -> None:
    if state.has_enabled:
        faulthandler.disable()
