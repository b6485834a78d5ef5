"""What the patches of torch.distributed.pipelining share."""

from __future__ import annotations

from typing import Any

from ...core.patch import Target
from .._tensors import fsdp_parameter_groups

STAGE = "torch.distributed.pipelining.stage"
SCHEDULES = "torch.distributed.pipelining.schedules"

# Every schedule inherits one of these, and eval() calls it too.
STEPS = (
    Target(SCHEDULES, "PipelineScheduleSingle.step", "self"),
    Target(SCHEDULES, "PipelineScheduleMulti.step", "self"),
)


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def sharded_parameters(root: Any) -> list[Any]:
    """Returns FSDP2's sharded parameters, which hold the gradients but are not in parameters() while unsharded."""
    modules = (module for module in root.modules() if hasattr(module, "_get_fsdp_state"))
    return [
        each.sharded_param
        for module in modules
        for group in fsdp_parameter_groups(module)
        for each in group.fsdp_params
    ]
