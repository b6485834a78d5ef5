from __future__ import annotations

import copy
import sys
from importlib import import_module
from typing import Any, Dict, Iterator, Sequence

from ...core import text
from ...core.guards import Invocation
from ...core.patch import Harm, NotNeeded, Patch, Target
from ...core.upstream import dist

MODULE = "megatron.core.optimizer.optimizer"
SHARDED = "megatron.core.optimizer.distrib_optimizer"

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="After a resume, a parameter group silently trains with another group's learning rate or other settings.",
    cause="Saved groups are looked up by a few of their keys. Groups that agree on those all get the last one's state.",
    remedy="Pairs such groups by their other settings, or by their order if the settings were changed since the save.",
    affected="megatron-core 0.13 to 0.17. 0.21 tells rates apart, but not other overrides such as `eps`.",
    link="https://github.com/NVIDIA/Megatron-LM/pull/4705",
    world=1,
)

Group = Dict[str, Any]
_NOT_SETTINGS = ("params", "param_names", "lr", "weight_decay", "step")  # these change as a job runs


@PATCH.probe
def probe(module: Any) -> None:
    if not any("param_group_identifier" in name for name in vars(module)):
        raise NotNeeded("this release loads parameter groups in their order")


def _identifier(group: Group) -> list[Any]:
    module = sys.modules[MODULE]
    read = getattr(module, "get_param_group_identifier_value", lambda _, key: group.get(key, group.get(f"pre_{key}")))
    return [read(group, key) for key in module.param_group_identifier_keys]


def _plain(group: Group) -> Group:
    """Leaves out tensors, since to compare them is a host sync. A checkpoint may have turned tuples into lists."""
    values = {key: list(value) if isinstance(value, tuple) else value for key, value in group.items()}
    return {key: value for key, value in values.items() if key not in _NOT_SETTINGS and _is_plain(value)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, (int, float, str, type(None)))


def _differences(one: Group, other: Group) -> list[str]:
    ours, theirs = _plain(one), _plain(other)
    return [key for key in ours if key in theirs and ours[key] != theirs[key]]


def _mix_ups(current: Sequence[Group], saved: Sequence[Group]) -> dict[int, tuple[Group, Group]]:
    """By a current group's place: its own saved group, and the one that upstream takes for it."""
    found = {}
    for identifier in map(_identifier, current):
        places = [at for at, group in enumerate(current) if _identifier(group) == identifier]
        candidates = [group for group in saved if _identifier(group) == identifier]
        if len(candidates) < 2:
            continue
        free, pairs = dict(enumerate(candidates)), {}
        for at in places:
            match = next((key for key, group in free.items() if not _differences(current[at], group)), None)
            if match is not None:
                pairs[at] = free.pop(match)
        if len(pairs) < len(places) == len(candidates):
            pairs = dict(zip(places, candidates))
        elif len(pairs) < len(places):
            PATCH.warn(
                f"rank {_rank()}: load_state_dict can't tell which of {len(candidates)} saved parameter groups "
                f"belongs to the groups {[at for at in places if at not in pairs]}, and takes the last",
                "resume with the overrides that the checkpoint was saved with.",
            )
        found.update({at: (own, candidates[-1]) for at, own in pairs.items() if own is not candidates[-1]})
    return found


def _rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def _announce(at: int, what: str) -> None:
    PATCH.announce(
        f"rank {_rank()}: load_state_dict would have given parameter group {at} the {what} of another group. "
        "Each group now keeps its own."
    )


@PATCH.guard(Target(SHARDED, "DistributedOptimizer.load_state_dict", "self state_dict"))
def pair_sharded_groups(invocation: Invocation) -> Iterator[None]:
    """The lookup is inline here, so the groups are put right afterwards."""
    optimizer, state = invocation["self"].optimizer, invocation["state_dict"].get("optimizer") or {}
    mix_ups = _mix_ups(optimizer.param_groups, state["param_groups"]) if optimizer and "param_groups" in state else {}
    yield
    for at, (own, taken) in {} if invocation.error else mix_ups.items():
        group, strays = optimizer.param_groups[at], taken.keys() - own.keys() - {"params"}
        for key in strays:
            group.pop(key, None)
        group.update(copy.deepcopy({key: value for key, value in own.items() if key != "params"}))
        # "default_config" only chooses which rate is logged.
        changed = sorted({*_differences(own, taken), *(own.keys() ^ taken.keys())} - {"default_config", "params"})
        if changed:
            _announce(at, f"settings {text.listing(changed)}")


@PATCH.guard(Target(MODULE, "MegatronOptimizer._filter_and_reorder_param_groups", "current_groups state_dict_groups"))
def pair_groups(invocation: Invocation) -> Iterator[None]:
    saved = invocation["state_dict_groups"]
    mix_ups, params = _mix_ups(invocation["current_groups"], saved), [group.get("params") for group in saved]
    if not mix_ups:
        return
    invocation["state_dict_groups"] = [dict(group) for group in saved]  # upstream overwrites their "params"
    yield
    if not invocation.error and len(invocation.result) <= len(saved):  # else upstream has split a group, and its ids
        groups = [mix_ups[at][0] if at in mix_ups else group for at, group in enumerate(invocation.result)]
        invocation.result = [{**group, "params": ids} for group, ids in zip(groups, params)]
        for at, (own, taken) in mix_ups.items():
            _announce(at, f"state and the settings {text.listing(_differences(own, taken))}")


@PATCH.reproduction
def reproduce(rank: int) -> None:
    module = import_module(MODULE)
    shared = dict.fromkeys(module.param_group_identifier_keys, 1.0)
    key = "eps" if "max_lr" in shared else "max_lr"
    groups = [{**shared, key: value, "params": [at]} for at, value in enumerate((0.1, 0.5))]
    loaded = module.MegatronOptimizer._filter_and_reorder_param_groups(groups, copy.deepcopy(groups))
    values = [group[key] for group in loaded]
    assert values == [0.1, 0.5], f"groups saved with {key} 0.1 and 0.5 are loaded with {values}"
