"""How much memory this machine has, and how often it has run out."""

from __future__ import annotations

import os
from contextlib import suppress


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int:
    """Counts the file cache, which sysconf leaves out."""
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:"))


def oom_kills() -> int:
    """The processes that the kernel has killed for memory since it booted. 0 where it doesn't say."""
    with suppress(OSError), open("/proc/vmstat") as lines:
        return next((int(line.split()[1]) for line in lines if line.startswith("oom_kill ")), 0)
    return 0
