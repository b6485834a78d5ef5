"""Keeps a few samples of a rank's memory, spread over all its life."""

from __future__ import annotations

import time

from ...core import host, memory
from ...peers.records.last_states import MemorySample

_MOST_SAMPLES = 32
_SHARE_OF_A_CORE = 0.005  # for reading the workers' memory


class MemoryHistory:
    def __init__(self) -> None:
        self._kept: list[MemorySample] = []
        self._stride = 1
        self._taken = 0
        self._workers = 0
        self._workers_due_at = 0.0

    def sample(self, step: int) -> list[MemorySample]:
        """Returns the history, which ends with this moment."""
        latest = MemorySample(round(time.time(), 2), step, memory.resident(), self._of_the_workers())
        history = [*self._kept, latest]
        if self._taken % self._stride == 0:
            self._kept.append(latest)
        if len(self._kept) == _MOST_SAMPLES:
            del self._kept[1::2]
            self._stride *= 2
        self._taken += 1
        return history

    def _of_the_workers(self) -> int:
        if time.monotonic() >= self._workers_due_at:
            began = time.thread_time()
            self._workers = sum(map(memory.proportional, host.workers()))
            self._workers_due_at = time.monotonic() + (time.thread_time() - began) / _SHARE_OF_A_CORE
        return self._workers
