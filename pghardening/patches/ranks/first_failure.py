from __future__ import annotations

import json
import logging
import os
import re
import socket
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...core import callsite, log, reports, text
from ...core.errors import HardeningError, message
from ...core.finding import Finding
from ...core.patch import Harm, Kind, Patch, Phase
from ...core.upstream import C10D
from ...peers import job
from ...peers.job import FAILURE, Failure, device_errors

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom='One rank raises, and the others say "Connection closed by peer". torchrun\'s summary has no traceback.',
    cause="A rank tells its peers nothing when it fails, and its launcher only under `@record`.",
    remedy="Gives the first uncaught exception, with its rank, host and lines, in every peer's error, and marks later "
    "ones as its consequences. Writes torchrun's error file. Exception hooks and exit codes stay as they are.",
    affected="Every torch release. The patch needs torch 1.10 or later.",
    link="https://github.com/pytorch/pytorch/issues/113546",
    phase=Phase.COMPARE,
)
PATCH.uses(job.launches_and_waits, job.speaking_of(FAILURE))
PATCH.probe(job.require_store)  # before torch 2.4 it sees only the waits, which is enough

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error|unhandled cuda error")
_MOST_CAUSES = 2
_pid = os.getpid()  # lets us recognise a forked child, which is not a rank

# Maps the id of the error that this rank has announced to the job's first failure, which may be another rank's.
_told: dict[int, Failure] = PATCH.keeps(dict)


def _fingerprint(error: BaseException) -> str:
    return f"{type(error).__name__} {callsite.stack_of(error)}"


def _describe(error: BaseException, rank: int, is_uncaught: bool) -> Finding:
    host = text.printable(socket.gethostname())
    finding = Finding("", "mend that error.", "failure", FAILURE, rank, text.runs([rank]), [rank], {str(rank): host})
    how = "failed first" if is_uncaught else "left the job first, while handling an error"
    words = text.cause(error)
    causes = _causes_of(error)
    if isinstance(error, HardeningError):  # our own errors have their own fix, and may blame another rank
        problem, _, rest = str(error).partition("]: ")[2].partition("\nFix: ")
        words = text.printable(problem.partition("\n")[0], 400)
        causes = []
        finding.fix = rest.partition("\n")[0] or finding.fix
        if error.suspects is not None:
            finding.suspects = error.suspects
    gpu = job.gpu_name()
    if gpu and _DEVICE_ERROR.search(str(error)):
        how += f", on its device {gpu}"
        finding.fix = device_errors.fix(str(error))
        if not device_errors.is_the_jobs(str(error)):
            finding.gpus = {str(rank): gpu}
    stack = [f"    {each}" for each in callsite.stack_of(error)]
    finding.problem = "\n".join([f"rank {rank} ({host}) {how}: {words}", *stack, *causes])
    return finding


def _causes_of(error: BaseException) -> list[str]:
    lines = []
    cause = error.__cause__
    for _ in range(_MOST_CAUSES):
        if cause:
            lines.append(f"  It was caused by {text.cause(cause)}")
            lines += [f"    {each}" for each in callsite.stack_of(cause)[-2:]]
            cause = cause.__cause__
    return lines


@PATCH.on(job.ENDING)
def tell(error: BaseException | None, is_uncaught: bool) -> None:
    if not error or not PATCH.is_active(C10D):
        return
    rank = reports.rank
    is_original = not job.is_consequence(error)
    if job.has_peers() and is_original and rank is not None:
        own = Failure(_describe(error, rank, is_uncaught), is_uncaught, rank=rank, fingerprint=_fingerprint(error))
        _told.clear()
        _told[id(error)] = job.announce(own)
    if not is_uncaught:
        return
    first = _told.get(id(error))
    if first and rank is not None:
        _relate(error, rank, first)
    _write_error_file(error, is_first=first.rank == rank if first else is_original)


def _relate(error: BaseException, rank: int, first: Failure) -> None:
    """Says how this rank's uncaught error stands to the job's first."""
    found = first.finding
    if first.rank == rank:  # its own traceback says it all
        _record(_describe(error, rank, True))
    elif first.fingerprint != _fingerprint(error):
        problem = f"{found.problem}\n  Later, and maybe as a consequence, rank {rank} raised {text.cause(error)}"
        PATCH.log(Finding(problem, found.fix, "consequence", identity=callsite.stack_of(error)))
    elif not (isinstance(error, HardeningError) and error.suspects):  # which has its own evidence for that blame
        same = f"\n  Rank {rank} raised the same error at the same line, so no one rank is to blame."
        _record(replace(found, problem=found.problem + same, suspects=[], is_correction=True))


def _record(finding: Finding) -> None:
    said = message(PATCH.name, finding.problem, finding.fix)
    log.notify(said, reports.write(PATCH.name, "failure", said, finding, finding.identity), logging.ERROR)


def _is_torchruns_worker(path: str) -> bool:
    """Returns whether this is torchrun's worker and not a child of it, which inherits the error file's variable."""
    with suppress(OSError):
        inherited = Path(f"/proc/{os.getppid()}/environ").read_bytes()
        return reports.rank is not None or os.fsencode(f"{_ERROR_FILE}={path}") not in inherited
    return reports.rank is not None


def _write_error_file(error: BaseException, is_first: bool) -> None:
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
        "py_callstack": whole,
        "timestamp": str(int(time.time()) + (not is_first)),
    }
    with suppress(OSError):
        if not (os.path.exists(path) and os.path.getsize(path)):  # @record may have written the file already
            Path(f"{path}.tmp").write_text(
                json.dumps({"message": {"message": text.cause(error), "extraInfo": details}})
            )
            os.replace(f"{path}.tmp", path)  # torchrun fails on a half-written one


@PATCH.on(job.OBSERVED)
def note_an_ended_main_thread(thread: int) -> list[str]:
    error = callsite.uncaught_error() if PATCH.is_active(C10D) else None
    return [f"(its main thread has raised {text.cause(error)}, and the process has not ended)"] if error else []
