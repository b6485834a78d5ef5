"""Reproduces the faults handled in patches/torchcomms."""

from __future__ import annotations

from ..core.patch import Unsupported
from ._declaring import works


@works()
def ncclx_colltrace(rank: int) -> None:
    raise Unsupported("the crash needs a GPU and a private build of NCCLX")
