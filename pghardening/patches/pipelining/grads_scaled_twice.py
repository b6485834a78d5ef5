from __future__ import annotations

from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.modules import named_tensors
from ...core.patch import Harm, Kind, NotNeeded, Patch, Target
from ...core.tensors import any_nonzero
from ...core.upstream import own_rank
from ...steps import optimizers as steps
from ._stages import SCHEDULES, STAGE, STEPS, fsdp_parameters, stages_of

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    bug="A pipeline shrinks gradients that are accumulated over several steps.",
    symptom="Gradients that are accumulated over several steps of a pipeline schedule come out too small.",
    cause="With `scale_grads`, the default, each stage divides the whole of `.grad` by the number of microbatches. "
    "That takes in earlier steps, a weight that another stage has divided, and `eval()`.",
    remedy="Warns when gradients are divided once more. It changes nothing, since a job may make up for that itself, "
    "and is silent if the job has changed the gradients in between.",
    affected="torch 2.7 to 2.16. Earlier releases do not scale.",
    link="https://github.com/pytorch/torchtitan/issues/1733",
)

_FIX = "make the schedule with `scale_grads=False`, and divide the loss by the number of microbatches in `loss_fn`."
_MOST_LOOKS = 3  # how many times a module's gradient values may be read, since each read is a host sync


class _Division:
    """What the latest training step has done to a module's gradients."""

    def __init__(self) -> None:
        # Whether another division would be one too many. False if the gradients were left undivided for a later step,
        # or if an optimizer has applied them.
        self.is_due = True
        self.versions: dict[str, tuple[int, int]] = {}  # by parameter: its gradient's id and version after the step
        self.in_eval = 0  # the factor by which eval() has divided the gradients since that step
        self.looks = 0


class _State:
    def __init__(self) -> None:
        self.divisions: IdentityMap[_Division] = IdentityMap()  # by module
        self.divided: set[int] | None = None  # during a step: ids of the parameters whose gradients it has divided


state = PATCH.keeps(_State)


@PATCH.probe
def probe(module: Any) -> None:
    if not hasattr(module._PipelineStageBase, "scale_grads"):
        raise NotNeeded("this release does not scale gradients")


def _with_gradients(module: Any) -> dict[str, Any]:
    shards = {f"shard {at}": each.sharded_param for at, each in enumerate(fsdp_parameters(module))}
    named = {**dict(named_tensors(module)), **shards}
    return {name: each for name, each in named.items() if each.is_leaf and each.grad is not None}


def _version(parameter: Any) -> tuple[int, int]:
    return id(parameter.grad), parameter.grad._version


def _hold_values(division: _Division, parameters: list[Any]) -> bool:
    if not parameters or division.looks >= _MOST_LOOKS:
        return False
    division.looks += 1
    return any(any_nonzero([each.grad for each in parameters]))


@PATCH.guard(*STEPS)
def look_for_earlier_gradients(invocation: Invocation) -> Iterator[None]:
    schedule = invocation["self"]
    count = schedule._n_microbatches if schedule.scale_grads else 1
    for stage in stages_of(schedule) if schedule._has_backward else ():
        is_new = stage.submod not in state.divisions
        division = state.divisions.setdefault(stage.submod, _Division())
        # A subclass may never divide.
        is_known = not is_new or (type(schedule).__module__, type(stage).__module__) == (SCHEDULES, STAGE)
        if count > 1 and is_known and division.is_due:
            # Skip gradients whose version has changed: the job has zeroed them, or made up for the division itself.
            found = _with_gradients(stage.submod)
            earlier = [each for name, each in found.items() if division.versions.get(name) in (None, _version(each))]
            if _hold_values(division, earlier):
                _warn("the gradients from before this step", count)
        division.is_due = False
        division.in_eval = 0
    state.divided = set()
    yield
    state.divided = None


@PATCH.guard(Target(STAGE, "_PipelineStageBase.scale_grads", "self grad_scale_factor"))
def note_the_division(invocation: Invocation) -> Iterator[None]:
    stage = invocation["self"]
    count = invocation["grad_scale_factor"]
    division = state.divisions.get(stage.submod)
    if state.divided is None or not division or count == 1:  # the job's own call, or no division
        return
    parameters = _with_gradients(stage.submod)
    is_untouched = all(division.versions.get(name) == _version(each) for name, each in parameters.items())
    yield
    if stage.has_backward or is_untouched:
        division.versions = {name: _version(each) for name, each in parameters.items()}
    if not stage.has_backward:
        division.in_eval = count if is_untouched else 0
        return
    division.is_due = True
    is_shared = not state.divided.isdisjoint(map(id, parameters.values()))
    state.divided.update(map(id, parameters.values()))
    if is_shared:
        _warn("the gradients of weights that two stages share", count)


@PATCH.on(steps.BEFORE_STEP)
def note_that_they_are_applied(optimizer: Any) -> None:
    for module, division in state.divisions.items():
        division.is_due = False
        if not division.in_eval or steps.thread.has_closure:  # which makes the gradients anew
            continue
        stepping = set(map(id, steps.parameters(optimizer)))
        found = {name: each for name, each in _with_gradients(module).items() if id(each) in stepping}
        divided = [each for name, each in found.items() if division.versions.get(name) == _version(each)]
        if _hold_values(division, divided):
            _warn("in eval() the gradients that the optimizer was yet to use", division.in_eval)


@PATCH.on(steps.AFTER_STEP)
def note_that_a_closures_are_applied(optimizer: Any) -> None:
    for division in state.divisions.values():
        division.is_due = False


def _warn(what: str, count: int) -> None:
    problem = f"on rank {own_rank()}, the pipeline's scale_grads divides {what} by {count} once more"
    PATCH.doubt(f"{problem}. That is harmless if the job makes up for it, or does not apply them", _FIX, what)
