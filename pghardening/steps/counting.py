"""Tells the session how many steps and batches the job has taken, for messages about ranks that have parted."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Iterator

from ..calls.table import NEXT_BATCH
from ..core import paths
from ..core.guards import Invocation
from ..core.identity import IdentityMap
from ..core.patch import Patch
from ..peers import session
from . import passes, recorder
from .records import Step

_passes_before: IdentityMap[int] = IdentityMap()  # by a loader's iterator: the backward passes before its first batch
_training_samplers: IdentityMap[None] = IdentityMap()  # by which the next epoch's iterator is known from its start


def counted(patch: Patch) -> None:
    patch.uses(passes.counted)
    patch.on(recorder.STEPPED)(_count_the_step)
    patch.guard(NEXT_BATCH)(_count_the_batch)


def _count_the_step(step: Step) -> None:
    current = session.current
    if current and step.round != current.machine.calls.training.counts.steps:
        current.machine.calls.note_a_step(paths.current(), step.round)


def _count_the_batch(invocation: Invocation) -> Iterator[None]:
    yield
    iterator = invocation["self"]
    has_run_out = isinstance(invocation.error, StopIteration)
    feeds_training = _feeds_training(iterator)
    if has_run_out:
        _passes_before.pop(iterator)  # with persistent workers, the next epoch has the same one
    if session.current and feeds_training:
        session.current.machine.calls.note_batches(iterator._num_yielded, has_run_out)


def _feeds_training(iterator: Any) -> bool:
    sampler = iterator._index_sampler
    if passes.count.begun <= _passes_before.setdefault(iterator, passes.count.begun):
        return sampler in _training_samplers
    with suppress(TypeError):  # a list takes no weak reference
        _training_samplers.setdefault(sampler, None)
    return True
