"""Finds a model's modules and tensors. It reads their tables, since a job may override `parameters()` and its like."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

from . import background, text
from .upstream import torch

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

PARAMETERS = "_parameters"
BUFFERS = "_buffers"


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer. A weak reference to the tensor would make swap_tensors fail."""

    name: str
    module: ref[Any]
    attribute: str

    def get(self) -> Any:
        module = self.module()
        for table in (module._parameters, module._buffers) if module is not None else ():
            if self.attribute in table:  # a scripted module's table has no get()
                return table[self.attribute]
        return None


def named_modules(root: Module) -> list[tuple[str, Any]]:
    found: dict[int, tuple[str, Any]] = {}
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if module is not None and id(module) not in found and hasattr(module, "_modules"):
            found[id(module)] = path, module
            pending += reversed([(_joined(path, name), child) for name, child in list(module._modules.items())])
    return list(found.values())


def modules_in(root: Module) -> list[Any]:
    return [module for _, module in named_modules(root)]


def slots_in(root: Module, table: str = PARAMETERS) -> list[Slot]:
    """Returns a slot for each parameter or buffer. A tensor that several modules share has several."""
    return [
        Slot(_joined(path, name), ref(module), name)
        for path, module in named_modules(root)
        for name, tensor in list(getattr(module, table).items())
        if tensor is not None
    ]


def named_tensors(root: Module, table: str = PARAMETERS) -> list[tuple[str, Any]]:
    """Returns each parameter or buffer once, under its first name."""
    found: dict[int, tuple[str, Any]] = {}
    for slot in slots_in(root, table):
        found.setdefault(id(slot.get()), (slot.name, slot.get()))
    return list(found.values())


def parameters_in(root: Module) -> list[Any]:
    return [parameter for _, parameter in named_tensors(root)]


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_sharded_by_fsdp2(module: Any) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_parameter_groups(module: Any) -> list[Any]:
    """Returns the module's own FSDP2 parameter groups. It has none unless fully_shard was applied to it."""
    if not is_sharded_by_fsdp2(module):
        return []
    fsdp = module._get_fsdp_state()
    groups = fsdp._fsdp_param_groups if hasattr(fsdp, "_fsdp_param_groups") else [fsdp._fsdp_param_group]
    return [group for group in groups if group]


def models_that_hold(wanted: Any) -> list[Any]:
    """Returns the outermost modules around a module or a parameter. This scans every object, so use it rarely.

    Another thread may be building a model, so the tables of all modules are copied before they are read.
    """
    holders: dict[int, list[Any]] = {}
    for module in background.instances_of(torch.nn.Module):
        for table in filter(None, map(vars(module).get, ("_modules", PARAMETERS))):
            for held in list(table.values()):
                holders.setdefault(id(held), []).append(module)
    found = {}
    pending = [wanted]
    while pending:
        each = pending.pop()
        if id(each) not in found:
            found[id(each)] = each
            pending += holders.get(id(each), [])
    return [each for key, each in found.items() if key not in holders and isinstance(each, torch.nn.Module)]


def name_of(parameter: Tensor) -> str:
    named = (pair for each in models_that_hold(parameter) for pair in named_tensors(each))
    name = max((name for name, each in named if each is parameter), key=len, default="")
    if name.startswith("module."):
        name = name[len("module.") :]
    return text.printable(name) or f"of shape {list(parameter.shape)}"
