"""The blocks of `pghardening.expected_wait`."""

from __future__ import annotations

import math
from contextlib import contextmanager
from time import monotonic
from typing import Iterator, Sequence

_deadlines: list[float] = []  # of those that are open
_latest = [0.0, 0.0, 0.0]  # of the last that has ended: its beginning, its end and its deadline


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
    """Whether a block is open, or has launched one of the calls that the device still waits in."""
    (began, ended, deadline), now = _latest, monotonic()
    return now < max(_deadlines, default=0) or (now < deadline and any(began <= each <= ended for each in launched_at))
