from __future__ import annotations

import math
from typing import Any, Iterator
from weakref import WeakKeyDictionary, WeakSet

from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import dist, torch
from . import _optimizers as optimizers
from . import _toy as toy
from . import _upstream as upstream
from . import full_optimizer_state

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A scheduler made after a resume takes the decayed learning rate for its base, or raises for `initial_lr`.",
    cause="`initial_lr` and other settings that a group gains later are saved, but only keys that the fresh optimizer "
    "has are loaded.",
    remedy="Loads them. A new scheduler gets the saved base if it goes on with the saved schedule: if it is given "
    "`last_epoch`, or arrives at the saved rate before the optimizer steps. Any other starts as it does unpatched.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/126881",
    order=1,  # after full_optimizer_state
)
PATCH.probe(upstream.probe)
PATCH.guard(upstream.GET)(optimizers.remember)

_SCHEDULERS = "torch.optim.lr_scheduler"
_grown: WeakSet[Any] = WeakSet()
# By optimizer, the `lr` and `initial_lr` of each group as we loaded them; and the same until its next step.
_loaded: WeakKeyDictionary[Any, list[tuple[Any, Any]]] = WeakKeyDictionary()
_resuming: WeakKeyDictionary[Any, list[tuple[Any, Any]]] = WeakKeyDictionary()


@PATCH.guard(upstream.SET_UP_LOAD)
def make_room(invocation: Invocation) -> None:
    for template in optimizers.templates(invocation):
        if not full_optimizer_state.can_grow(template):
            continue
        names = dict(template.members)
        own = {names[each]: group for group in template.optimizer.param_groups for each in group["params"]}
        if template.is_flat:
            groups = {f"param_groups.{name}": group for name, group in own.items()}
        else:
            listed = [group.get("params") or [None] for group in template.node["param_groups"]]
            groups = {f"param_groups.{at}": own[each[0]] for at, each in enumerate(listed) if each[0] in own}
        for key, (path, stored) in template.saved.items():
            prefix, _, setting = key.rpartition(".")
            if prefix in groups and setting not in groups[prefix]:
                size = getattr(stored, "size", None)
                holder = template.node if template.is_flat else template.node["param_groups"][path[1]]
                holder.setdefault(path[-1], None if size is None else torch.zeros(size, dtype=stored.properties.dtype))
                _grown.add(template.optimizer)


@PATCH.guard(upstream.UNFLATTEN)
def keep_settings(invocation: Invocation) -> Iterator[None]:
    if invocation["info"].full_state_dict and not full_optimizer_state.is_completing():
        return
    yield
    saved = optimizers.settings_by_name(invocation["state_dict"])
    for group in invocation.result["param_groups"] if invocation.result else ():
        settings = saved.get(group["params"][0], {}) if group["params"] else {}
        for key in settings.keys() - group.keys():
            group[key] = settings[key]
            _grown.add(invocation["optim"])


@PATCH.guard(upstream.SET)
def note_the_rates(invocation: Invocation) -> Iterator[None]:
    every = invocation["optimizers"]
    unscheduled = [each for each in every if not any("initial_lr" in group for group in each.param_groups)]
    # Then the settings come from rank 0, and every rank must treat them alike.
    is_sent = invocation["info"].broadcast_from_rank0 and full_optimizer_state.is_completing()
    yield
    for optimizer in unscheduled:
        if optimizer in _grown or (is_sent and dist.get_world_size() > 1):
            PATCH.fired += optimizer in _grown
            _grown.discard(optimizer)
            _loaded[optimizer] = [(group.get("lr"), group.get("initial_lr")) for group in optimizer.param_groups]


@PATCH.guard(Target(_SCHEDULERS, "LRScheduler.__init__", "self optimizer last_epoch"))
def start_as_unpatched(invocation: Invocation) -> None:
    """The job may want a new schedule, from the rate that it has now."""
    optimizer = invocation["optimizer"]
    rates = _loaded.pop(optimizer, None) if isinstance(optimizer, torch.optim.Optimizer) else None
    if rates and invocation["last_epoch"] in (None, -1):
        for group, (_, base) in zip(optimizer.param_groups, rates):
            if group.get("initial_lr") is base:
                group.pop("initial_lr", None)
        if all(isinstance(each, float) for pair in rates for each in pair) and any(a != b for a, b in rates):
            _resuming[optimizer] = rates
            upstream.StepHook(PATCH, optimizer, _stop_resuming)


def _stop_resuming(optimizer: Any) -> bool:
    _resuming.pop(optimizer, None)
    return True


@PATCH.guard(Target(_SCHEDULERS, "LRScheduler.step", "self"))
def watch_the_schedule(invocation: Invocation) -> Iterator[None] | None:
    return _go_on(invocation["self"]) if _resuming else None


def _go_on(scheduler: Any) -> Iterator[None]:
    yield
    groups, rates = scheduler.optimizer.param_groups, _resuming.get(scheduler.optimizer)
    if not rates or getattr(scheduler, "base_lrs", None) != [rate for rate, _ in rates]:
        return
    # It has scaled the saved rate by just the factor that led from the saved base to that rate.
    if all(rate and math.isclose(group["lr"] * base, rate**2) for group, (rate, base) in zip(groups, rates)):
        del _resuming[scheduler.optimizer]
        scheduler._last_lr, scheduler.base_lrs = map(list, zip(*rates))
        for group, (rate, base) in zip(groups, rates):
            group.update(lr=rate, initial_lr=base)
        PATCH.announce(
            f"on rank {upstream.rank()}, {type(scheduler).__name__} goes on from the saved initial_lr="
            f"{rates[0][1]:g}. Unpatched, it takes the decayed rate {rates[0][0]:g} for its base."
        )


@PATCH.reproduction
def reproduce(rank: int) -> None:
    old, new = toy.fresh(), toy.fresh()
    torch.optim.lr_scheduler.LambdaLR(old[1], lambda epoch: 0.5)
    toy.resume(old, new)
    torch.optim.lr_scheduler.LambdaLR(new[1], lambda epoch: 0.5)
    rate = new[1].param_groups[0]["lr"]
    assert rate == 0.05, f"the learning rate is {rate} after the resume, and was 0.05"
