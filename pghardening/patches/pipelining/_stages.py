"""What the patches of torch.distributed.pipelining share."""

from __future__ import annotations

from typing import Any

from ...core.modules import fsdp_parameter_groups, modules_in
from ...core.patch import Target

STAGE = "torch.distributed.pipelining.stage"
SCHEDULES = "torch.distributed.pipelining.schedules"

# Every schedule inherits one of these, and eval() calls it too.
STEPS = (
    Target(SCHEDULES, "PipelineScheduleSingle.step", "self"),
    Target(SCHEDULES, "PipelineScheduleMulti.step", "self"),
)


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def fsdp_parameters(root: Any) -> list[Any]:
    """Returns FSDP2's records of parameters. Their `sharded_param` has the gradient, and is hidden while unsharded."""
    groups = (group for module in modules_in(root) for group in fsdp_parameter_groups(module))
    return [each for group in groups for each in group.fsdp_params]
