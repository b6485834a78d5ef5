from __future__ import annotations

from functools import partial
from typing import Any, Iterator

from ...calls.call import Call
from ...calls.dispatch import checks
from ...calls.standins import is_inference, outside_inference_mode, substitute
from ...calls.views import View, repeats_memory
from ...core.guards import Invocation
from ...core.patch import Guard, Harm, Kind, Patch, Phase
from ...core.upstream import torch, torch_release

PATCH = Patch(
    __name__,
    kind=Kind.REPAIR,
    harm=Harm.WRONG,
    bug="Gloo gives wrong numbers for a view, such as a matrix's column.",
    symptom="`all_reduce(matrix[:, 0])` on Gloo returns wrong numbers and overwrites the next column.",
    cause="For most calls Gloo takes a tensor's first address and its number of elements, and ignores its strides.",
    remedy="Gives Gloo a packed copy of such a view, and copies the result back. What Gloo gets right, such as "
    "a tensor that is transposed on every rank, is not copied.",
    affected="Every torch release, on Gloo. NCCL refuses such views by itself.",
    link="https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/ProcessGroupGloo.cpp",
    phase=Phase.COPY,
)


def _misread(call: Call) -> set[tuple[str, int]]:
    """Returns the tensors that Gloo would get wrong, each as (argument name, index in that argument)."""
    kind = call.kind
    source = call.input
    target = call.output
    lead = (target.views or source.views)[0]

    def is_wrong(view: View, is_output: bool) -> bool:
        if kind in ("broadcast", "all_reduce", "reduce"):
            return not view.is_dense
        if kind in ("send", "recv"):
            return not view.is_contiguous
        if kind in ("scatter", "reduce_scatter"):  # every part travels in the order of the output
            if is_output:
                return not view.is_dense
            is_packed = view.is_contiguous or view.is_dense or kind == "reduce_scatter"  # which clones its inputs
            return not is_packed or view.order != _order_after(lead)
        if kind == "reduce_scatter_single":  # Gloo clones the input, which keeps even a strided view's order
            return not is_output and not view.is_dense and view.order != tuple(sorted(view.order))
        if kind == "all_to_all_single":
            return not view.is_contiguous and not _rows_are_alike(call.views)
        return kind == "gather" and not is_output and not view.is_contiguous and torch_release() < (2, 10)

    return {
        (operand.name, index)
        for operand in (source, target)
        for index, view in enumerate(operand.views)
        if is_wrong(view, operand is target)
    }


def _order_after(view: View) -> tuple[int, ...]:
    return view.order if view.is_dense else tuple(sorted(view.order))


def _rows_are_alike(views: list[View]) -> bool:
    """Returns whether all the views are channels-last, the only non-contiguous layout that all_to_all_single takes."""
    return all(
        len(view.shape) in (4, 5) and view._replace(shape=_last(view.shape), strides=_last(view.strides)).is_contiguous
        for view in views
    )


def _last(values: Any) -> tuple[int, ...]:
    return (values[0], *values[2:], values[1])


@checks(PATCH)
def check(call: Call) -> Guard | None:
    if call.backend != "gloo" or all(view.is_contiguous or view.strides is None for view in call.views):
        return None
    if any(repeats_memory(view.shape, view.strides or ()) for view in call.output.views):
        return None  # no result could be right: see the patch `overlap`
    return partial(_pack, call, _misread(call))


def _pack(call: Call, misread: set[tuple[str, int]], invocation: Invocation) -> Iterator[None] | None:
    if call.kind == "all_to_all_single":  # an empty input or output fits any memory order
        sides = [each.views[0] for each in (call.input, call.output) if invocation[each.name].numel()]
        if _rows_are_alike(sides):
            return None
    output = invocation[call.output.name] if call.kind in ("scatter", "reduce_scatter") else None

    # For send, recv and all_to_all_single Gloo would raise. For the others it would be silently wrong.
    if misread and call.group.size > 1 and call.kind not in ("send", "recv", "all_to_all_single"):
        view = min(misread)[0]
        problem = (
            f"{call.where}: Gloo is known to ignore the strides of a view like `{view}`, and to give wrong numbers"
        )
        if not PATCH.repair(problem, "sends such views as packed copies"):
            return None

    def stand_in(name: str, index: int, tensor: Any) -> Any:
        is_output = name == call.output.name and name != call.input.name and not tensor.is_contiguous()
        # Gloo fills the other outputs with copy_() on its own thread. That fails for inference tensors, and for leaves
        # that require grad and their views.
        if (name, index) in misread or (is_output and is_inference(tensor) and not _may_fill_inference_tensors()):
            PATCH.fired += 1
            with outside_inference_mode():
                if output is not None and output.shape == tensor.shape and call.output.views[0].is_dense:
                    return torch.empty_like(output).to(tensor.dtype).copy_(tensor.data)
                return tensor.new_empty(tensor.shape).copy_(tensor.data)
        base = tensor if tensor._base is None else tensor._base
        return tensor.data if is_output and base.is_leaf and base.requires_grad else tensor

    return substitute(invocation, call, stand_in)


def _may_fill_inference_tensors() -> bool:
    return torch_release() >= (2, 13) and bool(torch.is_inference_mode_enabled())
