from __future__ import annotations

import copy
import sys
from typing import Any, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.patch import Harm, Kind, Patch
from ...core.tensors import any_nonzero
from ...core.upstream import own_rank, torch
from ...steps import optimizers as steps
from .. import _starting_state as starting_state
from . import _templates as templates
from . import _upstream as upstream
from ._templates import Load, Member, Template

PATCH = Patch(
    __name__,
    kind=Kind.REPAIR,
    harm=Harm.ERROR,
    bug="A checkpoint won't load if a parameter never had a gradient.",
    symptom='A checkpoint won\'t load ("Missing key ... step") if a parameter had no gradient before it was saved, '
    "or if one of several optimizers keeps no state.",
    cause="The load and `set_state_dict` expect saved state for every parameter, and take a dict without any for one "
    "that needs no splitting.",
    remedy="If the saved optimizer lists a parameter without state, a fresh optimizer of torch's own keeps its "
    "starting state for it. Otherwise the load fails as it does unpatched, and a warning says what to write. Plain "
    "SGD needs no saved state.",
    affected="torch 2.2 to 2.16. The patch needs 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/192202",
    needs="phantom_step",
)
PATCH.probe(upstream.probe)

# By optimizer: the parameters to which a flattened dict gave placeholders, by position, and whether the load was
# strict.
placeholders: IdentityMap[tuple[dict[int, str], bool]] = PATCH.keeps(IdentityMap)


@PATCH.on(templates.PLANNING)
def ask_for_less(load: Load) -> None:
    if not load.templates or not load.is_default or load.planner.allow_partial_load:
        return
    for template in load.templates:
        unsaved = [each for each in template.members if not each.saved]
        wanted = templates.state_keys(template.node, (each.offer.name for each in unsaved))
        lacking = [each for each in unsaved if str(each.offer.name) in wanted]
        names = [each.offer.name for each in lacking]
        # A renamed parameter lacks state too. Only the saved groups tell it from one that never had a gradient.
        if not lacking or not all(isinstance(each, str) for each in names) or not _are_listed(load, template, names):
            continue
        problem = (
            f"the saved optimizer lists {text.listing(names)} without state, as it does before their first gradient"
        )
        if not _have_starting_state(lacking):
            PATCH.warn(
                f"{problem}. So dcp.load on rank {own_rank()} will miss their keys",
                "load with `planner=DefaultLoadPlanner(allow_partial_load=True)`. After `set_state_dict`, call "
                "`optimizer.state.pop(parameter)` for each of them.",
            )
            continue
        prefixes = tuple(f"{template.prefix}state.{name}." for name in names)
        for key in [key for key in load.planner.state_dict if key.startswith(prefixes)]:
            del load.planner.state_dict[key]
        PATCH.announce(f"{problem}. Rank {own_rank()} loads none for them; unpatched, the load fails.")


def _are_listed(load: Load, template: Template, names: list[str]) -> bool:
    listed = _saved_names(load, template)
    # State under a name that no saved group lists may belong to these parameters, if the job has renamed them in only
    # the groups or only the state.
    has_strays = any(key.startswith("state.") and not templates.owner(key, listed) for key in template.saved)
    return set(names) <= listed and not has_strays


def _saved_names(load: Load, template: Template) -> set[str]:
    if "state" not in template.node:
        return set(templates.listings(dict.fromkeys(template.saved)))
    if type(load.reader).read_data is not sys.modules[upstream.PACKAGE].FileSystemReader.read_data:
        return set()  # another reader may need the other ranks
    # The job is about to read these lists anyway.
    lists: dict[str, Any] = {
        template.prefix + key: None
        for key in template.saved
        if key.startswith("param_groups.") and key.split(".")[2:] == ["params"]
    }
    try:
        sys.modules[upstream.READ.module]._load_state_dict(lists, copy.copy(load.reader), no_dist=True)
    except sys.modules[upstream.PACKAGE].CheckpointException:
        return set()
    return {name for each in lists.values() for name in each}


