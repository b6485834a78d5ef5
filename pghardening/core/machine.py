"""What the kernel says of this machine's memory and processes."""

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


def pid_space() -> str:
    """The same for processes that know each other by their ids, unlike the host's name. Empty where it is unknown."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        if os.readlink("/proc/self") == str(os.getpid()):  # else this /proc is another container's
            return f"{boot.read(8)}-{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def process_state(pid: int) -> str:
    """The kernel's letter for it. Empty if there is no such process."""
    with suppress(OSError), open(f"/proc/{int(pid)}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2][:1].decode()
    return ""


def run_delay() -> float:
    """The seconds for which this thread has been ready to run and has had no core. 0 where the kernel doesn't say."""
    with suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
        return int(file.read(128).split()[1]) / 1e9
    return 0.0
