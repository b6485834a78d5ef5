"""`pghardening inspect`."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..core import text
from ..core.limits import LIMITS
from ..peers import outside
from ..peers.analysis.places import Place, fold
from ..peers.outside import Address, StoreDown
from ..peers.records.calls import RecentCall
from . import addresses, exports
from .pace import pace

_MOST_RANKS = 1 << 20
_WATCHING_SECONDS = 2.0
_CALLS_OF_A_RANK = 512
_CALLS_OF_THE_JOB = 1 << 17


class Request(NamedTuple):
    address: str | None = None
    pid: int | None = None
    as_json: bool = False
    as_prometheus: bool = False
    trace_file: str | None = None
    watches: bool = False


class _Answer(NamedTuple):
    places: list[Place]
    lines: list[str]
    calls: dict[int, list[RecentCall]]


class _Refusal(Exception):
    pass


def run(request: Request) -> int:
    try:
        jobs = addresses.find(request.address, request.pid)
    except addresses.BadAddress as reason:
        return _complain(str(reason), 2)
    if request.as_prometheus:
        return _print_the_metrics(jobs, is_a_search=request.address is None and request.pid is None)
    if not jobs:
        return _complain("no job of yours with pghardening runs on this host. For another host, give HOST:PORT", 1)
    if len(jobs) == 1:
        return _watch(jobs[0], request) if request.watches else _show(jobs[0], request)
    if request.as_json or request.trace_file or request.watches:
        return _complain(f"there are several jobs, so give one of these: {', '.join(map(str, jobs))}", 2)
    statuses = []
    for address in jobs:
        print(f"== The job at {address}", flush=True)
        statuses.append(_show(address, request))
    return min(statuses)


def _complain(words: str, status: int) -> int:
    print(f"pghardening inspect: {words}", file=sys.stderr)
    return status


def _print_the_metrics(jobs: list[Address], is_a_search: bool) -> int:
    """A search that finds no job succeeds, so that a collector's file does not keep the last job's numbers."""
    answers = {str(address): _ask(address, wants_calls=False) for address in jobs}
    answered = {address: each.places for address, each in answers.items() if each}
    print(exports.prometheus(answered))
    return 0 if answered or is_a_search else 1


def _watch(address: Address, request: Request) -> int:
    """Shows the job again and again, until it ends or the user presses Ctrl-C."""
    try:
        status = _show(address, request)
        while not status:
            sys.stdout.flush()
            time.sleep(_WATCHING_SECONDS)
            if _show(address, request):
                break
    except KeyboardInterrupt:
        return 0
    return status


def _show(address: Address, request: Request) -> int:
    answer = _ask(address, wants_calls=request.trace_file is not None)
    if not answer:
        return 1
    if request.trace_file is not None:
        return _write_the_trace(answer, request.trace_file)
    if request.as_json:
        ranks = list(map(asdict, answer.places))
        print(json.dumps({"world_size": len(ranks), "ranks": ranks}, indent=None if request.watches else 1))
        return 0
    if request.watches:
        print("\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n", end="")
    print("\n".join(answer.lines))
    return 0


def _write_the_trace(answer: _Answer, file: str) -> int:
    if not answer.calls:
        return _complain("no rank has told of any call", 1)
    trace = exports.trace(answer.calls, {each.rank: each.host for each in answer.places})
    try:
        Path(os.path.expanduser(file)).write_text(json.dumps(trace), encoding="utf-8")
    except OSError as error:
        return _complain(f"{file}: {error.strerror}", 1)
    print(f"The latest calls of {text.ranks(answer.calls)} are in {file}. Open it at https://ui.perfetto.dev")
    return 0


def _ask(address: Address, wants_calls: bool) -> _Answer | None:
    """Says why, if there is no answer."""
    seconds = LIMITS.whole_inspection + LIMITS.inspection * wants_calls
    signal.signal(signal.SIGALRM, partial(_give_up, seconds))
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return _question(outside.followed(address), wants_calls)
    except _Refusal as reason:
        words = str(reason)
    except StoreDown as reason:
        words = f"{reason}. Is that the address of a live job's TCPStore?"
    except (TypeError, ValueError, LookupError, AttributeError):  # records whose fields are of other types
        words = "its answers make no sense. Is that a job of this release?"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    _complain(f"{address}: {words}", 1)
    return None


def _give_up(seconds: float, *_: object) -> None:
    raise _Refusal(f"no answer within {seconds:g} s")


def _question(address: Address, wants_calls: bool) -> _Answer:
    job = outside.visit(address)
    if not job:
        raise _Refusal(_why_no_job(address))
    with job:
        if not 0 < job.world <= _MOST_RANKS:
            raise ValueError(job.world)
        places = job.ask_where(range(job.world), LIMITS.inspection)
        most = min(_CALLS_OF_A_RANK, _CALLS_OF_THE_JOB // job.world + 1)
        calls = job.ask_for_calls(most, LIMITS.inspection) if wants_calls else {}
    return _Answer(places, [*fold(places), *pace(places)], calls)


def _why_no_job(address: Address) -> str:
    absentees = outside.absentees(address)
    if not absentees:
        return (
            "the store answers, but no rank 0 has told it of a job. Either pghardening is off there, or this is the "
            "rendezvous of a torchrun that runs without PGHARDENING=1. On a host of the job, try it with no address"
        )
    lines = "\n  ".join(map(text.printable, absentees.problem.splitlines()))
    return f"the job has not got through init_process_group: {lines}"
