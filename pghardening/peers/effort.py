"""Tells a rank that is plainly at work, as when it tokenizes a dataset, from one that is stuck."""

from __future__ import annotations

import os
import time
from collections import deque
from typing import NamedTuple, Sequence

from ..core import background, bytecode, host
from ..core.callsite import Place

_LEAST_CORES = 0.15  # on a crowded host, work gets only a part of a core
_SAMPLES = 8
_CHILDREN_SECONDS = 0.1
# A thread spins in these while it waits for its GPU or for a call.
_WAITING_METHODS = {"synchronize", "_cuda_synchronize", "wait", "query", "is_completed"}
_READING_METHODS = {"item", "tolist", "cpu"}  # on the CPU these wait for nothing


def is_surely_in_a_wait(thread: int, has_a_gpu: bool) -> bool:
    instructions = background.instructions_of(thread)
    return bool(instructions) and _may_wait({bytecode.method_in_progress(*instructions[0])}, has_a_gpu)


def _may_wait(methods: set[str], has_a_gpu: bool) -> bool:
    return bool(methods & _WAITING_METHODS or (has_a_gpu and methods & _READING_METHODS))


class _Sample(NamedTuple):
    time: float
    cpu_seconds: float


class Effort:
    """Only our own thread uses it."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)

    def sample(self) -> None:
        self._samples.append(_Sample(time.monotonic(), time.process_time() - time.thread_time()))

    def is_at_work(self, places: Sequence[Place], has_a_gpu: bool) -> bool:
        """`places` are the working thread's."""
        if places and _may_wait(bytecode.methods_on(*places[0]), has_a_gpu):
            return _cores_of_the_children() > _LEAST_CORES
        return self._own_cores() > _LEAST_CORES or _cores_of_the_children() > _LEAST_CORES

    def _own_cores(self) -> float:
        if len(self._samples) < 2:
            return 0
        first = self._samples[0]
        last = self._samples[-1]
        return (last.cpu_seconds - first.cpu_seconds) / (last.time - first.time)


def _cores_of_the_children() -> float:
    children = host.descendants(os.getpid())
    if not children:
        return 0
    before = sum(map(host.cpu_seconds, children))
    time.sleep(_CHILDREN_SECONDS)
    return (sum(map(host.cpu_seconds, children)) - before) / _CHILDREN_SECONDS
