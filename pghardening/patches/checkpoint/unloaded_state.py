from __future__ import annotations

from collections import defaultdict
from itertools import compress
from typing import Any, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.patch import Harm, Kind, Patch
from ...core.tensors import any_nonzero
from ...core.upstream import dist, own_rank, torch
from ...peers.consent import Consent
from ...steps import optimizers as steps
from .. import _starting_state as starting_state
from . import _templates as templates
from . import _upstream as upstream
from ._templates import Load, Member, Template

PATCH = Patch(
    __name__,
    kind=Kind.REPAIR,
    harm=Harm.WRONG,
    bug="A resume drops saved optimizer state, such as momentum.",
    symptom="A resume silently loses saved optimizer state: if gradients are present, if only some parameters have "
    "stepped, if a parameter is frozen just then, or if `dcp.load` is given the fresh optimizer itself.",
    cause="`dcp.load` reads only the state that the optimizer already has, and `set_state_dict` drops a frozen "
    "parameter's.",
    remedy="For torch's own optimizers, adds the missing entries to the dict from `get_state_dict`, so that the load "
    "fills them. Warns for other optimizers and planners, full state dicts, an optimizer's own `state_dict()` and "
    "FSDP1. A frozen parameter gets no state, and a warning only "
    "if it is trained later. Keys that the job took out of the dict stay out.",
    affected="torch 2.2 to 2.16. The patch needs 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/192202",
)
PATCH.probe(upstream.probe)
_CONSENT = Consent(PATCH)

# By optimizer and position, the names of the frozen parameters whose saved state was dropped.
frozen: IdentityMap[dict[int, Any]] = PATCH.keeps(IdentityMap)


def _can_repair(optimizer: Any) -> bool:
    """Returns whether we know the optimizer's starting state and every rank makes this repair.

    State that only some ranks have would make the replicas diverge, and hang the next gather of a full state dict.
    """
    return starting_state.is_known(optimizer) and _CONSENT.is_given


@PATCH.on(templates.PLANNING)
def make_room(load: Load) -> None:
    for template in load.templates:
        if not load.is_default or not (template.prefix or "state" in template.node):
            continue  # dcp.load hands back no new key at the top level
        lacking: dict[Any, dict[Any, Member]] = defaultdict(dict)
        for member in template.members:
            optimizer = member.optimizer
            offer = member.offer
            parameter = member.parameter
            is_lost = member.saved and not offer.keys and member.is_certain and offer.is_live
            if is_lost and getattr(parameter, "requires_grad", False) and not optimizer.state.get(parameter):
                lacking[optimizer][parameter] = member
        entries = {}
        for optimizer, members in lacking.items():
            made = starting_state.of(optimizer, list(members)) if _can_repair(optimizer) else {}
            entries.update({each: entry for each, entry in made.items() if _fits(load, template, members[each], entry)})
        if template.node.get("state") == {} and not all(each.parameter in entries for each in template.members):
            continue  # set_state_dict accepts a dict without any state, but not one with only a part
        for optimizer, members in lacking.items():
            added = {member.offer.name: entries[each] for each, member in members.items() if each in entries}
            _add(load, template, added)
            _announce(optimizer, list(added))


def _fits(load: Load, template: Template, member: Member, entry: dict[str, Any]) -> bool:
    """Returns whether the checkpoint holds exactly the tensors of this state entry."""
    if entry.keys() != member.saved or not all(torch.is_tensor(each) and not each.is_meta for each in entry.values()):
        return False
    stored = load.planner.metadata.state_dict_metadata
    prefix = f"{template.prefix}state.{member.offer.name}."
    return all(getattr(stored.get(prefix + key), "size", None) == value.shape for key, value in entry.items())


def _add(load: Load, template: Template, entries: dict[str, dict[str, Any]]) -> None:
    flat = {f"state.{name}.{key}": value for name, entry in entries.items() for key, value in entry.items()}
    load.planner.state_dict.update({template.prefix + key: value for key, value in flat.items()})
    if "state" in template.node:
        template.node["state"].update(entries)
    else:
        template.node.update(flat)


@PATCH.on(templates.LOADED)
def report_what_was_not_read(load: Load) -> None:
    for template in load.templates if load.templates and not load.planner.allow_partial_load else ():
        gaps = [each for each in template.members if each.saved - each.offer.keys]
        unread = (key for key in template.saved if gaps and template.prefix + key not in load.planner.state_dict)
        lost = templates.by_parameter(unread, (each.offer.name for each in gaps))
        gaps = [each for each in gaps if lost.get(str(each.offer.name), set()) - each.offer.keys]
        _report([(each.optimizer, each.offer.name, each.parameter) for each in gaps], "dcp.load")


