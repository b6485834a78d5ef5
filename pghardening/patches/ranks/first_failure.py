from __future__ import annotations

import logging
import os
import re
import socket
from dataclasses import replace
from functools import partial
from typing import Any

from ...core import callsite, log, reports, text
from ...core.errors import HardeningError, message
from ...core.finding import Finding
from ...core.patch import Harm, Kind, Patch, Phase
from ...core.upstream import C10D
from ...peers import job
from ...peers.job import FAILURE, Failure, device_errors
from . import _error_file, _file_errors, _memory_errors, odd_one_out
from ._clues import Clues

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom='One rank raises, and the others say "Connection closed by peer". torchrun\'s summary has no traceback.',
    cause="A rank tells its peers nothing when it fails, and its launcher only under `@record`.",
    remedy="Gives the first uncaught exception, with its rank, host and lines, in every peer's error, and marks later "
    "ones as its consequences. For an error about memory or a path, it adds what the host and the peers show. Writes "
    "torchrun's error file. Exception hooks and exit codes stay as they are.",
    affected="Every torch release. The patch needs torch 1.10 or later.",
    link="https://github.com/pytorch/pytorch/issues/113546",
    pasted=r"Connection (closed|reset) by peer|ChildFailedError|ncclRemoteError"
    r"|out.of.memory|\boom\b|shared memory|/dev/shm|bus error|DataLoader worker",
    phase=Phase.COMPARE,
)
PATCH.uses(job.launches_and_waits, job.quiet_endings, job.speaking_of(FAILURE))
PATCH.probe(job.require_store)  # before torch 2.4 it sees only the waits, which is enough

_DEVICE_ERROR = re.compile(r"(CUDA|HIP) error|unhandled cuda error")
_MOST_CAUSES = 2
_UNCAUGHT = "failed first"
_HANDLED = "left the job first, while handling an error"


class _State:
    def __init__(self) -> None:
        self.told: int | None = None  # the id of the error that this rank has announced
        self.first: Failure | None = None  # the job's first failure at that time, which may be another rank's
        self.clues = Clues()
        self.of_a_thread: Failure | None = None
        self.calls_by_then = 0  # a rank that makes another call has got over its thread's end


state = PATCH.keeps(_State)


def _fingerprint(error: BaseException) -> str:
    return f"{type(error).__name__} {callsite.stack_of(error)}"


def _describe(error: BaseException, rank: int, how: str) -> Finding:
    host = text.printable(socket.gethostname())
    finding = Finding("", "mend that error.", "failure", FAILURE, rank, text.runs([rank]), [rank], {str(rank): host})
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


def _explain(error: BaseException, finding: Finding) -> Finding:
    if isinstance(error, HardeningError):
        return finding
    odd_one_out.note_a_failure(error)
    clues = _memory_errors.clues(error) or _file_errors.clues(error) or Clues()
    state.clues = Clues([*clues.lines, *job.own_differences()], clues.fix)
    return state.clues.added_to(finding)


@PATCH.on(job.QUESTIONED)
def answer(topic: str, subject: Any) -> Any:
    if topic == _file_errors.TOPIC:
        return os.path.exists(subject)
    return _memory_errors.usage() if topic == _memory_errors.TOPIC else None


@PATCH.on(job.ENDING)
def tell(error: BaseException | None, is_uncaught: bool) -> None:
    if not PATCH.is_active(C10D):
        return
    if not error:
        _tell_of_a_thread()
        return
    rank = reports.rank
    is_original = not job.is_consequence(error)
    if job.has_peers() and is_original and rank is not None:
        finding = _describe(error, rank, _UNCAUGHT if is_uncaught else _HANDLED)
        own = Failure(finding, is_uncaught, rank=rank, fingerprint=_fingerprint(error))
        state.clues = Clues()
        state.told = id(error)
        state.first = job.announce(own, partial(_explain, error))
    if not is_uncaught:
        return
    first = state.first if state.told == id(error) else None
    if first and rank is not None:
        _relate(error, rank, first)
    is_first = first.rank == rank if first else is_original
    _error_file.write(error, is_first, state.clues.lines if first else [])


def _relate(error: BaseException, rank: int, first: Failure) -> None:
    """Says how this rank's uncaught error stands to the job's first."""
    found = first.finding
    if first.rank == rank:
        own = state.clues.added_to(_describe(error, rank, _UNCAUGHT))
        say = PATCH.log if state.clues.lines else _record  # or else its own traceback says it all
        say(own)
    elif first.fingerprint != _fingerprint(error):
        problem = f"{found.problem}\n  Later, and maybe as a consequence, rank {rank} raised {text.cause(error)}"
        PATCH.log(Finding(problem, found.fix, "consequence", identity=callsite.stack_of(error)))
    elif not (isinstance(error, HardeningError) and error.suspects):  # which has its own evidence for that blame
        same = f"\n  Rank {rank} raised the same error at the same line, so no one rank is to blame."
        _record(replace(found, problem=found.problem + same, suspects=[], is_correction=True))


def _record(finding: Finding) -> None:
    said = message(PATCH.name, finding.problem, finding.fix)
    log.notify(said, reports.write(PATCH.name, "failure", said, finding, finding.identity), logging.ERROR)


# A job may survive the end of its training thread, so that only explains a peer's wait that fails or stalls.


@PATCH.on(job.THREAD_FAILING)
def note_an_ended_thread(error: BaseException) -> None:
    rank = reports.rank
    if PATCH.is_active(C10D) and rank is not None and not job.is_consequence(error):
        finding = _describe(error, rank, "failed first, in the thread that made its calls")
        state.of_a_thread = Failure(finding, is_uncaught=False, rank=rank, fingerprint=_fingerprint(error))
        state.calls_by_then = job.count_calls()


def _failure_of_a_thread() -> Failure | None:
    return state.of_a_thread if job.has_peers() and job.count_calls() == state.calls_by_then else None


def _tell_of_a_thread() -> None:
    failure = _failure_of_a_thread()
    state.of_a_thread = None
    if failure:
        job.announce(failure, lambda finding: finding)


@PATCH.on(job.OBSERVED)
def note_the_ended_threads(thread: int) -> list[str]:
    error = callsite.uncaught_error() if PATCH.is_active(C10D) else None
    if error:
        return [f"(its main thread has raised {text.cause(error)}, and the process has not ended)"]
    failure = _failure_of_a_thread()
    return [f"({failure.finding.headline})"] if failure else []
