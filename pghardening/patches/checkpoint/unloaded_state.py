from __future__ import annotations

import sys
from functools import partial
from typing import Any, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch
from ...core.upstream import torch
from . import _optimizers as optimizers
from . import _toy as toy
from . import _upstream as upstream
from . import full_optimizer_state

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A resume silently loses saved optimizer state: if gradients are present, if only some parameters have "
    "stepped, if a parameter is frozen just then, or if `dcp.load` is given the fresh optimizer itself.",
    cause="`dcp.load` reads only the state that the optimizer already has, and `set_state_dict` drops a frozen "
    "parameter's.",
    remedy="Loads the state that the checkpoint has for each of the optimizer's parameters. Keys that the job took out "
    "of the dict stay out.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/192202",
)
PATCH.probe(upstream.probe)
PATCH.guard(upstream.GET)(optimizers.remember)


@PATCH.guard(upstream.LOAD)
def remember_bare_optimizers(invocation: Invocation) -> Iterator[None]:
    """Their own state_dict() numbers the parameters."""
    given = invocation["state_dict"]
    values = given.values() if isinstance(given, dict) else ()
    bare = [each for each in values if getattr(type(each), "state_dict", None) is torch.optim.Optimizer.state_dict]
    bare = [each for each in bare if "state_dict" not in vars(each)]
    for optimizer in bare:
        optimizers.asked[optimizer] = optimizers.Asked([[at] for at in range(len(upstream.parameters(optimizer)))])
    yield
    for optimizer in bare:
        optimizers.asked.pop(optimizer, None)


@PATCH.guard(upstream.SET_UP_LOAD)
def make_room(invocation: Invocation) -> None:
    for template in optimizers.templates(invocation):
        if not full_optimizer_state.can_grow(template):
            continue
        saved, grown = template.saved_state, []
        for parameter, name in template.members:
            has = set(map(str, template.optimizer.state.get(parameter, ())))
            keys = [key for key in saved.get(str(name), ()) if key[len(f"state.{name}.") :].split(".")[0] not in has]
            if keys and all(_fits(template, parameter, name, template.saved[key][1]) for key in keys):
                _add(template, parameter, name, keys)
                grown.append((parameter, name))
        _report(template.optimizer, grown)


def _fits(template: optimizers.Template, parameter: Any, name: Any, stored: Any) -> bool:
    size = getattr(stored, "size", None)
    if size is None:  # upstream would put it under the parameter's number as a string
        return isinstance(name, str)
    if not size or size == parameter.shape:
        return True
    is_factor = len(size) == parameter.dim() and all(part in (1, whole) for part, whole in zip(size, parameter.shape))
    return not upstream.is_dtensor(parameter) and (is_factor or isinstance(template.optimizer, torch.optim.LBFGS))


def _add(template: optimizers.Template, parameter: Any, name: Any, keys: list[str]) -> None:
    if not template.is_flat:  # a copy: the entry is the optimizer's own
        entry = template.node["state"][name] = dict(template.node["state"].get(name, {}))
    for key in keys:
        path, stored = template.saved[key]
        value = _blank(template.asked, parameter, stored) if hasattr(stored, "size") else None
        if template.is_flat:
            template.node[key] = value
        else:
            sys.modules[upstream.PLANNERS].set_element(entry, path[2:], value)


def _blank(asked: optimizers.Asked, parameter: Any, stored: Any) -> Any:
    dtype = stored.properties.dtype
    if stored.size and stored.size == parameter.shape and not asked.is_full:
        blank = torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
        return blank.to("cpu") if asked.on_cpu else blank
    return torch.zeros(stored.size, dtype=dtype, device="cpu")


@PATCH.guard(upstream.SPLIT, upstream.UNFLATTEN)
def keep_state(invocation: Invocation) -> Iterator[None]:
    optimizer, info = invocation["optim"], invocation["info"]
    given = invocation["optim_state_dict"] or invocation["state_dict"]
    yield
    if invocation.error or invocation.result is given:
        return
    if info.full_state_dict and not full_optimizer_state.is_completing():
        return  # nothing would shard it, or give it to the other ranks
    members, state, kept = optimizers.listed_members(optimizer, given, info), invocation.result["state"], []
    flat = {} if "state" in given else optimizers.keys_by_name(given, (name for _, name in members))
    for parameter, name in members:
        entry = dict(given.get("state", {}).get(name, {}))
        for key in flat.get(name, ()):
            sys.modules[upstream.PLANNERS].set_element(entry, key[len(f"state.{name}.") :].split("."), given[key])
        if entry.keys() - state.get(name, {}).keys():
            state[name] = {**entry, **state.get(name, {})}
            kept.append((parameter, name))
    _report(optimizer, kept)


def _report(optimizer: Any, members: list[tuple[Any, Any]]) -> None:
    if members and not _announce(members, optimizer):
        upstream.StepHook(PATCH, optimizer, partial(_announce, members))


def _announce(members: list[tuple[Any, Any]], optimizer: Any) -> bool:
    """A frozen parameter's state changes nothing until it thaws."""
    names = [name for parameter, name in members if parameter.requires_grad]
    if names:
        PATCH.announce(
            f"on rank {upstream.rank()}, {type(optimizer).__name__} got the saved state of the parameters "
            f"{text.listing(names)}. Unpatched, the resume drops it and they start afresh."
        )
    return bool(names)


@PATCH.reproduction
def reproduce(rank: int) -> None:
    old, new = toy.fresh(), toy.fresh()
    toy.train(*old)
    new[0]["expert"].requires_grad_(False)
    toy.resume(old, new)
    new[0].requires_grad_(True)
    got, want = toy.train(*new), toy.train(*old)
    assert got == want, f"the resumed run trained to {got}, the unbroken one to {want}"
