"""Names for upstream's modules that import nothing: they resolve once the user has imported torch."""

from __future__ import annotations

import re
import sys
from functools import lru_cache
from typing import Any

C10D = "torch.distributed.distributed_c10d"


class _Module:
    """Looks each attribute up anew, so that it sees other libraries' replacements."""

    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattribute__(self, attribute: str) -> Any:  # __getattr__ would first raise and catch an error
        module = sys.modules.get(object.__getattribute__(self, "_module_name"))
        return object.__getattribute__(self, attribute) if module is None else getattr(module, attribute)


torch: Any = _Module("torch")
dist: Any = _Module("torch.distributed")
c10d: Any = _Module(C10D)


@lru_cache(maxsize=None)
def torch_release() -> tuple[int, ...]:
    """(2, 6) for 2.6.0, and for a vendor's 2.6.0a0+ecf3bae."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
