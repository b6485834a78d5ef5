"""Writes findings to PGHARDENING_REPORT_DIR, one file each. docs/reports.md has the format."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
import zlib
from contextlib import suppress
from typing import Any

from . import host, log, text
from .finding import Finding

VERSION = 1
_MOST_FILES = 200  # for each process
_JOB_IDS = "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "AWS_BATCH_JOB_ID", "JOB_ID"

folder = ""
run = ""  # the run's id, which the ranks of one init_process_group share
rank: int | None = None
started = time.time()  # when the run started or, before any run, this process
script = ""  # in a launcher's process: what it runs
counts: dict[str, int] = {}  # of this process's findings, by patch
_written: set[str] = set()
_has_complained = False


def begin_a_run(new_run: str, own_rank: int) -> None:
    global run, rank, started
    run = new_run
    rank = own_rank
    started = time.time()


def command() -> str:
    """Leaves out the arguments, which may hold secrets."""
    return text.printable(os.path.basename(script or (sys.argv or [""])[0]))


def job_id() -> str | None:
    """Returns the scheduler's."""
    return next((text.printable(each) for each in map(os.environ.get, _JOB_IDS) if each), None)


def _own_ranks() -> list[int]:
    """Returns this process's rank, if it is known to have one."""
    if rank is not None:
        return [rank]
    launched_as = os.environ.get("RANK", "")
    return [int(launched_as)] if launched_as.isdecimal() else []


def write(patch_name: str, kind: str, said: str, details: Finding, identity: object) -> dict[str, Any]:
    """Writes a finding's report file, and returns its fields. Ranks with the same `identity` share one file."""
    counts[patch_name] = counts.get(patch_name, 0) + 1
    finding = fields(patch_name, kind, said, details)
    name = f"{kind}-{patch_name}-{zlib.crc32(repr((finding['run'], identity)).encode()):08x}.json"
    if folder and name not in _written and len(_written) < _MOST_FILES:
        _written.add(name)
        _store(name, finding, details.is_correction)
    return finding


def fields(patch_name: str, kind: str, said: str, details: Finding) -> dict[str, Any]:
    """Returns those of a report file, for a finding that this process makes now."""
    own = _own_ranks()
    ranks = own if details.ranks is None else text.unpack(details.ranks)
    hosts = {str(each): socket.gethostname() for each in own if each in ranks}
    hosts.update(details.hosts)
    suspects = details.suspects
    return {
        "version": VERSION,
        "run": details.run or run or _attempt(),
        "command": command(),
        "job": job_id(),
        "started": started,
        "patch": patch_name,
        "kind": kind,
        "time": time.time(),
        "ranks": ranks,
        "hosts": hosts,
        "suspects": [{"rank": one, "host": hosts.get(str(one)), "gpu": details.gpus.get(str(one))} for one in suspects],
        "text": said,
    }


def _store(name: str, finding: dict[str, Any], replaces: bool) -> None:
    path = os.path.join(folder, name)
    draft = os.path.join(folder, f".{os.urandom(8).hex()}.tmp")
    try:
        if replaces or not os.path.exists(path):
            os.makedirs(folder, exist_ok=True)
            with open(draft, "w", encoding="utf-8") as file:
                json.dump(finding, file)
            move = os.replace if replaces else _move_unless_present
            move(draft, path)
    except OSError as error:
        with suppress(OSError):
            os.remove(draft)
        complain(error)


def complain(error: OSError) -> None:
    global _has_complained
    if not _has_complained:
        _has_complained = True
        log.write(f"pghardening: no report is written to {folder}: {error}")


def _move_unless_present(draft: str, path: str) -> None:
    """Another rank may have written its correction of this finding since we looked, and that one must stay."""
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:  # the file system has no hard links
        os.replace(draft, path)
        return
    os.remove(draft)


def _attempt() -> str:
    """Returns an id for findings outside any run, built from what the launcher says about this attempt."""
    names = "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"
    known = [each for each in map(os.environ.get, names) if each]
    if "SLURM_JOB_ID" not in os.environ and os.environ.get("TORCHELASTIC_RUN_ID", "none") == "none":
        launcher = os.getppid() if "RANK" in os.environ else os.getpid()
        known.append(f"launched-by-{launcher}-{host.start_ticks(launcher)}")  # pids are reused
    return "-".join(known)
