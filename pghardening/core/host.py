"""What the kernel says of this machine's processes."""

from __future__ import annotations

import glob
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Iterator


def pid_space() -> str:
    """Identifies this machine and PID namespace, which a host name does not. Empty where that is unknown."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        if os.readlink("/proc/self") == str(os.getpid()):  # else this /proc is another container's
            return f"{boot.read(8)}-{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _stat(pid: int) -> list[str]:
    with suppress(OSError), open(f"/proc/{int(pid)}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].decode().split()
    return []


def process_state(pid: int) -> str:
    """The kernel's letter for the process's state, as `ps` shows it. Empty if there is no such process."""
    return "".join(_stat(pid)[:1])


def start_ticks(pid: int) -> str:
    return "".join(_stat(pid)[19:20])


def cpu_seconds(pid: int) -> float:
    """The time that the process has computed, with that of its children which have ended."""
    return sum(map(int, _stat(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def is_alive(pid: int, started: str) -> bool:
    """`started` is what `start_ticks` gave, since pids are reused."""
    return process_state(pid) not in ("", "Z", "X") and start_ticks(pid) == started


def descendants(ancestor: int) -> list[int]:
    """That process's children, and theirs."""
    children: dict[int, list[int]] = {}
    for folder in glob.iglob("/proc/[0-9]*"):
        pid = int(os.path.basename(folder))
        for parent in _stat(pid)[1:2]:
            children.setdefault(int(parent), []).append(pid)
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def workers() -> dict[int, bool]:
    """The pids of the processes that multiprocessing has started, as for a DataLoader, and whether each is a daemon."""
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    started = [(vars(each).get("_popen"), each.daemon) for each in children]  # `pid` raises once one is closed
    return {popen.pid: is_daemon for popen, is_daemon in started if popen}


def port_holder(port: int) -> str:
    """A process that has that TCP port, in words. Empty if we can't see one."""
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{port:04X}")}
    for pid, _ in _holders(sockets) if sockets else ():
        with suppress(OSError):
            name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
            return f"process {pid} ({'this very one' if pid == os.getpid() else name})"
    return ""


def writer(path: str) -> int:
    """Another process that has this file open for writing. 0 if we can see none."""
    return next((pid for pid, may_write in _holders({path}) if may_write and pid != os.getpid()), 0)


def _holders(targets: set[str]) -> Iterator[tuple[int, bool]]:
    """The processes that have one of the targets open, each with whether it may write."""
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with suppress(OSError):
            if os.readlink(descriptor) in targets:
                yield int(descriptor.split("/")[2]), bool(os.lstat(descriptor).st_mode & stat.S_IWUSR)


def run_delay() -> float:
    """The seconds for which this thread has been ready to run and has had no core. 0 where the kernel doesn't say."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)  # in each step, so without a file object
    except OSError:
        return 0.0
    try:
        return int(os.read(descriptor, 128).split()[1]) / 1e9
    finally:
        os.close(descriptor)
