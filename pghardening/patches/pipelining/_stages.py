"""What the patches of torch.distributed.pipelining share."""

from __future__ import annotations

from typing import Any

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


def sharded_parameters(root: Any) -> list[Any]:
    """FSDP2 keeps the gradients on these, and hides them from parameters() while a module is unsharded."""
    states = [module._get_fsdp_state() for module in root.modules() if hasattr(module, "_get_fsdp_state")]
    groups = [
        group
        for state in states
        for group in (state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
    ]
    return [each.sharded_param for group in groups if group for each in group.fsdp_params]
