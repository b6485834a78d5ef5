"""Tracks the live torch.optim optimizers. They only add detail to a diagnosis, so a job need not have any."""

from __future__ import annotations

from collections import Counter
from typing import Any, Iterator
from weakref import WeakValueDictionary

from ...core.guards import Invocation
from ...core.patch import STOPPING, Patch, Target
from .._steps import AFTER_STEP

_CREATION = Target("torch.optim.optimizer", "Optimizer.__init__", "self params")
_MOST_STEPPERS = 256

_alive: WeakValueDictionary[int, Any] = WeakValueDictionary()

steps: Counter[int] = Counter()  # step counts, by the id of an optimizer or of a Replicas whose weights changed


def watched(patch: Patch) -> None:
    patch.guard(_CREATION)(_note)
    patch.on(AFTER_STEP)(count_step)
    patch.on(STOPPING)(_alive.clear)


def _note(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None:
        _alive[id(invocation["self"])] = invocation["self"]


def count_step(stepper: object) -> None:
    if len(steps) > _MOST_STEPPERS:
        steps.clear()
    steps[id(stepper)] += 1


def alive() -> list[Any]:
    optimizers = [each() for each in _alive.valuerefs()]  # unlike values(), it lets another thread add one
    return [each for each in optimizers if hasattr(each, "param_groups")]


def of(parameter: Any) -> Any:
    """Returns the most recently created optimizer that holds the parameter, or None."""
    groups = ((each, group) for each in reversed(alive()) for group in each.param_groups)
    return next((each for each, group in groups if any(parameter is own for own in group["params"])), None)


def rates(optimizer: Any) -> list[float]:
    """Returns the learning rates of the first four groups, except those on a device, whose reading is a host sync."""
    given = (group.get("lr") for group in optimizer.param_groups[:4])
    return [float(each) for each in given if isinstance(each, (int, float)) or getattr(each, "is_cpu", False)]
