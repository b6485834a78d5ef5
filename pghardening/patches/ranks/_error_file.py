"""Writes the file from which torchrun's closing summary takes a rank's traceback."""

from __future__ import annotations

import json
import os
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from ...core import callsite, reports, text
from ...core.errors import HardeningError

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_pid = os.getpid()  # lets us recognise a forked child, which is not a rank


def _is_torchruns_worker(path: str) -> bool:
    """Returns whether this is torchrun's worker and not a child of it, which inherits the error file's variable."""
    with suppress(OSError):
        inherited = Path(f"/proc/{os.getppid()}/environ").read_bytes()
        return reports.rank is not None or os.fsencode(f"{_ERROR_FILE}={path}") not in inherited
    return reports.rank is not None


def write(error: BaseException, is_first: bool, notes: Sequence[str]) -> None:
    path = os.environ.get(_ERROR_FILE)
    if not path or os.getpid() != _pid or not _is_torchruns_worker(path):
        return
    # torchrun blames the error with the earliest timestamp, in whole seconds, so later failures add a second below.
    whole = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    if isinstance(error, HardeningError):  # the rank has just printed all of it
        headline = str(error).partition("\n")[0]
        fixes = [line for line in str(error).splitlines() if line.startswith("Fix: ")]
        whole = "\n".join([*callsite.stack_of(error), headline, *fixes])
    details = {
        "py_callstack": "\n".join([whole, *notes]),
        "timestamp": str(int(time.time()) + (not is_first)),
    }
    with suppress(OSError):
        if not (os.path.exists(path) and os.path.getsize(path)):  # @record may have written the file already
            Path(f"{path}.tmp").write_text(
                json.dumps({"message": {"message": text.cause(error), "extraInfo": details}})
            )
            os.replace(f"{path}.tmp", path)  # torchrun fails on a half-written one
