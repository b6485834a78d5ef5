"""What a rank tells its peers about a call: metadata only, as JSON."""

from __future__ import annotations

import sys
import zlib
from functools import partial
from typing import Any, Sequence

from ..calls.call import Call, Splits
from ..calls.views import View
from ..core import callsite, text
from ..core.upstream import torch
from .ledger import Entry, Signature
from .post import Message

# Calls of one family can be each other's counterpart.
_FAMILIES = {
    "all_reduce_coalesced": "all_reduce",
    "all_gather_single": "all_gather",
    "all_gather_coalesced": "all_gather",
    "gather_single": "gather",
    "all_to_all_single": "all_to_all",
    "reduce_scatter_single": "reduce_scatter",
    "send": "message",
    "recv": "message",
}
# These hand memory to the backend as it lies, so its order must agree.
_RAW = (
    "broadcast",
    "all_reduce",
    "reduce",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "all_to_all_single",
)
EXCHANGE = hash("all_to_all")  # the context that every all-to-all is for the call after it


def signature(call: Call) -> Signature:
    family, facts = _FAMILIES.get(call.kind, call.kind), partial(_facts, call)
    if call.outer and call.outer.stage:  # an object's bytes, whose size the ranks have just exchanged
        return Signature((family, call.outer), facts, call.is_async)
    if family == "all_to_all":  # its sizes differ by rank, so they must not make the next call look new
        return Signature(tuple(call.views), facts, call.is_async, EXCHANGE)
    root = None if call.spec.is_p2p else call.peer
    return Signature((family, call.op, root, call.outer, *_sample(call)), facts, call.is_async)


def group_signature(ranks: Sequence[int], number: int) -> Signature:
    facts = {
        "call": "new_group",
        "family": "new_group",
        "ranks": text.runs(ranks),
        "text": f"ranks=[{text.numbers(ranks)}]",
    }
    return Signature(number, lambda _: facts, is_async=False)  # always new


def _sample(call: Call) -> list[View]:
    """The tensors that are alike on every rank."""
    if call.kind == "all_gather" and call.backend == "nccl" and len({view.numel for view in call.output.views}) > 1:
        return call.output.views  # NCCL allows uneven parts
    if call.kind == "reduce_scatter" and len({view.numel for view in call.input.views}) > 1:
        return call.input.views
    if call.kind in ("scatter", "reduce_scatter", "reduce_scatter_single"):
        return call.output.views
    return call.input.views or call.output.views


def _facts(call: Call, splits: Splits | None) -> Message:
    facts: Message = {
        "call": call.name,
        "family": _FAMILIES.get(call.kind, call.kind),
        "op": call.op,
        "text": "",
    }
    views = _sample(call)
    if splits and views:
        views = [views[0]._replace(shape=type(views[0].shape)((splits[0], *views[0].shape[1:])))]
    if call.spec.is_p2p:
        facts["sends"] = call.kind == "send"
    elif call.spec.peer:
        facts["root"] = call.peer
    if not views:
        return facts
    view, words = views[0], [", ".join(map(str, views[:3])) + (", ..." if len(views) > 3 else "")]
    pairs = 2 if view.dtype.is_complex else 1  # upstream sends them as reals
    facts["dtype"] = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}.get(
        view.dtype_name, view.dtype_name
    )
    facts["bytes"] = sum(each.numel for each in views) * view.itemsize
    facts["sparse"] = view.strides is None
    if len(views) > 1 and call.kind in ("all_gather", "reduce_scatter"):
        facts["parts"] = zlib.crc32(repr([each.numel for each in views]).encode())
    if facts["family"] == "all_to_all":
        facts["width"] = view.itemsize // pairs
        facts["sent"], facts["expected"] = ([count * pairs for count in each] for each in call.shares(splits))
    if splits:
        sides = {"input": splits[1], "output": splits[3]}
        words += [f"{side}_split_sizes={text.listing(sizes)}" for side, sizes in sides.items() if sizes]
    laid_out = call.views[0] if call.kind in ("reduce_scatter_single", "all_to_all_single") else view
    if splits and laid_out.strides:  # the number of rows differs by rank, so it is a row's layout that must agree
        laid_out = laid_out._replace(shape=laid_out.shape[1:], strides=laid_out.strides[1:])
    if call.kind in _RAW and laid_out.numel and view.numel:
        # A view that is not dense is packed in the usual order, or refused.
        order = laid_out.order if laid_out.is_dense else sorted(laid_out.order)
        facts["order"] = list(order) if list(order) != sorted(order) else []
        facts["shape"] = [size for size in laid_out.shape if size != 1]
        if facts["order"]:
            words.append(f"not contiguous, with strides {(view if splits else laid_out).strides}")
    if view.device.type != "cpu":
        words.append(f"on {view.device.type}")
    if call.outer and "object" in call.name and not call.outer.stage:
        facts["objects"] = view.numel
        words = [text.count(view.numel, "object")] if call.name.endswith("_object_list") else []
    words += [f"op={call.op}"] if call.op else []
    words += [f"{call.spec.peer}={call.peer}"] if call.spec.peer else []
    return {**facts, "text": " ".join(words)}


def summary(entry: Entry, rank: int) -> Message:
    """Enough to tell whether two calls conflict."""
    return {**entry.facts(), "rank": rank, "position": entry.position, "unseen": entry.unseen}


def record(entry: Entry, rank: int) -> Message:
    """The same, with where the call stands."""
    thread = entry.thread()
    frame = sys._current_frames().get(thread) if thread and not entry.site else None
    return {
        **summary(entry, rank),
        "launches": entry.position + entry.messages,
        "batched": max((each for each in list(entry.channel.batched) if 0 <= each[0] <= entry.position), default=()),
        "attempt": entry.attempt,
        "held": entry.is_held,
        "launched": bool(entry.channel.counter) and entry.channel.position() > entry.position,
        "live": thread is not None,
        "site": callsite.user_line(frame) if frame else entry.site,
        "note": entry.channel.note,
    }


def recorded(operation: Any, rank: int, position: int) -> Message | None:
    """The same for an operation that only Flight Recorder saw, as far as it can be told."""
    if operation.name not in ("all_reduce", "broadcast", "barrier", "all_gather"):
        return None
    sizes = (
        {"dtype": operation.dtype, "bytes": operation.size} if operation.size and operation.name != "all_gather" else {}
    )
    place = {
        "rank": rank,
        "position": position,
        "launches": operation.launch - 1,
        "unseen": None,
        "attempt": 0,
        "held": False,
        "launched": True,
        "live": False,
    }
    return {
        "call": operation.name,
        "family": operation.name,
        "text": operation.text,
        "site": "",
        "note": "",
        **sizes,
        **place,
    }


def is_only_traced() -> bool:
    """Under a fake or tracing mode a call launches nothing, though its tensors may be real."""
    core = torch._C
    keys = getattr(core, "_TorchDispatchModeKey", None)
    return keys is not None and bool(core._get_dispatch_mode(keys.FAKE) or core._get_dispatch_mode(keys.PROXY))
