from __future__ import annotations

from typing import Any, Iterable, Iterator
from weakref import WeakKeyDictionary

from ...core.guards import Invocation
from ...core.patch import Harm, NotNeeded, Patch, Target
from ...core.upstream import dist, torch
from ._stages import SCHEDULES, STAGE, STEPS, local, sharded_parameters, stages_of, toy_pipeline

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="Gradients that are accumulated over several steps of a pipeline schedule come out too small.",
    cause="With `scale_grads`, the default, each stage divides the whole of `.grad` by the number of microbatches. "
    "That takes in earlier steps, a weight that another stage has divided, and on some releases `eval()`.",
    remedy="Divides each step's share once, by multiplying what is in `.grad` beforehand. Gradients that a step "
    "left unscaled, as with `scale_grads=False`, are still divided by the step that scales.",
    affected="torch 2.13 and 2.16. torch 2.4 does not scale.",
    link="https://github.com/pytorch/torchtitan/issues/1733",
)

# By module: the stamp of its gradients after the last division, or None if a step has left them undivided.
_divided: WeakKeyDictionary[Any, list[tuple[int, int]] | None] = WeakKeyDictionary()
# By stage in a step: the step's stages that have yet to divide.
_waiting: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


@PATCH.probe
def probe(module: Any) -> None:
    if not hasattr(module._PipelineStageBase, "scale_grads"):
        raise NotNeeded("this release does not scale gradients")


@PATCH.guard(*STEPS)
def protect_earlier_gradients(invocation: Invocation) -> Iterator[None]:
    schedule = invocation["self"]
    stages, count = stages_of(schedule), schedule._n_microbatches
    is_scaling = schedule._has_backward and schedule.scale_grads and count > 1
    protected = [stage for stage in stages if is_scaling and _will_divide_again(schedule, stage)]
    if any(map(_holds_gradients, protected)):
        _announce("the gradients from before this step", count)
    _multiply(_gradients(protected).values(), count)
    if schedule._has_backward:
        _divided.update({stage.submod: [] if schedule.scale_grads and count == 1 else None for stage in stages})
    waiting = list(stages)
    _waiting.update(dict.fromkeys(stages, waiting))
    yield
    for stage in stages:
        del _waiting[stage]
    if invocation.error:  # the job may go on with the gradients that it had
        undone = [stage for stage in protected if stage in waiting]
        _multiply(_gradients(undone).values(), 1 / count)
        _divided.update({stage.submod: [] for stage in undone})


@PATCH.guard(Target(STAGE, "_PipelineStageBase.scale_grads", "self grad_scale_factor"))
def divide_once(invocation: Invocation) -> Iterator[None]:
    stage, count = invocation["self"], invocation["grad_scale_factor"]
    waiting = _waiting.get(stage, [])
    if stage not in waiting or count == 1:  # the job's own call, or no division
        return
    if not stage.has_backward:  # in silence, since the optimizer is usually done with these gradients
        invocation["grad_scale_factor"] = 1
        return
    waiting.remove(stage)
    own = _gradients([stage])
    shared = [gradient for key, gradient in _gradients(waiting).items() if key in own]
    if shared:
        _announce("the gradients of weights that two stages share", count)
        _multiply(shared, count)
    yield
    _divided[stage.submod] = _stamp(own)


def _will_divide_again(schedule: Any, stage: Any) -> bool:
    if stage.submod in _divided:
        return _divided[stage.submod] is not None
    return (type(schedule).__module__, type(stage).__module__) == (SCHEDULES, STAGE)  # a subclass may never divide


def _gradients(stages: list[Any]) -> dict[int, Any]:
    parameters = [each for stage in stages for each in (*stage.submod.parameters(), *sharded_parameters(stage))]
    return {id(each): each.grad for each in parameters if each.grad is not None}


def _multiply(gradients: Iterable[Any], factor: float) -> None:
    with torch.no_grad():
        for gradient in gradients:
            local(gradient).mul_(factor)


def _stamp(gradients: dict[int, Any]) -> list[tuple[int, int]]:
    return [(id(each), each._version) for each in gradients.values()]


def _holds_gradients(stage: Any) -> bool:
    """False after zero_grad(set_to_none=False). To read values on a GPU would be a host sync."""
    gradients = _gradients([stage])
    parts = [local(each) for each in gradients.values()]
    if all(each.is_cpu and not each.is_sparse for each in parts):
        return any(each.any() for each in parts)
    return _divided.get(stage.submod) == _stamp(gradients)


def _announce(what: str, count: int) -> None:
    PATCH.announce(
        f"on rank {dist.get_rank()}, the pipeline's scale_grads no longer divides {what} by {count} once more, "
        "as PyTorch would."
    )


@PATCH.reproduction
def reproduce(rank: int) -> None:
    layer = torch.nn.Linear(1, 1)
    step = toy_pipeline(rank, layer)
    step()
    step()
    assert not rank or layer.bias.grad.item() == 2, f"two gradients of 1 added up to {layer.bias.grad.item()}"
