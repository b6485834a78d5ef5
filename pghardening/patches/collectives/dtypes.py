from __future__ import annotations

import re
from functools import partial
from typing import Any, Iterator
from weakref import WeakKeyDictionary

from ...calls.call import Call
from ...calls.dispatch import checks
from ...calls.groups import KNOWN_BACKENDS
from ...calls.standins import substitute
from ...calls.table import WAIT
from ...calls.threads import state
from ...core.guards import Invocation
from ...core.patch import Guard, Harm, Kind, Patch, Phase
from ...core.upstream import torch, torch_release

PATCH = Patch(
    __name__,
    kind=Kind.REPAIR,
    harm=Harm.ERROR,
    symptom='"Invalid scalar type", for int16, float8 and others, even where data only moves.',
    cause="Gloo is compiled for a short list of dtypes, and some reduce ops fit only some dtypes.",
    remedy="On Gloo, moves such data as another dtype of the same width. For a reduction that fails, names the "
    "dtype, the op, the call and the backend.",
    affected="Every torch release.",
    link="https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/ProcessGroupGlooDetail.hpp",
    phase=Phase.REINTERPRET,
)

_EVERYWHERE = ("float32", "float64", "float16", "int8", "uint8", "int32", "int64")
_CARRIERS = {1: "uint8", 2: "float16", 4: "int32", 8: "int64"}
_LACKS = re.compile(
    r"Invalid scalar type|ReduceOp|can't be cast|(not supported|unsupported).*NCCL|data type is not supp|Float8",
    re.I,
)

_reductions: WeakKeyDictionary[Any, Call] = PATCH.keeps(WeakKeyDictionary)  # by handle, for async calls


@checks(PATCH)
def check(call: Call) -> Guard | None:
    if not call.views or call.backend not in KNOWN_BACKENDS or call.spec.is_p2p:  # sends and recvs move raw bytes
        return None
    view = call.views[0]
    name = view.dtype_name
    is_usual = name in _EVERYWHERE or (name in ("bool", "bfloat16") and torch_release() >= (2, 4))
    if call.op:
        fits = call.op in ("SUM", "PRODUCT", "MIN", "MAX") or (call.op == "AVG" and view.dtype.is_floating_point)
        # Releases and vendor builds support different reductions, so let upstream try, and explain it if it fails.
        return (
            None if is_usual and fits and (call.op != "AVG" or torch_release() >= (2, 13)) else partial(_reduce, call)
        )
    if is_usual or call.backend != "gloo" or name.startswith("q") or view.strides is None:
        return None
    if name.startswith("complex"):  # upstream passes complex tensors as pairs of reals, except in these calls
        is_lacking = call.kind == "gather" or (call.kind == "broadcast" and torch_release() < (2, 10))
    else:
        is_lacking = torch_release() >= (1, 8)  # the first release with Tensor.view(dtype)
    return partial(_move, call) if is_lacking and all(each.dtype == view.dtype for each in call.views) else None


def _move(call: Call, invocation: Invocation) -> Iterator[None]:
    def same_bytes(name: str, index: int, tensor: Any) -> Any:
        if tensor.is_complex():
            return torch.view_as_real(tensor.data)
        return tensor.data.view(getattr(torch, _CARRIERS[tensor.element_size()]))

    PATCH.fired += 1
    return substitute(invocation, call, same_bytes)


def _reduce(call: Call, invocation: Invocation) -> Iterator[None]:
    yield
    _explain(call, invocation.error)
    if invocation.result is not None:
        _reductions[invocation.result] = call


@PATCH.guard(WAIT)
def wait(invocation: Invocation) -> Iterator[None] | None:
    return None if state.is_in_call else _explain_wait(invocation)


def _explain_wait(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error and invocation["self"] in _reductions:
        _explain(_reductions[invocation["self"]], invocation.error)


def _explain(call: Call, error: BaseException | None) -> None:
    if isinstance(error, Exception) and _LACKS.search(str(error)) and "pghardening[" not in str(error):
        view = call.views[0]
        if call.op == "AVG":
            fix = "reduce with SUM, and divide by the group's size."
        elif call.op.startswith("B"):
            fix = "use bitwise ops on uint8, int32 or int64 tensors, and on Gloo only."
        else:
            wider = "float32" if view.dtype.is_floating_point else "int64"
            fix = f"reduce a copy in {wider}, with SUM, PRODUCT, MIN or MAX."
        PATCH.replace(error, f"{call.where}: {call.backend} can't reduce {view.dtype_name} with {call.op}", fix)
