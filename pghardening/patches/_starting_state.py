"""The state that one of torch's own optimizers starts a parameter with. To have it is the same as to have none."""

from __future__ import annotations

import inspect
from typing import Any

from ..core.upstream import is_torchs_own, torch
from . import _steps as steps

# Not Rprop, ASGD and LBFGS: they start from the first gradient, or from the learning rate of that moment.
_KNOWN = "Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop SGD SparseAdam"


def is_torchs(optimizer: Any) -> bool:
    return getattr(torch.optim, type(optimizer).__name__, None) is type(optimizer)


def is_known(optimizer: Any) -> bool:
    """Whether we know all that its first step does."""
    if not is_torchs(optimizer) or type(optimizer).__name__ not in _KNOWN.split() or steps.has_hooks(optimizer):
        return False
    return is_torchs_own(optimizer.step) and not any(group.get("dampening") for group in optimizer.param_groups)


def of(optimizer: Any, parameters: list[Any]) -> dict[Any, dict[str, Any]]:
    """For parameters that have no state. The optimizer is left as it was."""
    groups = {id(each): group for group in optimizer.param_groups for each in group["params"]}
    entries = {each: _entry(optimizer, groups[id(each)], each) for each in parameters}
    return {each: entry for each, entry in entries.items() if entry}


def _entry(optimizer: Any, group: dict[str, Any], parameter: Any) -> Any:
    if isinstance(optimizer, torch.optim.SGD):
        return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}
    if isinstance(optimizer, torch.optim.SparseAdam):
        return {"step": 0, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
    # This method makes the state of parameters that have a gradient, and appends it to the lists that it is given.
    _, *names = inspect.signature(optimizer._init_group).parameters
    lists: list[Any] = [group[name] if name == "amsgrad" else [] for name in names]  # torch 2.4 has that setting too
    gradient, parameter.grad = parameter.grad, torch.empty_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    try:
        optimizer._init_group({**group, "params": [parameter]}, *lists)
    finally:
        parameter.grad, entry = gradient, optimizer.state.pop(parameter, {})
    return entry


def witness(entry: dict[str, Any]) -> Any:
    """A tensor that is zero for as long as the entry is a starting state."""
    value = entry["step"] if "step" in entry else entry.get("momentum_buffer")
    return value if torch.is_tensor(value) else torch.tensor(value != 0, device="cpu")
