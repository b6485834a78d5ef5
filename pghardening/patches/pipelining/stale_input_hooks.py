from __future__ import annotations

from functools import partial
from typing import Any, Iterable
from weakref import WeakSet

from ...core.guards import Invocation
from ...core.patch import Harm, NotNeeded, Patch, Target
from ...core.upstream import dist, torch
from ._stages import STAGE, toy_pipeline

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A hook that a pipeline stage's forward registers on its input runs twice in the second step, "
    "three times in the third, and so on.",
    cause="The stage is handed the same receive buffer on every step, and the hooks stay on it.",
    remedy="Starts each step with a new tensor, on the same memory, for each buffer that has hooks.",
    affected="torch 2.4 and 2.13. Fixed in 2.16.",
    link="https://github.com/pytorch/pytorch/issues/185331",
)

_changing: WeakSet[Any] = WeakSet()  # stages whose hooks change the gradient, and don't only look at it


@PATCH.probe
def probe(module: Any) -> None:
    if hasattr(module._RecvInfo, "take_buffer"):
        raise NotNeeded("this release receives into a new tensor each time")


def _hooked(stage: Any, receives: Iterable[Any]) -> list[Any]:
    """What a stage on the same rank hands over is new each time."""
    return [
        each
        for each in receives
        if getattr(each, "buffer", None) is not None
        and (each.buffer._backward_hooks or each.buffer._post_accumulate_grad_hooks)
        and stage.stage_index_to_group_rank[each.source] != stage.group_rank
    ]


@PATCH.guard(Target(STAGE, "_PipelineStageBase.clear_runtime_states", "self"))
def drop_the_hooks(invocation: Invocation) -> None:
    stage = invocation["self"]
    for receives in stage.args_recv_info.values():
        for each in _hooked(stage, receives):
            PATCH.fired += 1
            each.buffer = each.buffer.detach().requires_grad_(each.buffer.requires_grad)
    if stage in _changing and stage.has_backward:
        PATCH.announce(
            f"on rank {dist.get_rank()}, the hooks that stage {stage.stage_index} put on its input in earlier steps "
            "no longer change this step's gradient, as they would in PyTorch."
        )


@PATCH.guard(Target(STAGE, "_PipelineStageBase.backward_one_chunk", "self bwd_chunk_id"))
def watch_the_hooks(invocation: Invocation) -> None:
    stage = invocation["self"]
    for each in _hooked(stage, stage.args_recv_info.get(invocation["bwd_chunk_id"], ())):
        hooks = each.buffer._backward_hooks or {}
        hooks.update({key: partial(_run, stage, hook) for key, hook in hooks.items()})


def _run(stage: Any, hook: Any, gradient: Any) -> Any:
    result = hook(gradient)
    if result is not None and result is not gradient:
        _changing.add(stage)
    return result


@PATCH.reproduction
def reproduce(rank: int) -> None:
    calls: list[Any] = []

    def register(module: Any, inputs: Any) -> None:
        if inputs[0].requires_grad:
            inputs[0].register_hook(calls.append)

    layer = torch.nn.Linear(1, 1)
    layer.register_forward_pre_hook(register)
    step = toy_pipeline(rank, layer)
    step()
    calls.clear()
    step()
    assert len(calls) == 2 * rank, f"the hook ran {len(calls)} times for the 2 microbatches of the second step"
