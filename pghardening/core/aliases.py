"""Rebinds the names under which other modules keep a function (`from torch.distributed import ...`)."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, Mapping


def rebind(replacements: Mapping[int, Any]) -> None:
    """Replaces each module global whose id() is a key. It matches by identity, since some aliases are renamed."""
    if not replacements:
        return
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # A lazy module would load itself on an ordinary attribute access.
            names = object.__getattribute__(module, "__dict__")
            for name, value in list(names.items()):
                if id(value) in replacements:
                    names[name] = replacements[id(value)]
