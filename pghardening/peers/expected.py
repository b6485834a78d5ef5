"""Tracks the `with pghardening.expected_wait()` blocks, in which a thread expects a long wait or long work."""

from __future__ import annotations

import math
from contextlib import contextmanager
from threading import get_ident
from time import monotonic
from typing import Callable, Iterator

deadlines: dict[int, float] = {}  # by thread that is in a block
_open: dict[int, list[float]] = {}  # each block's deadline. Those of asyncio's tasks need not nest.


@contextmanager
def block(seconds: float | None, tell_the_peers: Callable[[], None]) -> Iterator[None]:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"expected_wait needs a positive number of seconds, and got {seconds!r}")
    thread = get_ident()
    deadline = math.inf if seconds is None else monotonic() + seconds
    own = _open.setdefault(thread, [])
    own.append(deadline)
    deadlines[thread] = max(own)
    try:
        tell_the_peers()
        yield
    finally:
        own.remove(deadline)
        if own:
            deadlines[thread] = max(own)
        else:
            del deadlines[thread]
            del _open[thread]


def seconds_left(thread: int) -> float:
    return max(0, deadlines.get(thread, 0) - monotonic())
