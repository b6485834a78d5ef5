from __future__ import annotations

from typing import Any, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch
from . import _optimizers as optimizers
from . import _toy as toy
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    harm=Harm.ERROR,
    symptom='A checkpoint won\'t load ("Missing key ... step") if a parameter had no gradient before it was saved, '
    "or if one of several optimizers keeps no state.",
    cause="The load and `set_state_dict` expect saved state for every parameter, and take a dict without any for one "
    "that needs no splitting.",
    remedy="A parameter that the saved optimizer lists without state resumes without state. Where a job hands in a "
    "flattened dict that lacks some, the error names the parameter.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/192202",
)
PATCH.probe(upstream.probe)
PATCH.guard(upstream.GET)(optimizers.remember)


@PATCH.guard(upstream.SET_UP_LOAD)
def ask_for_less(invocation: Invocation) -> None:
    for template in optimizers.templates(invocation):
        saved, node = template.saved_state, template.node
        names = [name for _, name in template.members if isinstance(name, str) and name not in saved]
        template.asked.stateless = set(names)
        if invocation["self"].allow_partial_load:  # the job keeps what it has
            continue
        if template.is_flat:
            dropped = optimizers.keys_by_name(node, names)
            for key in (key for keys in dropped.values() for key in keys):
                del node[key]
        else:
            dropped = {name: [] for name in names if node["state"].pop(name, None)}
        if dropped:
            PATCH.announce(
                f"the checkpoint has no optimizer state for {text.listing(list(dropped))}, as for parameters that had "
                f"no gradient yet. Rank {upstream.rank()} loads none for them; unpatched, the load fails."
            )


def _may_lack_state(optimizer: Any, name: str) -> bool:
    """Any other gap is for the option `strict` to judge."""
    last = optimizers.asked.get(optimizer)
    return not any(optimizer.state.values()) or (last is not None and name in last.stateless)


@PATCH.guard(upstream.SPLIT)
def split_without_state(invocation: Invocation) -> Iterator[None]:
    optimizer, given, info = invocation["optim"], invocation["optim_state_dict"], invocation["info"]
    members, state = optimizers.listed_members(optimizer, given, info), given["state"]
    if not state and len(members) != len(upstream.parameters(optimizer)):
        return  # upstream goes by position
    blank = [name for _, name in members if name not in state and (not state or _may_lack_state(optimizer, name))]
    if not blank or (not state and len(given["param_groups"]) == len(optimizer.param_groups)):
        return
    invocation["optim_state_dict"] = {**given, "state": {**state, **{name: {} for name in blank}}}
    yield
    _drop(invocation, blank)


@PATCH.guard(upstream.UNFLATTEN)
def unflatten_without_state(invocation: Invocation) -> Iterator[None]:
    optimizer, given, info = invocation["optim"], invocation["state_dict"], invocation["info"]
    members = optimizers.listed_members(optimizer, given, info)
    saved = optimizers.keys_by_name(given, (name for _, name in members))
    blank = {name: each for each, name in members if name not in saved and each.requires_grad}
    missing = [name for name in blank if optimizer.state.get(blank[name]) and not _may_lack_state(optimizer, name)]
    if missing and info.strict:
        PATCH.refuse(
            f"Missing optimizer state for parameter {', '.join(map(repr, missing[:8]))} in the flattened dict that "
            f"rank {upstream.rank()} gave to set_state_dict",
            "if it had no gradient before the save, pass StateDictOptions(strict=False).",
        )
    # Upstream looks up whatever the optimizer has now.
    hidden = {each: optimizer.state.pop(each) for each in blank.values() if each in optimizer.state}
    yield
    optimizer.state.update(hidden)
    _drop(invocation, list(blank) if hidden else [])


def _drop(invocation: Invocation, names: list[str]) -> None:
    if names and not invocation.error:
        PATCH.fired += 1
        for name in names:
            invocation.result["state"].pop(name, None)


@PATCH.reproduction
def reproduce(rank: int) -> None:
    old, new = toy.fresh(), toy.fresh()
    toy.train(*old, "trunk")
    toy.resume(old, new)
    got, want = toy.train(*new), toy.train(*old)
    assert got == want, f"the resumed run trained to {got}, the unbroken one to {want}"
