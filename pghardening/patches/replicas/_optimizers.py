"""The optimizers of torch.optim that are alive. They only add to a diagnosis, so a job need have none."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Any, Callable, Iterator
from weakref import WeakValueDictionary

from ...core import compiler
from ...core.guards import Invocation
from ...core.patch import Patch, Target

_CREATION = Target("torch.optim.optimizer", "Optimizer.__init__", "self params")
_MOST_STEPPERS = 256

_alive: WeakValueDictionary[int, Any] = WeakValueDictionary()
_hooks: list[Any] = []

steps: Counter[int] = Counter()  # by the id of an optimizer, or of a model whose weights were seen to change
before_step: list[Callable[[], None]] = []
after_step: list[Callable[[], None]] = []


def watched_by(patch: Patch) -> None:
    patch.guard(_CREATION)(_note)
    patch.tear_downs.append(_unhook)


def _note(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None:
        _alive[id(invocation["self"])] = invocation["self"]
        if not _hooks:
            module = sys.modules[_CREATION.module]
            _hooks.append(module.register_optimizer_step_pre_hook(_hook(_before)))
            _hooks.append(module.register_optimizer_step_post_hook(_hook(_after)))


def _unhook() -> None:
    while _hooks:
        _hooks.pop().remove()


def _hook(observe: Callable[[Any], None]) -> Callable[..., None]:
    set_hook = compiler.frame_hook_setter()

    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not compiler.is_tracing():
            before = set_hook(None)  # as in a guard, torch.compile sees none of our code
            try:
                observe(optimizer)
            finally:
                set_hook(before)

    return compiler.transparent(hook)


def _before(optimizer: Any) -> None:
    for observer in before_step:
        observer()


def _after(optimizer: Any) -> None:
    count_step(optimizer)
    for observer in after_step:
        observer()


def count_step(stepper: object) -> None:
    if len(steps) > _MOST_STEPPERS:
        steps.clear()
    steps[id(stepper)] += 1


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
