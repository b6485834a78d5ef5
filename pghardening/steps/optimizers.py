"""Tells patches about every optimizer step through torch's global hooks, without changing any optimizer."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..core import compiler
from ..core.guards import Invocation
from ..core.identity import IdentityMap
from ..core.patch import STARTED, STOPPING, Event, Patch, Target
from ..core.upstream import torch

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

_MODULE = "torch.optim.optimizer"
_WRAPPERS = 10  # the most frames between the caller of a step and its hooks
_hooks: list[Any] = []
_alive: IdentityMap[None] = IdentityMap()


class _Thread(threading.local):
    has_closure = False  # the running step was given one, so its backward pass is yet to come


class _Compiled:
    has_been_traced = False  # the step of some optimizer, which then runs no hook


thread = _Thread()
compiled = _Compiled()


def _attach(patch: Patch) -> None:
    patch.on(STARTED)(_add_hooks)
    patch.on(STOPPING)(_remove_hooks)


# Listeners get the optimizer that steps. If the job uses a wrapper, that is the inner optimizer.
BEFORE_STEP = Event(_attach)
AFTER_STEP = Event(_attach)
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
        compiled.has_been_traced = True
        STEP_IS_COMPILED.emit()

    # Makes Dynamo call the function instead of tracing it. torch.compiler.assume_constant_result does the same, but
    # would import Dynamo.
    vars(tell_of_the_trace)["_dynamo_marked_constant"] = True

    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if compiler.is_tracing():
            tell_of_the_trace()
        elif _is_a_step_of_its_own(optimizer):
            thread.has_closure = any(map(callable, [*args[1:], kwargs.get("closure")]))
            before = set_hook(None)  # hides our code from torch.compile, as guards do
            try:
                event.emit(optimizer)
            finally:
                set_hook(before)

    return compiler.transparent(hook)


def _is_a_step_of_its_own(optimizer: Optimizer) -> bool:
    """False for a subclass's `super().step()`, and for the step by which get_state_dict creates the state."""
    step = sys._getframe(2)  # torch's wrapper, which runs the hooks
    frame: FrameType | None = step.f_back
    for _ in range(_WRAPPERS):
        if frame is None:
            break
        if frame.f_code.co_name == "_init_optim_state":
            return False
        if frame.f_code is step.f_code and frame.f_locals.get("self") is optimizer:
            return False
        frame = frame.f_back
    return True


def unwrapped(optimizer: Optimizer) -> Any:
    """Returns the optimizer inside a wrapper such as Accelerate's, or the optimizer itself if it is not a wrapper."""
    within = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    inner = next((each for each in within if each.param_groups is optimizer.param_groups), optimizer)
    return optimizer if inner is optimizer else unwrapped(inner)


def is_torchs(optimizer: Optimizer) -> bool:
    return getattr(torch.optim, type(optimizer).__name__, None) is type(optimizer)


def runs_the_jobs_code(optimizer: Optimizer) -> bool:
    """Whether the running step does, before it updates the weights."""
    return thread.has_closure or not is_torchs(optimizer) or bool(optimizer._optimizer_step_pre_hooks)


def parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tracked(patch: Patch) -> None:
    """For a patch that asks which optimizers are alive."""
    patch.guard(Target(_MODULE, "Optimizer.__init__", "self params"))(_note_the_creation)
    patch.on(AFTER_STEP)(_note)  # it may have been copied, or made before we were enabled
    patch.on(STOPPING)(_alive.clear)


def _note_the_creation(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None:
        _note(invocation["self"])


def _note(optimizer: Optimizer) -> None:
    _alive.setdefault(optimizer, None)


def alive() -> list[Any]:
    return [each for each in _alive if "param_groups" in vars(each)]


def holder_of(parameter: Tensor) -> Any:
    """Returns the most recently created optimizer that holds the parameter, or None."""
    for optimizer in reversed(alive()):
        if any(each is parameter for each in parameters(optimizer)):
            return optimizer
    return None


def rates(optimizer: Optimizer) -> list[float]:
    """Returns the learning rates of the first four groups, except those on a device, whose reading is a host sync."""
    given = (group.get("lr") for group in optimizer.param_groups[:4])
    return [float(each) for each in given if _is_one_number(each)]


def first_rates(optimizer: Optimizer) -> list[float]:
    """Returns the rates that a scheduler has started from, or else the present ones."""
    given = (group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups[:4])
    return [float(each) for each in given if _is_one_number(each)]


def settings(optimizer: Optimizer) -> dict[str, str]:
    """Returns the class, and the first four groups' plain settings other than their rates, in words."""
    found = {"class": type(optimizer).__name__}
    for at, group in enumerate(optimizer.param_groups[:4]):
        suffix = f" of parameter group {at}" if at else ""
        for name, value in group.items():
            numbers = value if isinstance(value, (tuple, list)) else [value]
            is_plain = 0 < len(numbers) <= 4 and all(isinstance(each, (int, float)) for each in numbers)
            if is_plain and name not in ("lr", "initial_lr", "step"):
                found[f"`{name}`{suffix}"] = ", ".join(map(_spelled, numbers))
    return found


def _is_one_number(rate: Any) -> bool:
    if isinstance(rate, (int, float)):
        return True
    return bool(getattr(rate, "is_cpu", False) and rate.numel() == 1)


def _spelled(number: float) -> str:
    """Ranks may write one value as 0 and as 0.0."""
    return str(number) if isinstance(number, bool) else f"{number:.12g}"
