"""Tells from an error whether a wait for other ranks has failed, and how."""

from __future__ import annotations

import re

from ..core import callsite
from ..core.errors import HardeningError
from . import users
from .records.outcomes import MISMATCH
from .records.snapshot import ABORTED, LOST, TIMED_OUT

_WORDS = {
    TIMED_OUT: re.compile(
        r"Timed out waiting|Operation timed out|wait timeout|Socket Timeout|operation timeout"
        r"|to pass monitoredBarrier|timeout caused pair closure|NCCL timeout",
        re.I,
    ),
    LOST: re.compile(
        r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|Failed to recv|ncclRemoteError"
        r"|remote process exit",
        re.I,
    ),
    ABORTED: re.compile(r"NCCL communicator was aborted|NCCL operation failed"),
}
_FROM_A_BACKEND = re.compile(r"gloo/transport|csrc/distributed/c10d|pair closure|NCCL |ncclRemote")


def failure_of(error: BaseException) -> str:
    """Returns TIMED_OUT, LOST or ABORTED, or "" for any other cause."""
    original = error.__cause__ if isinstance(error, HardeningError) else error
    if not isinstance(original, RuntimeError):
        return ""
    return next((how for how, words in _WORDS.items() if words.search(str(original))), "")


def is_from_a_backend(error: BaseException) -> bool:
    return _FROM_A_BACKEND.search(str(error)) is not None


def is_consequence(error: BaseException | None) -> bool:
    """Returns whether the error results from a failed wait or a verdict, and so is not the job's original problem."""
    return any(map(_is_from_the_ranks, _chain(error)))


def has_lost_a_peer(error: BaseException) -> bool:
    return any(_is_from_the_ranks(each) and failure_of(each) == LOST for each in _chain(error))


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def _is_from_the_ranks(error: BaseException) -> bool:
    if isinstance(error, HardeningError):
        judge = users.speaker(MISMATCH)
        is_a_mismatch = judge is not None and str(error).startswith(f"pghardening[{judge.name}]")
        return is_a_mismatch or bool(failure_of(error))
    if not failure_of(error):
        return False
    # The text alone is not enough, since the job's own code may well raise "Connection reset" too.
    if type(error).__module__.startswith("torch.distributed") or is_from_a_backend(error):
        return True
    return callsite.was_raised_in_torch_distributed(error)
