"""What the kernel says of this machine's memory, in bytes."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from . import text

_SMALL_SHARED_MEMORY = 1 << 30  # a container gets 64 MiB by default, and a host half of its memory
SHARED_MEMORY_FIX = (
    "give the container a larger /dev/shm: `--shm-size` or `--ipc=host` in Docker, or an emptyDir with "
    "`medium: Memory` in Kubernetes."
)
UNKNOWN_KILLS = "The kernel's count of kills for memory can't be read for this control group"


def total() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available() -> int:
    """The free bytes, with the file cache, which sysconf leaves out."""
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:"))


def oom_kills(root: Path = Path("/")) -> int | None:
    """The processes of this one's control group that the kernel has killed for memory, if it says.

    The count in /proc/vmstat won't do, since it includes other containers' kills.
    """
    with suppress(OSError):
        for file in _memory_events(root):
            if file.exists():
                counts = dict(line.split() for line in file.read_text().splitlines())
                return int(counts["oom_kill"]) if "oom_kill" in counts else None
    return None


def oom_kills_since(before: int | None) -> int | None:
    now = oom_kills()
    return None if before is None or now is None else now - before


def _memory_events(root: Path) -> Iterator[Path]:
    """Where those counts may be. In a container, the mount may begin at this very group."""
    mount = root / "sys/fs/cgroup"
    for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2, in which a group may leave the counting to its parent
            own = Path(group.lstrip("/"))
            yield from (mount / each / "memory.events" for each in (own, *own.parents))
        elif "memory" in controllers.split(","):
            yield mount / "memory" / group.lstrip("/") / "memory.oom_control"
            yield mount / "memory" / "memory.oom_control"


def resident() -> int:
    """Of this process. 0 where the kernel doesn't say."""
    with suppress(OSError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def proportional(pid: int) -> int:
    """Counts a shared page in part, so it grows as a forked worker copies its parent's pages. It is slow to read."""
    with suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as lines:
        return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(b"Pss:")), 0)
    return 0


def describe_shared_memory(only_if_small: bool = False) -> str:
    with suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        if usage.total <= _SMALL_SHARED_MEMORY or not only_if_small:
            return f"/dev/shm holds {text.size(usage.total)}, with {text.size(usage.free)} free when we looked"
    return ""
