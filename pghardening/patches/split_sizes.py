from __future__ import annotations

from typing import Sequence

from .. import text
from ..calls.call import Call, Operand
from ..calls.groups import KNOWN_BACKENDS
from ..patch import Patch
from ..upstream import dist, torch

PATCH = Patch(
    __name__,
    symptom="Splits that don't fit their tensor cut rows in half, abort the process, or fail without a number.",
    cause="Backends check split sizes in part, and on a thread that no longer knows the arguments' names.",
    remedy="Refuses splits with the wrong count or sum, negative ones, rows that don't divide among the ranks, "
    "and lists or buffers that don't hold one part for each rank.",
    affected="Every torch release, on Gloo and NCCL.",
    link="https://github.com/pytorch/pytorch/blob/main/torch/csrc/distributed/c10d/Utils.hpp",
)

_ONE_PART_A_RANK = ("all_gather", "gather", "scatter", "reduce_scatter", "all_to_all")
_ONE_BUFFER = ("all_gather_single", "gather_single", "reduce_scatter_single")


@PATCH.check
def check(call: Call) -> None:
    if call.backend not in KNOWN_BACKENDS or call.outer:
        return
    if call.kind == "all_to_all_single" and len(call.views) == 2:
        _check_splits(call, call.input, call.send_splits)
        _check_splits(call, call.output, call.receive_splits)
        _check_own_share(call)
    elif call.kind in _ONE_PART_A_RANK:
        for operand in (call.input, call.output):
            if operand.is_list and len(operand.views) != call.group.size:
                problem = f"`{operand.name}` holds {text.count(len(operand.views), 'tensor')}"
                _refuse(call, f"{problem}, but {_ranks(call)}", "pass one tensor for each rank of the group.")
    elif call.kind in _ONE_BUFFER and len(call.views) == 2:
        part, whole = (call.output, call.input) if call.op else (call.input, call.output)
        if whole.views[0].numel != part.views[0].numel * call.group.size:
            _refuse(
                call,
                f"`{whole.name}` is {whole.views[0]}, but `{part.name}` is {part.views[0]} and {_ranks(call)}",
                f"give `{whole.name}` {part.views[0].numel * call.group.size} elements.",
            )


def _check_splits(call: Call, operand: Operand, splits: Sequence[int] | None) -> None:
    view, size = operand.views[0], call.group.size
    if not view.shape:
        return
    rows, argument = view.shape[0], f"{operand.name}_split_sizes"
    if not splits:
        if rows % size:
            problem = f"the {rows} rows of `{operand.name}` don't divide evenly: {_ranks(call)}"
            _refuse(call, problem, f"pad the rows to a multiple of {size}, or pass {argument}.")
        return
    if len(splits) != size:
        problem = f"has {text.count(len(splits), 'size')}, but {_ranks(call)}"
    elif min(splits) < 0:
        problem = f"holds a negative size, {min(splits)}"
    elif sum(splits) != rows:
        problem = f"adds up to {sum(splits)}, but `{operand.name}` has {rows} rows"
    else:
        return
    fix = f"give one size for each rank, none negative, that add up to the rows of `{operand.name}`."
    _refuse(call, f"{argument}={text.listing(splits)} {problem}", fix)


def _check_own_share(call: Call) -> None:
    sent, expected = call.shares(only=call.group.index)
    if sent and expected and sent != expected:
        _refuse(
            call,
            f"by the split sizes this rank sends itself {text.count(sent[0], 'element')}, but expects {expected[0]}",
            f"make input_split_sizes[{call.group.index}] and output_split_sizes[{call.group.index}] agree.",
        )


def _ranks(call: Call) -> str:
    return f"{call.group.label} has {text.count(call.group.size, 'rank')}"


def _refuse(call: Call, problem: str, fix: str) -> None:
    # Upstream's class depends on the release and the backend.
    PATCH.refuse(f"{call.where}: {problem}", fix, like=ValueError)


@PATCH.reproduction
def reproduce(rank: int) -> None:
    output = torch.zeros(3, 2)
    dist.all_to_all_single(output, torch.arange(6.0).view(3, 2) + 10 * rank)
    raise AssertionError(f"3 rows were cut in two: {output.tolist()}")
