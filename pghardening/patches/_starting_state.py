"""The state that torch's own optimizers create for a parameter before its first update.

An optimizer with this starting state behaves just like one with no state.
"""

from __future__ import annotations

import inspect
from itertools import compress
from typing import TYPE_CHECKING, Any

from ..core.tensors import any_nonzero
from ..core.upstream import torch
from ..steps import optimizers as steps

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

# Rprop, ASGD and LBFGS are left out: their starting state depends on the first gradient or the current learning rate.
_KNOWN = "Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop SGD SparseAdam"


def is_known(optimizer: Optimizer) -> bool:
    """Returns whether we know the optimizer's starting state. Its hooks don't count: one rank alone may have them."""
    if not steps.is_torchs(optimizer) or type(optimizer).__name__ not in _KNOWN.split():
        return False
    trained = (each for each in steps.parameters(optimizer) if each.requires_grad)
    if type(optimizer).__name__ in ("Adafactor", "Muon") and any(each.is_complex() for each in trained):
        return False  # their first step raises
    return not any(group.get("dampening") for group in optimizer.param_groups)


def of(optimizer: Optimizer, parameters: list[Tensor]) -> dict[Any, dict[str, Any]]:
    """Returns the starting state of these parameters, which must have none yet. The optimizer is left as it was."""
    groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    entries = {each: _entry(optimizer, groups[id(each)], each) for each in parameters}
    return {each: entry for each, entry in entries.items() if entry}


def restore(optimizer: Optimizer) -> list[Any]:
    """Gives each parameter that has stepped its starting state again, and returns those. Hooks' own keys stay."""
    groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    found = [each for each in steps.parameters(optimizer) if _has_a_witness(optimizer.state.get(each, {}))]
    stepped = list(compress(found, any_nonzero([witness(optimizer.state[each]) for each in found])))
    for parameter in stepped:
        entry = optimizer.state.pop(parameter)
        try:
            fresh = _entry(optimizer, groups[id(parameter)], parameter)
            entry.update({key: _like(value, entry.get(key)) for key, value in fresh.items()})
        finally:
            optimizer.state[parameter] = entry
    return stepped


def _like(fresh: Any, old: Any) -> Any:
    """A hook may keep the state in another dtype, or on another device."""
    if torch.is_tensor(fresh) and torch.is_tensor(old):
        return fresh.to(old.device, old.dtype)
    return fresh


def has_begun(optimizer: Optimizer) -> bool:
    return any(map(_has_a_witness, optimizer.state.values()))


def _has_a_witness(entry: dict[str, Any]) -> bool:
    return "step" in entry or entry.get("momentum_buffer") is not None


def _entry(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> Any:
    if isinstance(optimizer, torch.optim.SGD):
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}
    if isinstance(optimizer, torch.optim.SparseAdam):
        return {"step": 0, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
    # _init_group creates the state of parameters that have a gradient, and appends it to the lists that it is given.
    _, *names = inspect.signature(optimizer._init_group).parameters
    lists: list[Any] = [group[name] if name == "amsgrad" else [] for name in names]  # torch 2.4 also takes amsgrad
    gradient = parameter.grad
    parameter.grad = torch.empty_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    try:
        optimizer._init_group({**group, "params": [parameter]}, *lists)
    finally:
        parameter.grad = gradient
        entry = optimizer.state.pop(parameter, {})
    return entry


def witness(entry: dict[str, Any]) -> Any:
    """Returns a tensor that is zero for as long as a parameter's state entry is still its starting state."""
    value = entry["step"] if "step" in entry else entry.get("momentum_buffer")
    return value if torch.is_tensor(value) else torch.tensor(value != 0, device="cpu")
