"""Finds the templates of a dcp.load, and what the checkpoint has for each.

A template is an optimizer's state dict inside the dict that dcp.load is about to fill.
"""

from __future__ import annotations

import re
import threading
from collections import defaultdict
from typing import Any, Container, Iterable, Iterator, Mapping, NamedTuple

from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.patch import STOPPING, Event, Patch, Target
from ...steps import optimizers as steps
from . import _upstream as upstream

_OPTIMIZER_KEY = re.compile(r"(?<![^.])(?=state\.|param_groups\.)")


class Offer(NamedTuple):
    """What an optimizer's state dict held for one parameter, the last time that the job asked for it."""

    name: Any
    listing: Any  # the list of names or the flattened key that names the parameter, matched later by identity
    state: Any  # stands for the "state" entry of a nested state dict: see `_token`
    place: tuple[int, int] | None  # the parameter's position in the optimizer, and its id
    keys: set[str]  # the keys of the parameter's state
    is_live: bool  # the state dict lists the parameter by name, and holds the optimizer's own tensors, not copies


class Member(NamedTuple):
    """A parameter that a template lists."""

    optimizer: Any
    offer: Offer
    is_certain: bool  # the template is known to come from this optimizer, and was not just matched by name
    parameter: Any  # None if the optimizer does not hold it itself, as under FSDP1
    saved: set[str]  # the keys of its state in the checkpoint


class Template(NamedTuple):
    prefix: str  # the prefix of this template's keys in the checkpoint
    node: dict[str, Any]
    members: list[Member]
    saved: list[str]  # the checkpoint's keys, without the prefix


class Load:
    def __init__(self, reader: Any) -> None:
        self.reader = reader
        self.planner: Any = None
        self.templates: list[Template] = []

    @property
    def is_default(self) -> bool:
        """Returns whether the default planning is used. Other planners may rename keys or fill the dict differently."""
        return upstream.inherits(self.planner, "DefaultLoadPlanner", "set_up_planner", "create_local_plan")


_offers: IdentityMap[list[Offer]] = IdentityMap()  # by optimizer, the most recently asked last
_thread = threading.local()  # `load`: the Load in progress; `is_asking`: true inside get_state_dict


def _attach(patch: Patch) -> None:
    patch.guard(upstream.GET)(_note_offers)
    patch.guard(Target("torch.optim.optimizer", "Optimizer.state_dict", "self"))(_note_numbered_offers)
    patch.guard(upstream.READ)(_follow_load)
    patch.guard(upstream.SET_UP_LOAD)(_find_templates)
    patch.on(STOPPING)(_offers.clear)


# Listeners get the Load. PLANNING fires once its planner has flattened the dict, and LOADED once all has been read.
PLANNING = Event(_attach)
LOADED = Event(_attach)


def listings(node: Mapping[str, Any]) -> dict[Any, Any]:
    """Maps each parameter's name to the group that lists it, or in a flattened dict to its learning rate's key."""
    if "state" in node:
        return {name: group for group in node.get("param_groups", ()) for name in group.get("params", ())}
    keys = (key for key in node if type(key) is str and key.endswith(".lr") and key.startswith("param_groups."))
    return {key[len("param_groups.") : -len(".lr")]: key for key in keys}


def state_keys(node: Mapping[str, Any], names: Iterable[Any]) -> dict[str, set[str]]:
    """Returns the keys of each named parameter's state, in a nested or a flattened state dict."""
    if "state" not in node:
        return by_parameter(node, names)
    found = {str(name): _first_parts(node["state"].get(name)) for name in names}
    return {name: keys for name, keys in found.items() if keys}


def _first_parts(entry: Any) -> set[str]:
    return {str(key).partition(".")[0] for key in entry} if isinstance(entry, Mapping) else set()


def owner(key: str, names: Container[str]) -> str:
    """Returns 'layer.weight' for the key 'state.layer.weight.step' if that name is in `names`, and otherwise ''."""
    kind, _, name = key.partition(".")
    while name and kind == "state":
        name = name.rpartition(".")[0]
        if name in names:
            return name
    return ""


def by_parameter(keys: Iterable[Any], names: Iterable[Any]) -> dict[str, set[str]]:
    """Turns keys such as 'state.layer.weight.step' into {'layer.weight': {'step'}}."""
    known = set(map(str, names))
    found = defaultdict(set)
    for key in map(str, keys if known else ()):
        name = owner(key, known)
        if name:
            found[name].add(key[len(f"state.{name}.") :].partition(".")[0])
    return dict(found)


def _remember(optimizers: Any, node: Any, parameters: Mapping[Any, Any], is_live: bool) -> None:
    """Notes no object of the job's. A group or a parameter may refer to its optimizer, and would keep that alive."""
    owners = {
        id(each): (optimizer, (at, id(each)))
        for optimizer in optimizers
        for at, each in enumerate(steps.parameters(optimizer))
    }
    token = _token(node.get("state"), is_live)
    for optimizer in optimizers:
        _offers.pop(optimizer)
        _offers[optimizer] = []
    listed = listings(node)
    keys = {} if is_live else state_keys(node, listed)
    for name, listing in listed.items():
        parameter = parameters.get(name)
        optimizer, place = owners.get(id(parameter), (optimizers[0], None))  # FSDP1 steps flattened parameters
        offered = _first_parts(optimizer.state.get(parameter)) if is_live else keys.get(str(name), set())
        _offers[optimizer].append(Offer(name, _names_of(listing), token, place, offered, is_live))


