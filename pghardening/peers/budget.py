"""Bounds the time that checks spend on the store, for jobs whose calls never settle into a pattern."""

from __future__ import annotations

import time

_SHARE = 0.01
_OPENING_CHECKS, _OPENING_SECONDS = 400, 10.0  # a job's first steps are all new, and the likeliest to be wrong


class Budget:
    """Seconds to spend, refilled at 1% of the wall clock. After the opening, at most `reserve` can be saved up."""

    def __init__(self, reserve: float) -> None:
        self._reserve, self._checks = reserve, 0
        self._credit, self._refilled = _OPENING_SECONDS, time.monotonic()

    def allows(self) -> bool:
        now, most = time.monotonic(), _OPENING_SECONDS if self._checks < _OPENING_CHECKS else self._reserve
        self._credit, self._refilled = min(most, self._credit + (now - self._refilled) * _SHARE), now
        return self._credit > 0

    def spend(self, seconds: float) -> None:
        self._credit -= seconds
        self._checks += 1


# For the whole process. Expert-parallel jobs change their splits on every call, for as long as they run.
SPLITS, OTHERS = Budget(reserve=0.005), Budget(reserve=2.0)
