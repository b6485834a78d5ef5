"""Reads Flight Recorder, which knows the operations that C++ launched and which are still pending."""

from __future__ import annotations

import json
import sys
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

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


class Operation(NamedTuple):
    group_name: str
    name: str
    launch: int  # by the backend's own counter
    collective: int  # counting collectives only
    is_message: bool
    is_pending: bool
    dtype: str
    size: int  # in bytes; 0 if unknown
    text: str


def _dump(backend: str, with_operations: bool) -> Any:
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), _DUMPS[backend], None)
    return json.loads(dump(with_operations, False)) if dump else {}


def unfinished(backend: str) -> set[tuple[str, str, str]]:
    """A mark for each group that may have an operation pending. It changes with any progress, and is cheap."""
    marks = set()
    for group, status in _dump(backend, False).get("pg_status", {}).items():
        completed, enqueued = status["last_completed_collective"], status["last_enqueued_collective"]
        if completed != enqueued:
            marks.add((backend, group, completed))
    return marks


def operations(backend: str) -> list[Operation]:
    """Oldest first. With a full buffer this takes a tenth of a second, so it is for when something is wrong."""
    return [_operation(backend, entry) for entry in _dump(backend, True).get("entries", ())]


def _operation(backend: str, entry: dict[str, Any]) -> Operation:
    shapes, dtypes = entry.get("input_sizes") or [], entry.get("input_dtypes") or []
    dtype, width = _DTYPES.get(dtypes[0], (dtypes[0], 0)) if dtypes else ("", 0)
    collective = entry["collective_seq_id"]
    return Operation(
        group_name=entry["process_group"][0],
        name=entry["profiling_name"].partition(":")[2],
        launch=entry["op_id"] if backend == "gloo" else collective,
        collective=collective,
        is_message=entry.get("is_p2p", False),
        is_pending=not entry.get("retired") and entry.get("state") != "completed",
        dtype=dtype,
        size=sum(reduce(mul, shape, width) for shape in shapes),
        text=f"{f'{dtype}{shapes[0]} ' if shapes else ''}(from DDP, compiled code or C++)",
    )
