"""Targets for the autograd functions of torch.distributed.nn.functional. Each function's backward applies another."""

from __future__ import annotations

from ...core.patch import Target

MODULE = "torch.distributed.nn.functional"

_PARAMETERS = {
    "_Broadcast": "ctx src group tensor",
    "_Gather": "ctx dst group tensor",
    "_Scatter": "ctx src group",
    "_Reduce": "ctx src op group tensor",
    "_Reduce_Scatter": "ctx op group tensor",
    "_AllGather": "ctx group tensor",
    "_AllGatherBase": "ctx output_tensor input_tensor group",
    "_AlltoAll": "ctx group",
    "_AllReduce": "ctx op group tensor",
}
_AFTER_TORCH_1_10 = ("_Reduce_Scatter", "_AllGatherBase")


def forward(name: str) -> Target:
    return Target(MODULE, f"{name}.forward", _PARAMETERS[name], optional=name in _AFTER_TORCH_1_10)


def backward(name: str) -> Target:
    return Target(MODULE, f"{name}.backward", "ctx", optional=name in _AFTER_TORCH_1_10)
