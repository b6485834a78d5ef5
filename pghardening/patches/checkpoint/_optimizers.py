"""Reads an optimizer's state dict in either form, and finds those among what dcp.load is about to fill."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Mapping, NamedTuple
from weakref import WeakKeyDictionary

from ...core.guards import Invocation
from . import _upstream as upstream


@dataclass
class Asked:
    """The last time that an optimizer was asked for its state dict."""

    names: list[Any]  # of each parameter; a shared one has several
    result_id: int = 0
    is_full: bool = False
    on_cpu: bool = False
    stateless: set[str] = field(default_factory=set)  # the parameters for which the checkpoint had no state


asked: WeakKeyDictionary[Any, Asked] = WeakKeyDictionary()


def remember(invocation: Invocation) -> Iterator[None]:
    yield
    info = invocation["info"]
    if invocation.result and not info.fsdp_modules:  # FSDP1 flattens parameters, and has its own conversion
        for optimizer in invocation["optimizers"]:
            names = [info.fqn_param_mapping.get(each, ()) for each in upstream.parameters(optimizer)]
            last = asked.pop(optimizer, Asked([]))  # the latest comes last
            asked[optimizer] = Asked(
                names, id(invocation.result), info.full_state_dict, info.cpu_offload, last.stateless
            )


def settings_by_name(state_dict: Mapping[str, Any]) -> dict[Any, dict[str, Any]]:
    """The settings of each parameter that the groups list."""
    if "state" in state_dict:
        return {name: group for group in state_dict.get("param_groups", ()) for name in group.get("params", ())}
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in state_dict.items():
        if str(key).startswith("param_groups."):
            name, _, setting = key.partition(".")[2].rpartition(".")
            found[name][setting] = value
    return dict(found)


def keys_by_name(keys: Iterable[str], names: Iterable[Any]) -> dict[str, list[str]]:
    """Sorts keys such as 'state.layer.weight.step' by parameter."""
    known, found = set(map(str, names)), defaultdict(list)
    for key in keys:
        kind, _, name = str(key).partition(".")
        while name and name not in known:
            name = name.rpartition(".")[0]
        if kind == "state" and name:
            found[name].append(key)
    return dict(found)


def members(optimizer: Any, names: Iterable[Any], listed: Any) -> list[tuple[Any, Any]]:
    """Each parameter that a state dict lists, with the name that it has there."""
    pairs = zip(upstream.parameters(optimizer), names)
    return [(parameter, name) for parameter, aliases in pairs for name in aliases if name in listed]


def listed_members(optimizer: Any, state_dict: Mapping[str, Any], info: Any) -> list[tuple[Any, Any]]:
    names = [info.fqn_param_mapping.get(each, ()) for each in upstream.parameters(optimizer)]
    return [] if info.fsdp_modules else members(optimizer, names, settings_by_name(state_dict))


class Template(NamedTuple):
    """One optimizer's part of the dict that dcp.load fills."""

    optimizer: Any
    asked: Asked
    node: dict[str, Any]
    members: list[tuple[Any, Any]]
    saved: dict[str, tuple[tuple[Any, ...], Any]]  # the checkpoint's keys below the node, with path and metadata
    is_top_level: bool

    @property
    def is_flat(self) -> bool:
        return "state" not in self.node

    @property
    def saved_state(self) -> dict[str, list[str]]:
        return keys_by_name(self.saved, (name for _, name in self.members))


def _nodes(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    if isinstance(value, dict):
        groups = value.get("param_groups")
        if isinstance(value.get("state"), dict) and isinstance(groups, list):
            if all(isinstance(group, dict) for group in groups):
                yield path, value
            return
        if "state" not in value and any(str(key).startswith("param_groups.") for key in value):
            yield path, value
        for key, child in value.items():
            yield from _nodes(child, (*path, str(key)))
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for place, child in enumerate(value):
            yield from _nodes(child, (*path, place))


def templates(invocation: Invocation) -> Iterator[Template]:
    """For a guard of SET_UP_LOAD."""
    planner, metadata = invocation["self"], invocation["metadata"]
    paths = getattr(metadata, "planner_data", None)
    if not (asked and isinstance(paths, dict) and planner.flatten_state_dict):
        return
    if not upstream.inherits(planner, "DefaultLoadPlanner", "set_up_planner", "create_local_plan"):
        return
    for base, node in list(_nodes(invocation["state_dict"], ())):
        saved = {
            ".".join(map(str, paths[key][len(base) :])): (paths[key][len(base) :], stored)
            for key, stored in metadata.state_dict_metadata.items()
            if key in paths and paths[key][: len(base)] == base
        }
        if not _has_the_settings(saved, node):  # it is another kind of optimizer, or none
            continue
        listed = set(settings_by_name(node))
        # Two models may use the same names. The dict's own optimizer comes first, then the one asked last.
        latest_first = list(asked.items())[::-1]
        for optimizer, last in sorted(latest_first, key=lambda item: item[1].result_id != id(node)):
            found = members(optimizer, last.names, listed)
            if found and len(found) == len(last.names):
                listed -= {name for _, name in found}
                yield Template(optimizer, last, node, found, saved, not base)


def _has_the_settings(saved: Mapping[str, Any], node: dict[str, Any]) -> bool:
    if "state" in node:
        keys = [f"param_groups.{place}.{key}" for place, group in enumerate(node["param_groups"]) for key in group]
    else:
        keys = [key for key in node if str(key).startswith("param_groups.")]
    parents = {key.rpartition(".")[0] for key in saved}  # of a setting that is a dict
    return all(key in saved or key in parents for key in keys)