def _names_of(listing: Any) -> Any:
    return listing["params"] if isinstance(listing, dict) else listing


def _token(state: Any, is_live: bool) -> Any:
    """Returns what shows later whether the job has replaced this "state": its keys or, if it is empty, itself."""
    if state is None or (is_live and not state):
        return state
    return frozenset(state)


def _has_its_state(node: dict[str, Any], token: Any) -> bool:
    if isinstance(token, frozenset):
        return bool(token == node["state"].keys())
    return token is node.get("state")


def _parameter(every: list[Any], offer: Offer) -> Any:
    """Returns the offer's parameter from among its optimizer's, or None if that does not hold it."""
    at, identity = offer.place or (len(every), 0)
    return every[at] if at < len(every) and id(every[at]) == identity else None


def _let_go_of_filled_states() -> None:
    for offers in _offers.values():
        filled = next((each.state for each in offers if isinstance(each.state, dict) and each.state), None)
        if filled:
            keys = frozenset(filled)
            offers[:] = [each._replace(state=keys) for each in offers]


def _note_offers(invocation: Invocation) -> Iterator[None]:
    outer = getattr(_thread, "is_asking", False)
    _thread.is_asking = True
    yield
    info = invocation["info"]
    every = invocation["optimizers"]
    _thread.is_asking = outer
    if invocation.result:
        is_live = not (info.full_state_dict or info.cpu_offload or info.fsdp_modules) and all(
            map(steps.is_torchs, every)
        )
        _remember(every, invocation.result, info.fqn_param_mapping, is_live)


def _note_numbered_offers(invocation: Invocation) -> Iterator[None]:
    yield
    optimizer = invocation["self"]
    if not getattr(_thread, "is_asking", False) and _is_nested(invocation.result):
        _remember([optimizer], invocation.result, dict(enumerate(steps.parameters(optimizer))), is_live=False)


def _follow_load(invocation: Invocation) -> Iterator[None]:
    outer = getattr(_thread, "load", None)
    load = Load(invocation["storage_reader"])
    _thread.load = load
    yield
    _thread.load = outer
    _let_go_of_filled_states()
    if not invocation.error and not outer:
        LOADED.emit(load)


def _follow_copied_lists(before: list[tuple[Any, Any]]) -> None:
    """The planner replaces each list of the dict with a copy. `before` has each group with its old list of names."""
    copies = {id(names): group["params"] for group, names in before}
    for offers in _offers.values():
        offers[:] = [each._replace(listing=copies.get(id(each.listing), each.listing)) for each in offers]


def _find_templates(invocation: Invocation) -> Iterator[None]:
    load = getattr(_thread, "load", None)
    planner = invocation["self"]
    if not (load and _offers and invocation["metadata"]):
        return
    nodes = dict(_nodes(invocation["state_dict"], ""))
    before = [(group, group["params"]) for node in nodes.values() if _is_nested(node) for group in node["param_groups"]]
    yield
    _follow_copied_lists(before)
    if invocation.error or not (nodes and planner.flatten_state_dict):
        return
    saved: dict[str, list[str]] = {prefix: [] for prefix in nodes}
    for key in invocation["metadata"].state_dict_metadata:
        for match in _OPTIMIZER_KEY.finditer(key):
            saved.get(key[: match.start()], []).append(key[match.start() :])
    offers = [(optimizer, offer) for optimizer, each in _offers.items() for offer in each]
    by_listing = {(id(offer.listing), offer.name): (optimizer, offer, True) for optimizer, offer in offers}
    by_name = {offer.name: (optimizer, offer, False) for optimizer, offer in offers}
    parameters = {id(optimizer): steps.parameters(optimizer) for optimizer, _ in _offers.items()}
    load.planner = planner
    load.templates = []
    for prefix, node in nodes.items():
        listed = listings(node)
        keys = by_parameter(saved[prefix], listed)
        found = (
            by_listing.get((id(_names_of(listing)), name)) or by_name.get(name) for name, listing in listed.items()
        )
        members = [
            Member(
                optimizer,
                offer,
                is_certain,
                _parameter(parameters[id(optimizer)], offer),
                keys.get(str(offer.name), set()),
            )
            for optimizer, offer, is_certain in filter(None, found)
        ]
        # Skip members if the job has replaced the dict's "state": it has then chosen for itself what to load.
        tokens = {id(each.offer.state): each.offer.state for each in members if each.is_certain}
        intact = {key for key, token in tokens.items() if _has_its_state(node, token)}
        members = [each for each in members if not each.is_certain or id(each.offer.state) in intact]
        load.templates.append(Template(prefix, node, members, saved[prefix]))
    PLANNING.emit(load)


def _is_nested(value: Any) -> bool:
    groups = value.get("param_groups") if isinstance(value, dict) and isinstance(value.get("state"), dict) else None
    if not isinstance(groups, list):
        return False
    return all(isinstance(each, dict) and isinstance(each.get("params"), list) for each in groups)


def _nodes(value: Any, prefix: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if _is_nested(value):
        yield prefix, value
    elif isinstance(value, dict):
        if "state" not in value and listings(value):
            yield prefix, value
        for key, child in value.items():
            yield from _nodes(child, f"{prefix}{key}.")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for place, child in enumerate(value):
            yield from _nodes(child, f"{prefix}{place}.")