def _have_starting_state(members: list[Member]) -> bool:
    if not all(each.is_certain for each in members):
        return False
    entries = [each.optimizer.state.get(each.parameter) for each in members]
    if not all(entries) or not all(
        map(starting_state.is_known, {id(each.optimizer): each.optimizer for each in members}.values())
    ):
        return False
    return not any(any_nonzero([starting_state.witness(each) for each in entries]))


@PATCH.guard(upstream.SPLIT)
def split_for_plain_sgd(invocation: Invocation) -> Iterator[None]:
    """Lets plain SGD, which has no state, load from a state dict that it shares with other optimizers.

    Upstream refuses it for lack of state or, if the others are plain SGD too, gives it the groups of all of them.
    """
    optimizer = invocation["optim"]
    given = invocation["optim_state_dict"]
    info = invocation["info"]
    is_plain_sgd = type(optimizer) is torch.optim.SGD and not optimizer.state
    if not is_plain_sgd or len(given["param_groups"]) == len(optimizer.param_groups):
        return
    groups = templates.listings(given)
    every = [
        [name for name in info.fqn_param_mapping.get(each, ()) if name in groups]
        for each in steps.parameters(optimizer)
    ]
    names = [name for aliases in every for name in aliases]
    if not all(every) or any(groups[name].get("momentum") != 0 or name in given["state"] for name in names):
        return
    invocation["optim_state_dict"] = {**given, "state": {**given["state"], **{name: {} for name in names}}}
    yield
    if not invocation.error:
        invocation.result["state"].clear()
        if not given["state"] or (info.strict and any(each.requires_grad for each in steps.parameters(optimizer))):
            PATCH.announce("set_state_dict gives plain SGD its own settings, and no state. Unpatched, it fails.")


@PATCH.guard(upstream.UNFLATTEN)
def name_what_a_flat_dict_lacks(invocation: Invocation) -> Iterator[None]:
    """Names the parameters whose state a flattened dict lacks, or skips them under strict=False.

    Before torch 2.16, upstream puts an empty dict in place of each missing tensor. The load fails on that only if it
    stands for a step count. Otherwise the parameter's first step fails, if it ever has one.
    """
    yield
    state = invocation.result["state"] if invocation.result else {}
    info = invocation["info"]
    optimizer = invocation["optim"]
    own = {
        name: optimizer.state.get(info.fqn_param_mapping[name], {}) for name in state if _is_placeholder(state[name])
    }
    names = [name for name, entry in own.items() if any(map(torch.is_tensor, entry.values()))]
    counted = [name for name in names if "step" in state[name]]
    if counted and steps.is_torchs(steps.unwrapped(optimizer)):
        if _may_go_without(counted, info.strict):
            for name in counted:
                del state[name]
    elif names:
        by_id = {id(info.fqn_param_mapping[name]): name for name in names}
        lacking = {at: by_id[id(each)] for at, each in enumerate(steps.parameters(optimizer)) if id(each) in by_id}
        placeholders[steps.unwrapped(optimizer)] = lacking, info.strict


def _is_placeholder(entry: Any) -> bool:
    return bool(entry) and all(type(value) is dict and not value for value in entry.values())


@PATCH.on(steps.BEFORE_STEP)
def keep_placeholders_out_of_a_step(optimizer: Any) -> None:
    if optimizer not in placeholders or not steps.is_torchs(optimizer):
        return
    lacking, is_strict = placeholders[optimizer]
    every = steps.parameters(optimizer)
    due = [at for at in lacking if at < len(every) and every[at].grad is not None]
    failing = [at for at in due if _is_placeholder(optimizer.state.get(every[at]))]
    if failing and _may_go_without([lacking[at] for at in failing], is_strict):
        for at in failing:
            del optimizer.state[every[at]]


def _may_go_without(names: list[str], is_strict: bool) -> bool:
    if is_strict:
        PATCH.refuse(
            f"Missing optimizer state for the parameters {text.listing(names)} in the flattened dict that rank "
            f"{own_rank()} gave to set_state_dict",
            "if they had no gradient before the save, pass StateDictOptions(strict=False).",
        )
        return False
    PATCH.announce(
        f"set_state_dict loads no optimizer state for {text.listing(names)}. Unpatched, the job fails on that."
    )
    return True
