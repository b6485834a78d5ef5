"""Reads Flight Recorder, which knows the operations that C++ launched and which are still pending."""

from __future__ import annotations

import ctypes
import json
import os
import re
import sys
from contextlib import contextmanager, nullcontext
from functools import reduce
from operator import mul
from typing import Any, Iterator, NamedTuple

from ..upstream import torch

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_DTYPES = {
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Byte": ("uint8", 1),
}

# A CUDA graph's capture records messages and coalesced calls, but never retires them. See _has_no_watchdog.
has_captured_entries = False


class Operation(NamedTuple):
    group_name: str
    group_id: str  # as in a mark
    name: str
    launch: int  # by the backend's own counter
    collective: int  # counting collectives only
    transfer: int  # counting single messages and whole batches, on NCCL
    is_message: bool
    ends: tuple[int, ...]  # of a message: its sender and its receiver, by their indices in the group
    is_pending: bool
    dtype: str
    size: int  # in bytes; 0 if unknown
    text: str


def _dump(backend: str, with_operations: bool) -> Any:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), _DUMPS[backend], None)
    return json.loads(dump(with_operations, False)) if dump else {}


def unfinished(backend: str) -> set[tuple[str, str, str, str]]:
    """A cheap mark for each group that may have an operation pending. It changes with each end and each launch."""
    marks = set()
    for group, status in _dump(backend, False).get("pg_status", {}).items():
        completed, enqueued = status["last_completed_collective"], status["last_enqueued_collective"]
        if completed != enqueued:
            marks.add((backend, group, completed, enqueued))
    return marks


def operations(backend: str) -> list[Operation]:
    """Oldest first. With a full buffer this takes a tenth of a second, so it is for when something is wrong."""
    if backend == "nccl" and (has_captured_entries or _has_no_watchdog()):
        return []
    with _beside_graph_captures() if backend == "nccl" else nullcontext():
        entries = _dump(backend, True).get("entries", ())
    # NCCL never updates the parts of a batch. The entry that closes it, under the same numbers, tells for them all.
    batches = {_numbers(entry): entry for entry in entries if entry["profiling_name"].endswith("coalesced")}
    # After messages it is left out: it is not marked as one, and would pass for the group's last collective.
    messages = {_numbers(entry) for entry in entries if entry.get("is_p2p")}
    listed = [entry for entry in entries if entry.get("is_p2p") or _numbers(entry) not in messages]
    return [_operation(backend, entry, batches.get(_numbers(entry), entry)) for entry in listed]


def _has_no_watchdog() -> bool:
    """Then nothing retires entries, and a dump queries CUDA events that have been reused or freed."""
    settings = (os.environ.get(f"{prefix}NCCL_BLOCKING_WAIT", "") for prefix in ("TORCH_", ""))
    return any(each.lower() in ("1", "y", "yes", "t", "true") for each in settings)


@contextmanager
def _beside_graph_captures() -> Iterator[None]:
    """The dump queries CUDA events. Unless this thread is in relaxed mode, that ruins another's graph capture."""
    mode = ctypes.byref(ctypes.c_int(_RELAXED))
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode if torch.version.cuda else bool
    exchange(mode)
    try:
        yield
    finally:
        exchange(mode)


def _numbers(entry: dict[str, Any]) -> tuple[Any, ...]:
    return entry["process_group"][0], entry["collective_seq_id"], entry.get("p2p_seq_id")


def _operation(backend: str, entry: dict[str, Any], progress: dict[str, Any]) -> Operation:
    shapes, dtypes = entry.get("input_sizes") or [], entry.get("input_dtypes") or []
    dtype, width = _DTYPES.get(dtypes[0], (dtypes[0], 0)) if dtypes else ("", 0)
    collective, name = entry["collective_seq_id"], entry["profiling_name"].partition(":")[2]
    arrow = re.fullmatch(r"send (\d+)->(\d+)|recv (\d+)<-(\d+)", name)
    return Operation(
        group_name=entry["process_group"][0],
        group_id=str(entry.get("pg_id")),
        name=name[:4] if arrow else name,
        launch=entry["op_id"] if backend == "gloo" else collective,
        collective=collective,
        transfer=entry.get("p2p_seq_id", 0),
        is_message=entry.get("is_p2p", False),
        ends=(int(arrow[1] or arrow[4]), int(arrow[2] or arrow[3])) if arrow else (),
        is_pending=not progress.get("retired") and progress.get("state") != "completed",
        dtype=dtype,
        size=sum(reduce(mul, shape, width) for shape in shapes),
        text=f"{f'{dtype}{shapes[0]} ' if shapes else ''}(from DDP, compiled code or C++)",
    )
