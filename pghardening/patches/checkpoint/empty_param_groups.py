from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.patch import Harm, Kind, Patch
from ...core.upstream import torch_release
from ...steps import optimizers as steps
from . import _templates as templates
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    kind=Kind.REPAIR,
    harm=Harm.ERROR,
    bug="An optimizer with an empty parameter group breaks in a resume.",
    symptom="After `set_state_dict`, an optimizer with an empty parameter group has groups without settings, and its "
    "next step raises KeyError. With two such groups, or a flattened dict, the call itself fails.",
    cause="Saved groups are matched by their parameters' names, and an empty one is taken to be the last.",
    remedy="Matches empty groups by their position. A flattened dict has no settings for them, so that form "
    "fails as it does unpatched, after a warning that says what to write.",
    affected="torch 2.2 to 2.16. The patch needs 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/143828",
)
PATCH.probe(upstream.probe)

unread: IdentityMap[set[str]] = PATCH.keeps(IdentityMap)  # saved settings that dcp.load has skipped


@PATCH.on(templates.LOADED)
def note_unread_settings(load: templates.Load) -> None:
    for template in load.templates:
        if all(group["params"] for group in template.node.get("param_groups", ())):
            continue
        keys = (key for key in template.saved if key.startswith("param_groups."))
        names = {key.rpartition(".")[2] for key in keys if template.prefix + key not in load.planner.state_dict}
        for member in template.members:
            unread[member.optimizer] = names


@PATCH.guard(upstream.UNFLATTEN)
def warn_of_a_flattened_dict(invocation: Invocation) -> Iterator[None]:
    yield
    optimizer = steps.unwrapped(invocation["optim"])
    if invocation.error and not all(group["params"] for group in optimizer.param_groups):
        PATCH.warn(
            f"a flattened state dict has no settings for the empty parameter groups of {type(optimizer).__name__}",
            "leave empty groups out of the optimizer, or save without flatten_optimizer_state_dict.",
        )


@PATCH.guard(upstream.SPLIT)
def match_by_position(invocation: Invocation) -> Iterator[None]:
    optimizer = invocation["optim"]
    nested = invocation["optim_state_dict"]
    groups = optimizer.param_groups
    if invocation["info"].full_state_dict and torch_release() in ((2, 5), (2, 6)):
        return  # these drop an empty group's list again later, and fail
    empty = [place for place, group in enumerate(groups) if not group["params"]]
    saved = _saved_groups(groups, nested["param_groups"], invocation["info"]) if empty else []
    if len(saved) != len(groups) or any(saved[place].get("params") for place in empty):
        return
    # An empty group of another optimizer, saved beside this one, would lack some of these settings.
    if len(saved) != len(nested["param_groups"]) and any(optimizer.defaults.keys() - saved[at].keys() for at in empty):
        return
    view = SimpleNamespace(param_groups=[group for group in groups if group["params"]], state=optimizer.state)

    # Swap the argument inside the function and not in the invocation, so that other patches see the real optimizer.
    split = invocation.function
    at = invocation.places["optim"]
    if at >= len(invocation.args):
        return
    invocation.function = lambda *args, **kwargs: split(*args[:at], view, *args[at + 1 :], **kwargs)
    yield
    if (
        not invocation.error
        and invocation.result is not nested
        and len(invocation.result["param_groups"]) == len(view.param_groups)
    ):
        # From torch 2.7 on, upstream gets one case right: a lone optimizer whose last group is the only empty one.
        if empty != [len(groups) - 1] or len(nested["param_groups"]) != len(groups) or torch_release() < (2, 7):
            PATCH.announce(
                "set_state_dict matches empty parameter groups by position. Unpatched, it fails or mixes up settings."
            )
            _warn_of_unread_settings(optimizer, saved)
        for place in empty:
            invocation.result["param_groups"].insert(place, {**saved[place], "params": []})


def _warn_of_unread_settings(optimizer: Any, loaded: list[Any]) -> None:
    """Keeps the repair from hiding a loss. The patch group_settings speaks of initial_lr."""
    lost = sorted((unread.pop(optimizer) or set()).difference(["params", "initial_lr"], *loaded))
    if lost:
        PATCH.warn(
            f"dcp.load skipped the saved settings {text.listing(lost)}, which the groups of "
            f"{type(optimizer).__name__} do not have yet",
            "give each group those keys before `get_state_dict`, so that the load fills them.",
        )


def _saved_groups(groups: list[Any], saved: list[Any], info: Any) -> list[Any]:
    """Returns this optimizer's share of the saved groups, which may belong to several optimizers."""
    if len(saved) == len(groups):
        return saved
    for place, group in enumerate(groups):
        names = info.fqn_param_mapping.get(group["params"][0], ()) if group["params"] else ()
        for at, each in enumerate(saved):
            if at >= place and any(name in each.get("params", ()) for name in names):
                return saved[at - place : at - place + len(groups)]
    return []
