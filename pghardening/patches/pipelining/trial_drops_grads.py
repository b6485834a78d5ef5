from __future__ import annotations

from importlib import import_module
from typing import Any, Iterator
from weakref import WeakSet

from ...core.guards import Invocation
from ...core.patch import Harm, NotNeeded, Patch, Target
from ...core.upstream import dist, torch
from ._stages import SCHEDULES, STEPS, local, sharded_parameters, stages_of, toy_pipeline

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A pipeline stage under `fully_shard` loses its gradients when the schedule switches between `step()` "
    "and `eval()`, or takes its first step.",
    cause="The schedule finds its shapes anew, and then clears all FSDP gradients, not only those of that trial.",
    remedy="Sets the earlier gradients aside during the trial. Those of a module that `eval()` leaves unsharded, as "
    "in torch 2.16, are still dropped, since the module's `zero_grad()` could not clear them.",
    affected="torch 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/blob/main/torch/distributed/pipelining/stage.py",
)

_PARAMETERS = "self stages args kwargs target fwd_initialized bwd_initialized"

_kept_in_eval: WeakSet[Any] = WeakSet()  # stages


@PATCH.probe
def probe(module: Any) -> None:
    if not hasattr(import_module(".stage", module.__package__).PipelineStage, "_post_metadata_inference_cleanup"):
        raise NotNeeded("this release has no such clean-up after its trial")


@PATCH.guard(Target(SCHEDULES, "_PipelineSchedule._initialize_pp_stages", _PARAMETERS))
def set_gradients_aside(invocation: Invocation) -> Iterator[None]:
    if invocation["fwd_initialized"] and invocation["bwd_initialized"] == invocation["self"]._has_backward:
        return
    stages = [stage for stage in invocation["stages"] if hasattr(stage, "_post_metadata_inference_cleanup")]
    kept = [(each, each.grad) for stage in stages for each in _with_gradients(stage, is_reachable=True)]
    if kept and not invocation["self"]._has_backward:
        _kept_in_eval.update(stages)
    for parameter, _ in kept:
        parameter.grad = None
    yield
    for parameter, gradient in kept:
        parameter.grad = gradient
    PATCH.fired += bool(kept)
    # Before a training step they are kept for a reason, but before eval() the optimizer may be done with them.
    if invocation["self"]._has_backward and any(local(gradient).any() for _, gradient in kept):
        PATCH.announce(
            f"on rank {dist.get_rank()}, the FSDP gradients from before this pipeline step are kept. "
            "PyTorch would drop them while it finds the stages' shapes."
        )


@PATCH.guard(*STEPS)
def drop_what_zero_grad_would_miss(invocation: Invocation) -> Iterator[None]:
    yield
    for stage in stages_of(invocation["self"]):
        if stage in _kept_in_eval:
            _kept_in_eval.remove(stage)
            for parameter in _with_gradients(stage, is_reachable=False):
                parameter.grad = None


def _with_gradients(stage: Any, is_reachable: bool) -> list[Any]:
    listed = set(map(id, stage.submod.parameters()))
    return [
        each for each in sharded_parameters(stage) if each.grad is not None and (id(each) in listed) == is_reachable
    ]


@PATCH.reproduction
def reproduce(rank: int) -> None:
    mesh = import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
    layer = import_module("torch.distributed.fsdp").fully_shard(torch.nn.Linear(1, 1), mesh=mesh["dp"])
    layer(torch.ones(1, 1)).sum().backward()
    toy_pipeline(rank, layer)()
    gradient = layer.bias.grad.to_local().item()
    assert not rank or gradient > 1, f"a gradient of 1 from before the first step, and one of 1 in it, gave {gradient}"
