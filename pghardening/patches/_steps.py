"""Tells patches about every optimizer step through torch's global hooks, without changing any optimizer."""

from __future__ import annotations

import sys
from typing import Any, Callable

from ..core import compiler
from ..core.patch import STARTED, STOPPING, Event, Patch
from ..core.upstream import torch

_MODULE = "torch.optim.optimizer"
_hooks: list[Any] = []


def _attach(patch: Patch) -> None:
    patch.on(STARTED)(_add_hooks)
    patch.on(STOPPING)(_remove_hooks)


# Listeners get the optimizer that steps. If the job uses a wrapper, that is the inner optimizer.
BEFORE_STEP, AFTER_STEP = Event(_attach), Event(_attach)
# A compiled step runs no hook, so this event fires whenever torch.compile traces the step of any optimizer.
STEP_IS_COMPILED = Event(_attach)


def _add_hooks() -> None:
    module = sys.modules.get(_MODULE)
    if not _hooks and module and hasattr(module, "register_optimizer_step_post_hook"):
        _hooks.append(module.register_optimizer_step_pre_hook(_hook(BEFORE_STEP)))
        _hooks.append(module.register_optimizer_step_post_hook(_hook(AFTER_STEP)))


def _remove_hooks() -> None:
    while _hooks:
        _hooks.pop().remove()


def _hook(event: Event) -> Callable[..., None]:
    set_hook = compiler.frame_hook_setter()

    def tell_of_the_trace() -> None:
        STEP_IS_COMPILED.emit()

    # Makes Dynamo call the function instead of tracing it. torch.compiler.assume_constant_result does the same, but
    # would import Dynamo.
    vars(tell_of_the_trace)["_dynamo_marked_constant"] = True

    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        if compiler.is_tracing():
            tell_of_the_trace()
        else:
            before = set_hook(None)  # hides our code from torch.compile, as guards do
            try:
                event.emit(optimizer)
            finally:
                set_hook(before)

    return compiler.transparent(hook)


def has_hooks(optimizer: Any) -> bool:
    """Returns whether any step hooks other than ours run at this optimizer's step."""
    module = sys.modules[_MODULE]
    tables = [module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks]
    tables += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return sum(map(len, tables)) > len(_hooks)


def unwrapped(optimizer: Any) -> Any:
    """Returns the optimizer inside a wrapper such as Accelerate's, or the optimizer itself if it is not a wrapper."""
    within = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    inner = next((each for each in within if each.param_groups is optimizer.param_groups), optimizer)
    return optimizer if inner is optimizer else unwrapped(inner)


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
