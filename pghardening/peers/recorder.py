"""Reads Flight Recorder, which knows the operations that C++ launched and which are still pending."""

from __future__ import annotations

import ctypes
import json
import os
import re
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import reduce
from operator import mul
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from ..core.upstream import c10d, torch

Counters = Mapping[str, Callable[[], int]]  # the backend's own, by the name of the group

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_DUMPS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_HOOKED_NAMES = {"gloo": "gloo", "nccl": "nccl2"}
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
    transfer: int  # counting messages on NCCL; a whole batch is one, unless a hook records it
    is_message: bool
    ends: tuple[int, ...]  # of a message: its sender and its receiver, by their indices in the group
    is_pending: bool
    dtype: str
    size: int  # in bytes; 0 if unknown
    text: str


def is_hooked(backend: str) -> bool:
    """Whether a hook on the group records for this backend, as in torch 2.16, and not the backend itself."""
    return backend not in getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", (backend,))


def _dump(backend: str, with_operations: bool) -> Any:
    core = sys.modules["torch._C._distributed_c10d"]
    if is_hooked(backend):
        return json.loads(core._dump_fr_trace_json(with_operations, False, _HOOKED_NAMES[backend]))
    dump = getattr(core, _DUMPS[backend], None)
    return json.loads(dump(with_operations, False)) if dump else {}


def unfinished(backend: str) -> set[tuple[str, str, str, str]]:
    """A cheap mark for each group that may have an operation pending. It changes with each end and each launch."""
    marks = set()
    for group, status in _dump(backend, False).get("pg_status", {}).items():
        completed, enqueued = status["last_completed_collective"], status["last_enqueued_collective"]
        if completed != enqueued:
            marks.add((backend, group, completed, enqueued))
    return marks


def operations(backend: str, counters: Counters) -> list[Operation]:
    """Oldest first. With a full buffer this takes a tenth of a second, so it is for when something is wrong."""
    if backend == "nccl" and _has_no_watchdog():
        return []
    if is_hooked(backend):
        return _hooked_operations(backend, counters)
    return [] if backend == "nccl" and has_captured_entries else _own_operations(backend)


def _hooked_operations(backend: str, counters: Counters) -> list[Operation]:
    """A hook has numbers of its own, so this works back from the counter of each group that stood still meanwhile."""
    before = {name: counter() for name, counter in counters.items()}
    entries = _dump(backend, True).get("entries", ())
    time.sleep(0.2)  # an entry is made just before its launch is counted
    counts = {name: count for name, count in before.items() if counters[name]() == count}
    found = []
    for entry in reversed(entries):
        operation = _operation(backend, entry, entry)
        if operation.group_name not in counts or operation.name in ("split", "new_window"):
            continue
        if backend == "gloo" and operation.name.startswith("reduce_scatter"):  # an all_reduce for each input
            counts[operation.group_name] -= len(entry["input_sizes"])
        elif backend == "gloo" or not operation.is_message:
            counts[operation.group_name] -= 1
        if backend == "nccl" or not operation.is_message:  # on Gloo a message may stay open for any time
            found.append(operation._replace(launch=counts[operation.group_name] + 1))
    return found[::-1]


def _own_operations(backend: str) -> list[Operation]:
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