@PATCH.guard(upstream.SET)
def keep_what_is_given(invocation: Invocation) -> Iterator[None]:
    """Creates missing state entries first, since from a flattened or full dict upstream loads only existing ones."""
    info = invocation["info"]
    given = invocation["state_dict"] or {}
    dropped = []
    is_flat = bool(given) and "state" not in given
    is_sent = info.broadcast_from_rank0 and dist.get_world_size() > 1
    # In a broadcast only rank 0 has the dict. But with `strict`, upstream raises unless the dict has state for every
    # trainable parameter, so the other ranks can assume that it does.
    has_all = is_sent and info.strict and not info.flatten_optimizer_state_dict
    for optimizer in invocation["optimizers"]:
        takes_all = upstream.is_fresh(optimizer) or not (is_flat or info.full_state_dict)
        stateless = [each for each in steps.parameters(optimizer) if not optimizer.state.get(each)]
        stateless = [each for each in stateless if not (each.requires_grad and takes_all)]
        aliases = {name: each for each in stateless for name in info.fqn_param_mapping.get(each, ())}
        saved = templates.state_keys(given, aliases)
        names = {aliases[name]: name for name in saved}
        dropped += [(optimizer, name, each) for each, name in names.items() if is_flat or not each.requires_grad]
        dropped += _frozen_after_a_step(optimizer, given.get("state", {}), info)
        lacking = [each for each in (stateless if has_all else () if is_sent else names) if each.requires_grad]
        if lacking and not info.fsdp_modules and _can_repair(optimizer):
            entries = starting_state.of(optimizer, lacking).items()
            added = {each: entry for each, entry in entries if has_all or entry.keys() == saved[names[each]]}
            optimizer.state.update(added)
            _announce(optimizer, [names[each] for each in added if each in names])
    yield
    if not invocation.error:
        _report([each for each in dropped if not each[0].state.get(each[2])], "set_state_dict")


def _frozen_after_a_step(optimizer: Any, saved: Any, info: Any) -> list[tuple[Any, Any, Any]]:
    """Finds the frozen parameters that have state already, as under Adagrad, and were trained before the save."""
    every = steps.parameters(optimizer) if steps.is_torchs(optimizer) else []
    held = [each for each in every if not each.requires_grad and optimizer.state.get(each)]
    found = [
        (optimizer, name, each) for each in held for name in info.fqn_param_mapping.get(each, ()) if saved.get(name)
    ]
    return list(compress(found, any_nonzero([starting_state.witness(saved[name]) for _, name, _ in found])))


def _announce(optimizer: Any, names: list[Any]) -> None:
    if names:
        PATCH.announce(
            f"on rank {own_rank()}, {type(optimizer).__name__} gets the saved state of the parameters "
            f"{text.listing(names)}. Unpatched, the resume drops it and they start afresh."
        )


def _report(lost: list[tuple[Any, Any, Any]], call: str) -> None:
    """Warns of lost state, given as (optimizer, name, parameter). A frozen parameter is reported only once trained."""
    names = [name for _, name, parameter in lost if parameter is None or parameter.requires_grad]
    unused = {id(parameter): name for _, name, parameter in lost if not getattr(parameter, "requires_grad", True)}
    optimizers = {id(optimizer): optimizer for optimizer, _, _ in lost}.values()
    for optimizer in optimizers if unused else ():
        found = {at: unused[id(each)] for at, each in enumerate(steps.parameters(optimizer)) if id(each) in unused}
        frozen.setdefault(steps.unwrapped(optimizer), {}).update(found)
    if names:
        offer = ""
        if PATCH.mode == "warn" and all(map(starting_state.is_known, optimizers)):
            offer = f" Or {PATCH.offer('loads such state into the dict from `get_state_dict`')}"
        PATCH.doubt(
            f"{call} on rank {own_rank()} skipped saved optimizer state of the parameters {text.listing(names)}, "
            "because the optimizer does not have that state yet",
            "resume before any backward pass, or after `optimizer.zero_grad(); optimizer.state.clear()`, and load "
            "into the dict from `get_optimizer_state_dict(model, optimizer)`. State that an optimizer makes only in "
            f"a later step must be added to that dict by hand.{offer}",
        )


@PATCH.on(steps.BEFORE_STEP)
def report_thawed_parameters(optimizer: Any) -> None:
    dropped = frozen.get(optimizer)
    if not dropped:
        return
    every = enumerate(steps.parameters(optimizer))
    thawed = {dropped.pop(at): each for at, each in every if at in dropped and each.requires_grad}
    names = [name for name, each in thawed.items() if not optimizer.state.get(each)]
    if names:
        PATCH.doubt(
            f"on rank {own_rank()}, the parameters {text.listing(names)} are trained without their saved optimizer "
            "state, which the resume dropped because they were frozen then",
            "call `requires_grad_(True)` on them before `get_state_dict` and the load, and freeze them after "
            "`set_state_dict`.",
        )
