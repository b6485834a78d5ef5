"""The optimizers of torch.optim that are alive. They only add to a diagnosis, so a job need have none."""

from __future__ import annotations

from typing import Any, Iterator
from weakref import WeakValueDictionary

from ...core.guards import Invocation
from ...core.patch import Target

CREATION = Target("torch.optim.optimizer", "Optimizer.__init__", "self params")

_alive: WeakValueDictionary[int, Any] = WeakValueDictionary()


def note(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None:
        _alive[id(invocation["self"])] = invocation["self"]


def alive() -> list[Any]:
    return [each for each in list(_alive.values()) if hasattr(each, "param_groups")]


def of(parameter: Any) -> Any:
    """The latest that steps it, or None."""
    groups = ((each, group) for each in reversed(alive()) for group in each.param_groups)
    return next((each for each, group in groups if any(parameter is own for own in group["params"])), None)


def rates(optimizer: Any) -> list[float]:
    """Reading one that is on a device would wait for it."""
    given = (group.get("lr") for group in optimizer.param_groups[:4])
    return [float(each) for each in given if isinstance(each, (int, float)) or getattr(each, "is_cpu", False)]


def writes() -> dict[int, int]:
    """For each optimizer, a number that changes with each of its steps."""
    ends = {
        id(each): [*group["params"][:1], *group["params"][-1:]] for each in alive() for group in each.param_groups[:1]
    }
    return {
        key: sum(getattr(each, "_local_tensor", each)._version for each in tensors) for key, tensors in ends.items()
    }
