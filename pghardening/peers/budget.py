"""Bounds the time that checks spend on the store, for jobs whose calls never settle into a pattern."""

from __future__ import annotations

import time

_SHARE = 0.01
_BURST_SECONDS = 2.0


class Budget:
    """Seconds to spend, refilled at 1% of the wall clock. After `generous_for` checks, little can be saved up."""

    def __init__(self, generous_for: float = float("inf")) -> None:
        self._generous_for = generous_for
        self._credit, self._refilled = _BURST_SECONDS, time.monotonic()

    def allows(self) -> bool:
        now, most = time.monotonic(), _BURST_SECONDS if self._generous_for > 0 else 0.005
        self._credit, self._refilled = min(most, self._credit + (now - self._refilled) * _SHARE), now
        return self._credit > 0

    def spend(self, seconds: float) -> None:
        self._credit -= seconds
        self._generous_for -= 1


# For the whole process. Expert-parallel jobs change their splits on every call, for as long as they run.
SPLITS, OTHERS = Budget(generous_for=400), Budget()
