from __future__ import annotations

import sys
import threading
from typing import Any, Dict, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import torch
from . import _optimizers as optimizers
from . import _toy as toy
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="With `broadcast_from_rank0`, only rank 0 gets the state and settings that the optimizer does not have "
    "yet. With `full_state_dict` they raise KeyError, and an optimizer without state fails an assertion.",
    cause="`set_state_dict` shards and delivers only the keys that each rank's optimizer already holds.",
    remedy="Keeps the rest of what rank 0 sends anyway, and shards it as its parameter is sharded.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/192202",
)
PATCH.probe(upstream.probe)

_DEVICE = "pghardening"  # an entry that only tells upstream the device
_now = threading.local()  # `extras`, during a set_state_dict: what upstream would drop of rank 0's dict


def _can_complete(optimizer: Any) -> bool:
    """An optimizer that loads in its own way may never run our hook."""
    return type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict


def can_grow(template: optimizers.Template) -> bool:
    """Whether keys that another patch adds to it will reach every rank's optimizer."""
    if template.is_flat and template.is_top_level:  # dcp.load hands back no new key there
        return False
    is_active = PATCH.status(PATCH.mode).state == "active"
    return not template.asked.is_full or (is_active and _can_complete(template.optimizer))


def is_completing() -> bool:
    return hasattr(_now, "extras")


@PATCH.guard(upstream.SET)
def deliver(invocation: Invocation) -> Iterator[None]:
    info, every = invocation["info"], invocation["optimizers"]
    if not info.full_state_dict or info.fsdp_modules or not all(map(_can_complete, every)):
        return
    info.flatten_optimizer_state_dict = False  # upstream has unflattened the dict by the time it compares
    hooks = [each.register_load_state_dict_pre_hook(_complete, prepend=True) for each in every]
    _now.extras = {}
    yield
    vars(_now).clear()
    for hook in hooks:
        hook.remove()


@PATCH.guard(upstream.GET)
def show_the_device(invocation: Invocation) -> Iterator[None]:
    yield
    if is_completing() and invocation.result:
        state, parameters = invocation.result["state"], upstream.parameters(invocation["optimizers"][0])
        _now.parameters = {name: each for each in parameters for name in invocation["info"].fqn_param_mapping[each]}
        if parameters and not any(state.values()):
            state[_DEVICE] = {"device": torch.empty(0, device=parameters[0].device)}


class _Receiver(Dict[str, Any]):
    """Claims to have every key, and puts those that it lacks aside."""

    last = ""

    def __contains__(self, key: object) -> bool:
        return True

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, torch.empty(0))

    def __missing__(self, key: str) -> Any:
        return _now.extras[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if super().__contains__(key):
            super().__setitem__(key, value)
            return
        # A tensor is set before it arrives. Sharding each one a key later spares holding the whole state.
        if self.last != key and self.last in _now.extras:
            name = next(iter(optimizers.keys_by_name([self.last], _now.parameters)), None)
            _now.extras[self.last] = _sharded(_now.extras[self.last], _now.parameters.get(name))
        self.last, _now.extras[key] = key, value


@PATCH.guard(Target(upstream.HELPERS, "_broadcast_state_dict", "full_state_dict local_state_dict"))
def receive(invocation: Invocation) -> Iterator[None]:
    if is_completing() and upstream.rank():
        own = invocation["local_state_dict"]
        invocation["local_state_dict"] = receiver = _Receiver(own)
        yield
        own.update(receiver)


@PATCH.guard(Target(upstream.HELPERS, "_distribute_state_dict", "full_state_dict local_state_dict", optional=True))
def distribute_known_keys(invocation: Invocation) -> None:
    """Upstream adds the others afterwards, and raises KeyError for a scalar that is there already."""
    if is_completing():
        whole, own = invocation["full_state_dict"], invocation["local_state_dict"]
        invocation["full_state_dict"] = {key: value for key, value in whole.items() if key in own}


def _sharded(value: Any, parameter: Any) -> Any:
    if not upstream.is_dtensor(parameter) or type(value) is not torch.Tensor:
        return value
    if not value.dim() or value.shape != parameter.shape:
        return value
    mesh, kind = parameter.device_mesh, type(parameter.detach())
    replicas = [sys.modules[kind.__module__].Replicate()] * mesh.ndim
    whole = kind.from_local(value.to(parameter.device), mesh, replicas, run_check=False)
    return whole.redistribute(mesh, parameter.placements)  # each rank cuts its own part


def _complete(optimizer: Any, state_dict: dict[str, Any]) -> None:
    try:
        state = state_dict["state"] = {name: dict(entry) for name, entry in state_dict.get("state", {}).items()}
        state.pop(_DEVICE, None)
        extras, _now.extras = _now.extras, {}
        put = sys.modules[upstream.PLANNERS].set_element
        found = optimizers.keys_by_name(extras, getattr(_now, "parameters", ()))
        for name, keys in found.items():
            for key in keys:
                put(state.setdefault(name, {}), _path(key[len(f"state.{name}.") :]), extras[key])
        for key in (key for key in extras if key.startswith("param_groups.") and ".params." not in key):
            put(state_dict, _path(key), extras[key])
        names = (name for group in state_dict["param_groups"] for name in group["params"])
        for parameter, name in zip(upstream.parameters(optimizer), names):
            for key in state.get(name, {}).keys() - optimizer.state.get(parameter, {}).keys():
                state[name][key] = _sharded(state[name][key], parameter)
        stepping = [name for name in found if _now.parameters[name].requires_grad]
        if stepping:
            PATCH.announce(
                f"rank {upstream.rank()} took rank 0's optimizer state for {text.listing(stepping)}. Unpatched, only "
                "rank 0 gets it."
            )
    except Exception as error:
        PATCH.contain(error)


def _path(key: str) -> list[Any]:
    return [int(part) if part.isdigit() else part for part in key.split(".")]


@PATCH.reproduction
def reproduce(rank: int) -> None:
    old, new = toy.fresh(), toy.fresh()
    toy.train(*old)
    toy.train(*new, "trunk")
    new[0].load_state_dict(old[0].state_dict())
    options = toy.helpers().StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    saved = toy.helpers().get_optimizer_state_dict(*old)
    toy.helpers().set_optimizer_state_dict(*new, {} if rank else saved, options=options)
    assert len(new[1].state) == 2, f"rank {rank} has state for {len(new[1].state)} of 2 parameters"
