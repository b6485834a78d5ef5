"""What the patches of torch.distributed.pipelining share."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ...core.patch import Target
from ...core.upstream import torch

STAGE = "torch.distributed.pipelining.stage"
SCHEDULES = "torch.distributed.pipelining.schedules"

# Every schedule inherits one of these, and eval() calls it too.
STEPS = (
    Target(SCHEDULES, "PipelineScheduleSingle.step", "self"),
    Target(SCHEDULES, "PipelineScheduleMulti.step", "self"),
)


def stages_of(schedule: Any) -> list[Any]:
    return list(schedule._stages) if hasattr(schedule, "_stages") else [schedule._stage]


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def sharded_parameters(stage: Any) -> list[Any]:
    """FSDP2 keeps the gradients on these, and hides them from parameters() while a module is unsharded."""
    states = [module._get_fsdp_state() for module in stage.submod.modules() if hasattr(module, "_get_fsdp_state")]
    groups = [
        group
        for state in states
        for group in (state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group])
    ]
    return [each.sharded_param for group in groups if group for each in group.fsdp_params]


def toy_pipeline(rank: int, module: Any) -> Any:
    """For reproductions: two stages and two microbatches of [2, 1]. Returns the step, which takes a number of rows."""
    pipelining = import_module("torch.distributed.pipelining")
    example = {} if hasattr(pipelining.PipelineStage, "scale_grads") else {"input_args": torch.ones(2, 1)}
    stage = pipelining.PipelineStage(module, rank, 2, torch.device("cpu"), **example)
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=lambda output, target: output.mean())

    def step(rows: int = 4, method: str = "step") -> Any:
        run, batch = getattr(schedule, method), torch.ones(rows, 1)
        return run(target=batch) if rank else run(batch)

    return step
