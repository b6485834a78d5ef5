"""Tracks the `with pghardening.expected_wait()` blocks, in which the job expects a long wait."""

from __future__ import annotations

import math
from contextlib import contextmanager
from time import monotonic
from typing import Iterator, Sequence

_deadlines: list[float] = []  # the deadlines of the open blocks
_latest = [0.0, 0.0, 0.0]  # the start, the end and the deadline of the last block that has ended


@contextmanager
def block(seconds: float | None) -> Iterator[None]:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"expected_wait needs a positive number of seconds, and got {seconds!r}")
    began = monotonic()
    deadline = began + (math.inf if seconds is None else seconds)
    _deadlines.append(deadline)
    try:
        yield
    finally:
        _deadlines.remove(deadline)
        _latest[:] = began, monotonic(), deadline


def covers(launched_at: Sequence[float]) -> bool:
    """Returns whether a block within its deadline is open, or has launched a call that is still being waited for.

    `launched_at` holds the launch times of those calls. Of the blocks that have ended, only the last one counts.
    """
    (began, ended, deadline), now = _latest, monotonic()
    return now < max(_deadlines, default=0) or (now < deadline and any(began <= each <= ended for each in launched_at))
