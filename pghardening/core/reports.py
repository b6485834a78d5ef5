"""Writes findings to PGHARDENING_REPORT_DIR, one file each. docs/my-job-failed.md has the format."""

from __future__ import annotations

import json
import logging
import os
import socket
import time
import zlib
from contextlib import suppress

from . import text
from .finding import Finding

VERSION = 1
_MOST_FILES = 200  # of one process

folder = ""
run = ""  # what the ranks of one init_process_group share
rank: int | None = None
_written: set[str] = set()
_has_complained = False


def write(patch_name: str, kind: str, said: str, details: Finding, identity: object) -> None:
    """Ranks that find the same thing, by its `identity`, leave one file between them."""
    global _has_complained
    if not folder:
        return
    own_run = details.run or run
    name = f"{kind}-{patch_name}-{zlib.crc32(repr((own_run or _attempt(), identity)).encode()):08x}.json"
    if name in _written or len(_written) >= _MOST_FILES:
        return
    _written.add(name)
    launched_as = os.environ.get("RANK", "")
    own = [rank] if rank is not None else [int(launched_as)] if launched_as.isdecimal() else []
    ranks, suspects = own if details.ranks is None else text.unpack(details.ranks), details.suspects
    hosts = {**{str(each): socket.gethostname() for each in own if each in ranks}, **details.hosts}
    finding = {
        "version": VERSION,
        "run": own_run or _attempt(),
        "patch": patch_name,
        "kind": kind,
        "time": time.time(),
        "ranks": ranks,
        "hosts": hosts,
        "suspects": [
            {"rank": each, "host": hosts.get(str(each)), "gpu": details.gpus.get(str(each))} for each in suspects
        ],
        "text": said,
    }
    path, draft = os.path.join(folder, name), os.path.join(folder, f".{os.urandom(8).hex()}.tmp")
    try:
        if not os.path.exists(path):
            os.makedirs(folder, exist_ok=True)
            with open(draft, "w", encoding="utf-8") as file:
                json.dump(finding, file)
            os.replace(draft, path)
    except OSError as error:
        with suppress(OSError):
            os.remove(draft)
        if not _has_complained:
            _has_complained = True
            logging.getLogger("pghardening").warning("pghardening: no report is written to %s: %s", folder, error)


def _attempt() -> str:
    """For findings outside any run: as much as the launcher says of this attempt."""
    names = "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"
    return "-".join(filter(None, map(os.environ.get, names))) or f"launched-by-{os.getppid()}"
