"""Reproduces the faults handled in patches/objects."""

from __future__ import annotations

import threading
import tracemalloc

from ..core import memory
from ..core.patch import Unsupported
from ..core.upstream import dist
from ._declaring import is_reported, works


@works(seconds=180)
def broadcast_overflow(rank: int) -> str:
    if memory.available() < 14e9:
        raise Unsupported("needs 14 GB of free memory")
    objects = [None if rank else b"x" * (2**31 + 5)]
    dist.broadcast_object_list(objects, 0)
    assert objects[0] and objects[0].count(b"x") == 2**31 + 5, "the payload changed"
    return "2 GiB arrived"


@works()
def object_copies(rank: int) -> str:
    size = 20_000_000
    payload = [None if rank else b"x" * size]
    tracemalloc.start()
    dist.broadcast_object_list(payload, 0)
    extra = round(tracemalloc.get_traced_memory()[1] / size) - rank
    assert not extra, f"rank {rank} made {extra} needless copy of the payload"
    return "no needless copy"


@is_reported()
def object_lists(rank: int) -> None:
    dist.all_gather_object([None], rank)


@is_reported()
def object_pickling(rank: int) -> None:
    gathered = [None, None]
    try:
        dist.all_gather_object(gathered, threading.Lock() if rank else "step 0")
    except TypeError:
        return dist.all_gather_object(gathered, "step 1")  # type: ignore[no-any-return]
    raise AssertionError(f"gathered {gathered}")
