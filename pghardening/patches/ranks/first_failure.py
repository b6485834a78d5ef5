from __future__ import annotations

import json
import os
import re
import socket
import time
import traceback
from contextlib import suppress
from pathlib import Path

from ...core import callsite, reports, text
from ...core.errors import message
from ...core.finding import Finding
from ...core.patch import Harm, Patch, Phase
from ...core.upstream import C10D
from ...ranks import lifetime, session, waits
from ...ranks.protocol.records import FAILURE, Failure

PATCH = Patch(
    __name__,
    harm=Harm.ERROR,
    symptom='One rank raises, and the others say "Connection closed by peer". torchrun\'s summary has no traceback.',
    cause="A rank tells its peers nothing when it fails, and its launcher only under `@record`.",
    remedy="Gives the first uncaught exception, with its rank, host and lines, in every peer's error, and marks later "
    "ones as its consequences. Writes torchrun's error file. Exception hooks and exit codes stay as they are.",
    affected="Every torch release. The patch needs torch 1.10 or later.",
    link="https://github.com/pytorch/pytorch/issues/113546",
    phase=Phase.COMPARE,
)
PATCH.uses(lifetime.launches_and_waits, lifetime.speaking_of(FAILURE))

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error")
_pid = os.getpid()  # a forked child is no rank

_told: dict[int, Finding] = PATCH.keeps(dict)  # by the id of the error that this rank has announced: the job's first


def _describe(error: BaseException, rank: int, is_uncaught: bool) -> Finding:
    host = text.printable(socket.gethostname())
    how = "failed first" if is_uncaught else "left the job first, while handling an error"
    lines = [f"rank {rank} ({host}) {how}: {text.cause(error)}", *(f"    {each}" for each in callsite.stack_of(error))]
    fix = f"mend that error of rank {rank}, whose log has the whole traceback. The other ranks only followed."
    gpu = session.current.state.gpu if session.current and _DEVICE_ERROR.search(str(error)) else ""
    if gpu:
        lines[0], fix = lines[0].replace(how, f"{how}, on its device {gpu}", 1), session.DEVICE_ERROR_FIX
    facts = text.runs([rank]), [rank], {str(rank): host}
    return Finding("\n".join(lines), fix, "failure", FAILURE, rank, *facts, gpus={str(rank): gpu} if gpu else {})


@PATCH.on(lifetime.ENDING)
def tell(error: BaseException | None, is_uncaught: bool) -> None:
    if not error or not PATCH.is_active(C10D):
        return
    current, rank, is_first = session.current, reports.rank, not waits.is_consequence(error)
    if current and is_first and rank is not None:
        own = Failure(_describe(error, rank, is_uncaught), is_uncaught)
        _told.clear()
        _told[id(error)] = (current.attempt(current.machine.process_failed(own)) or own).finding
    if not is_uncaught:
        return
    first = _told.get(id(error))
    if first and rank is not None:
        is_first = first.identity == rank
        if is_first:  # its own traceback says it all
            first = _describe(error, rank, True)
            reports.write(PATCH.name, "failure", message(PATCH.name, first.problem, first.fix), first, rank)
        else:
            problem = f"{first.problem}\n  Later, and maybe as a consequence, rank {rank} raised {text.cause(error)}"
            PATCH.log(Finding(problem, first.fix, "consequence", identity=callsite.stack_of(error)))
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


@PATCH.on(session.OBSERVED)
def note_an_ended_main_thread(thread: int) -> list[str]:
    error = callsite.uncaught_error() if PATCH.is_active(C10D) else None
    return [f"(its main thread has raised {text.cause(error)}, and the process has not ended)"] if error else []
