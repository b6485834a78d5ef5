from __future__ import annotations

from typing import Any, Iterator, NamedTuple
from weakref import WeakKeyDictionary

from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import dist, own_rank, torch
from .. import _steps as steps
from . import _templates as templates
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A scheduler made after a resume takes the decayed learning rate for its base, or raises for `initial_lr`.",
    cause="`initial_lr` is saved, but only the settings that the fresh optimizer has are loaded. With "
    "`broadcast_from_rank0`, rank 0 alone gets the others.",
    remedy="Warns if one of torch's schedulers is made after such a resume, and moves the rate before the first step. "
    "It changes nothing, since the job may mean to start a new schedule.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/126881",
)
PATCH.probe(upstream.probe)

_FIX = (
    "to go on with the saved schedule, make the scheduler before `get_state_dict` and the load, and load its state too."
)


class _Resume(NamedTuple):
    """Of an optimizer without `initial_lr`, from a checkpoint with it."""

    own_rates: list[float]
    saved_rates: list[float]
    is_broadcast: bool
    has_scheduler: bool = False


resumes: WeakKeyDictionary[Any, _Resume] = PATCH.keeps(WeakKeyDictionary)  # by optimizer, until its next step


def _rates(groups: Any) -> list[float]:
    """To read a tensor could be a host sync."""
    return [group["lr"] for group in groups if isinstance(group.get("lr"), float)]


def _groups(node: Any) -> list[Any]:
    """A flattened dict gives one for each setting."""
    return node["param_groups"] if "state" in node else [{str(key).rpartition(".")[2]: node[key]} for key in node]


def _note(optimizers: Any, node: Any, is_broadcast: bool = False) -> None:
    for optimizer in optimizers:
        if not any("initial_lr" in group for group in optimizer.param_groups):
            resume = _Resume(_rates(optimizer.param_groups), _rates(_groups(node)), is_broadcast)
            resumes[steps.unwrapped(optimizer)] = resume


@PATCH.on(templates.LOADED)
def note_a_load(load: templates.Load) -> None:
    for template in load.templates:
        if any(
            key.endswith(".initial_lr") and template.prefix + key not in load.planner.state_dict
            for key in template.saved
        ):
            _note({each.optimizer for each in template.members}, template.node)


@PATCH.guard(upstream.SET)
def note_a_given_dict(invocation: Invocation) -> None:
    given = invocation["state_dict"]
    is_broadcast = invocation["info"].broadcast_from_rank0 and dist.get_world_size() > 1
    if (is_broadcast or "state" not in given) and any("initial_lr" in group for group in _groups(given)):
        _note(invocation["optimizers"], given, is_broadcast)


@PATCH.guard(Target("torch.optim.lr_scheduler", "LRScheduler.__init__", "self optimizer last_epoch"))
def check_the_base(invocation: Invocation) -> Iterator[None]:
    given = invocation["optimizer"]
    optimizer = steps.unwrapped(given) if resumes and isinstance(given, torch.optim.Optimizer) else None
    if optimizer is None or optimizer not in resumes or resumes[optimizer].has_scheduler:
        return
    resume, groups = resumes.pop(optimizer), optimizer.param_groups
    rates, has_base = _rates(groups), any("initial_lr" in group for group in groups)
    if resume.is_broadcast and rates and any(group.get("initial_lr", group["lr"]) != group["lr"] for group in groups):
        PATCH.doubt(
            "set_state_dict with broadcast_from_rank0 gave the saved initial_lr to rank 0 alone, so the other ranks' "
            "schedulers take the decayed learning rate for their base",
            _FIX,
        )
    yield
    if isinstance(invocation.error, KeyError) and "initial_lr" in str(invocation.error):
        PATCH.replace(invocation.error, f"the resume on rank {own_rank()} did not load the saved initial_lr", _FIX)
    # Otherwise the rate had not decayed, or the job has chosen the rate or the base itself.
    if not has_base and rates != resume.own_rates and set(rates) <= set(resume.saved_rates):
        resumes[optimizer] = resume._replace(saved_rates=rates, has_scheduler=True)
        _check_the_rate(optimizer)


@PATCH.on(steps.BEFORE_STEP)
def check_a_schedule_that_was_wound_forward(optimizer: Any) -> None:
    if resumes and optimizer in resumes:
        _check_the_rate(optimizer)
        resumes.pop(optimizer, None)


def _check_the_rate(optimizer: Any) -> None:
    resume = resumes[optimizer]
    moved = [pair for pair in zip(resume.saved_rates, _rates(optimizer.param_groups)) if pair[0] != pair[1]]
    if resume.has_scheduler and moved:
        del resumes[optimizer]
        PATCH.doubt(
            f"on rank {own_rank()}, a scheduler made after the resume has taken the saved learning rate "
            f"{moved[0][0]:g} for its base, and moved it to {moved[0][1]:g}. The saved initial_lr was not loaded",
            f"{_FIX} To start a new one from this rate, first set `group['initial_lr'] = group['lr']` in each group.",
        )
