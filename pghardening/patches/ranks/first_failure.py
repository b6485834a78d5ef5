from __future__ import annotations

import json
import os
import socket
import time
import traceback
from contextlib import suppress
from pathlib import Path

from ...core import callsite, reports, text
from ...core.errors import message
from ...core.patch import Harm, Patch
from ...core.upstream import C10D
from ...ranks import lifetime, session, waits
from ...ranks.protocol import failures
from ...ranks.protocol.actions import Message

PATCH = Patch(
    __name__,
    harm=Harm.ERROR,
    symptom='One rank raises, and the others say "Connection closed by peer". torchrun\'s summary has no traceback.',
    cause="A rank tells its peers nothing when it fails, and its launcher only under `@record`.",
    remedy="Gives the first uncaught exception, with its rank, host and lines, in every peer's error, and marks later "
    "ones as its consequences. Writes torchrun's error file. Exception hooks and exit codes stay as they are.",
    affected="Every torch release. The patch needs torch 1.10 or later.",
    link="https://github.com/pytorch/pytorch/issues/113546",
    order=9,
)
lifetime.watches_launches(PATCH)

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_told: list[tuple[int, Message]] = []  # the error that this rank has announced, by its id, and the job's first
_pid = os.getpid()  # a forked child is no rank


def _describe(error: BaseException, rank: int, is_uncaught: bool) -> Message:
    host = text.printable(socket.gethostname())
    how = "failed first" if is_uncaught else "left the job first, while handling an error"
    lines = [f"rank {rank} ({host}) {how}: {text.cause(error)}", *(f"    {each}" for each in callsite.stack_of(error))]
    return {
        "patch": PATCH.name,
        "kind": "failure",
        "identity": rank,
        "problem": "\n".join(lines),
        "fix": f"mend that error of rank {rank}, whose log has the whole traceback. The other ranks only followed.",
        "is_uncaught": is_uncaught,
        "ranks": text.runs([rank]),
        "suspects": [rank],
        "hosts": {str(rank): host},
    }


def _on_error(error: BaseException, is_uncaught: bool) -> None:
    if not PATCH.is_active(C10D):
        return
    now, rank, is_first = session.current, reports.rank, not waits.is_consequence(error)
    if now and is_first and rank is not None:
        own = _describe(error, rank, is_uncaught)
        _told[:] = [(id(error), now.attempt(failures.announce(now.node, own)) or own)]
    if not is_uncaught:
        return
    if _told and _told[0][0] == id(error) and rank is not None:
        first = _told[0][1]
        is_first = first["identity"] == rank
        if is_first:  # its own traceback says it all
            own = _describe(error, rank, True)
            reports.write(PATCH.name, "failure", message(PATCH.name, own["problem"], own["fix"]), own, rank)
        else:
            problem = f"{first['problem']}\n  Later, and maybe as a consequence, rank {rank} raised {text.cause(error)}"
            PATCH.log(problem, first["fix"], {"kind": "consequence", "identity": callsite.stack_of(error)})
    _write_error_file(error, is_first)


def _is_torchruns_worker(path: str) -> bool:
    """A worker's own children inherit the variable."""
    with suppress(OSError):
        inherited = Path(f"/proc/{os.getppid()}/environ").read_bytes()
        return reports.rank is not None or os.fsencode(f"{_ERROR_FILE}={path}") not in inherited
    return reports.rank is not None


def _write_error_file(error: BaseException, is_first: bool) -> None:
    path = os.environ.get(_ERROR_FILE)
    if not path or os.getpid() != _pid or not _is_torchruns_worker(path):
        return
    # torchrun takes the earliest whole second for the root cause.
    details = {
        "py_callstack": "".join(traceback.format_exception(type(error), error, error.__traceback__)),
        "timestamp": str(int(time.time()) + (not is_first)),
    }
    with suppress(OSError):
        if not (os.path.exists(path) and os.path.getsize(path)):  # as under @record
            Path(f"{path}.tmp").write_text(
                json.dumps({"message": {"message": text.cause(error), "extraInfo": details}})
            )
            os.replace(f"{path}.tmp", path)  # torchrun fails on a half-written one


def _note_an_ended_main_thread() -> list[str]:
    error = callsite.uncaught_error() if PATCH.is_active(C10D) else None
    return [f"(its main thread has raised {text.cause(error)}, and the process has not ended)"] if error else []


lifetime.on_error.append(_on_error)
session.observers.append(_note_an_ended_main_thread)
