"""Rebinds the names under which other modules keep a function (`from torch.distributed import ...`)."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, Mapping

_scriptable: list[Any] = []  # TorchScript knows these by their ids, which must not be used again


def modules() -> list[Any]:
    return list(sys.modules.values())


def globals_of(module: Any) -> dict[str, Any]:
    """Returns nothing for what is no module. A lazy one would load itself on an ordinary attribute access."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def rebind(replacements: Mapping[int, Any]) -> None:
    """Replaces each module global whose id() is a key. It matches by identity, since some aliases are renamed."""
    if not replacements:
        return
    _tell_torchscript(replacements)
    for module in modules():
        names = globals_of(module)
        for name, value in list(names.items()):
            if id(value) in replacements:
                names[name] = replacements[id(value)]


def _tell_torchscript(replacements: Mapping[int, Any]) -> None:
    """TorchScript has operators for some functions, such as torch.save, in a table that it fills once."""
    table = getattr(sys.modules.get("torch.jit._builtins"), "_builtin_table", None) or {}
    for known in replacements.keys() & table.keys():
        table[id(replacements[known])] = table[known]
        _scriptable.append(replacements[known])
