"""Bounds the time that checks spend on the store, for jobs whose calls never settle into a pattern."""

from __future__ import annotations

import time

_SHARE = 0.01
_OPENING_CHECKS, _OPENING_SECONDS = 400, 10.0  # a job's first steps are all new, and the likeliest to be wrong


class Budget:
    """Seconds to spend, refilled at 1% of the wall clock. After the opening, at most `reserve` can be saved up."""

    def __init__(self, reserve: float) -> None:
        self._reserve, self._checks = reserve, 0
        self.resumes_at = float("-inf")  # by time.monotonic(); how long ago that was says how much is saved up
        self.has_skipped = False  # a call, since this rank's last check

    def spend(self, seconds: float) -> None:
        """On a check of this rank's own."""
        self._checks += 1
        self._deduct(seconds)

    def share(self, seconds: float) -> None:
        """On a peer's check, which holds up the whole group. Otherwise a job would lose 1% for every rank."""
        if self.has_skipped or self._checks >= _OPENING_CHECKS:  # or a large job's opening would end in a few calls
            self._deduct(seconds)

    def _deduct(self, seconds: float) -> None:
        most = _OPENING_SECONDS if self._checks < _OPENING_CHECKS else self._reserve
        self.resumes_at = max(self.resumes_at, time.monotonic() - most / _SHARE) + seconds / _SHARE


# For the whole process. Expert-parallel jobs change their splits on every call, for as long as they run.
SPLITS, OTHERS = Budget(reserve=0.005), Budget(reserve=2.0)


def of(is_all_to_all: bool) -> Budget:
    return SPLITS if is_all_to_all else OTHERS
