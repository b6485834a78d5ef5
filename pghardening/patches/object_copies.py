from __future__ import annotations

import ctypes
import io
import pickle
import tracemalloc
from typing import Any

from ..calls import objects
from ..calls.table import PICKLE, UNPICKLE
from ..guards import Invocation
from ..patch import Patch
from ..upstream import C10D, c10d, dist, torch

PATCH = Patch(
    __name__,
    symptom="A large object takes several times as long to move as its bytes, and 3 to 4 times its size in memory.",
    cause="The helpers between objects and tensors copy the whole payload once more than they need to, on each side.",
    remedy="Pickles into the tensor and unpickles out of it, with c10d's own pickler and the same bytes on the wire. "
    "Calls with `weights_only=True` keep upstream's path.",
    affected="Every torch release with object calls.",
    link="https://github.com/pytorch/pytorch/blob/main/torch/distributed/distributed_c10d.py",
    order=1,
)
PATCH.probe(objects.probe)

_LARGE = 1 << 16


def _is_plain(invocation: Invocation) -> bool:
    """Whether upstream would do nothing else: no other wrapper, no new argument, no debug log, no fake mode."""
    function = invocation.function
    return (
        getattr(function, "__globals__", {}).get("__name__") == C10D
        and not hasattr(function, "__wrapped__")
        and function.__code__.co_argcount + function.__code__.co_kwonlyargcount <= len(invocation.names)
        and not invocation["weights_only"]
        and not (hasattr(c10d, "get_debug_level") and c10d.get_debug_level() == c10d.DebugLevel.DETAIL)
        and not getattr(torch._C, "_len_torch_dispatch_stack", int)()
    )


@PATCH.guard(PICKLE)
def pickle_in_place(invocation: Invocation) -> None:
    if _is_plain(invocation) and c10d._pickler is pickle.Pickler:
        invocation.function = _to_tensor


@PATCH.guard(UNPICKLE)
def unpickle_in_place(invocation: Invocation) -> None:
    unpickler = c10d._unpickler
    is_standard = isinstance(unpickler, type) and issubclass(unpickler, pickle.Unpickler)
    if invocation["tensor"].numel() >= _LARGE and is_standard and _is_plain(invocation):
        PATCH.fired += 1
        invocation.function = _to_object


class _Pieces:
    """A file that keeps what is written to it. The pickler hands over large bytes objects uncopied."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def write(self, piece: Any) -> None:
        self.pieces.append(bytes(piece))


def _to_tensor(obj: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    file = _Pieces()
    c10d._pickler(file).dump(obj)
    size = end = sum(map(len, file.pieces))
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    # Not through NumPy or frombuffer: upstream resizes this tensor, which they would forbid.
    while file.pieces:
        piece = file.pieces.pop()
        end -= len(piece)
        ctypes.memmove(data.data_ptr() + end, piece, len(piece))
    return data.to(device), torch.tensor([size], dtype=torch.int64, device=device)


class _Reader(io.RawIOBase):
    """A file over memory. BytesIO would copy it."""

    def __init__(self, memory: memoryview) -> None:
        self._rest = memory

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def _to_object(tensor: Any, tensor_size: Any, *args: Any, **kwargs: Any) -> Any:
    memory = memoryview(tensor.cpu().numpy())[: int(tensor_size)]
    return c10d._unpickler(io.BufferedReader(_Reader(memory))).load()


@PATCH.reproduction
def reproduce(rank: int) -> str:
    size = 20_000_000
    payload = [None if rank else b"x" * size]
    tracemalloc.start()
    dist.broadcast_object_list(payload, 0)
    extra = round(tracemalloc.get_traced_memory()[1] / size) - rank
    assert not extra, f"rank {rank} made {extra} needless copy of the payload"
    return "no needless copy"
