from __future__ import annotations

import inspect
import sys
import weakref
from functools import partial
from typing import Any, Callable, Iterator

from ...calls.table import BACKWARD
from ...core import callsite
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import torch
from ...ranks import facts, lifetime, session
from .._steps import AFTER_STEP, BEFORE_STEP
from . import _optimizers
from ._replicas import Replicas, Slot
from ._samples import can_sample, local

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="The loss goes down and nothing raises, but the ranks are training different models.",
    cause="DDP and DTensor assume that replicas stay equal. A forward pass that goes round the wrapper, a step skipped "
    "on one rank, a scheduler that reads the local loss, or unequal seeds make them differ.",
    remedy="Compares digests of DDP's parameters, and of DTensor parameters along replicated mesh dimensions, in the "
    "background. One warning names the parameter, the ranks, the steps and the likely cause.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://docs.pytorch.org/docs/stable/notes/ddp.html",
    order=10,
)
lifetime.watches_launches(PATCH)
PATCH.probe(facts.require_audit)
_optimizers.watched_by(PATCH)

_DDP = "torch.nn.parallel.distributed"
# These leave every rank with the same gradients. Of any other hook we can't tell.
_REDUCING_HOOKS = (
    "allreduce_hook",
    "fp16_compress_hook",
    "bf16_compress_hook",
    "powerSGD_hook",
    "batched_powerSGD_hook",
)

_watched: list[Replicas] = []
_with_dtensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # since the last backward pass
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_hooks: list[Any] = []
_in_backward: list[bool] = []


def _slots(root: Any) -> list[Slot]:
    """Those that are trained, each once."""
    found: dict[int, Slot] = {}
    for path, module in root.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.requires_grad and can_sample(local(parameter)):
                found.setdefault(id(parameter), Slot(f"{path}.{name}".lstrip("."), weakref.ref(module), name))
    return list(found.values())


@PATCH.guard(Target(_DDP, "DistributedDataParallel.__init__", "self module"))
def watch_ddp(invocation: Invocation) -> Iterator[None]:
    yield
    wrapper = invocation["self"]
    if invocation.error is None and session.current:
        ignored = set(wrapper.parameters_to_ignore)  # the reducer spells the root's own with a dot
        slots = [each for each in _slots(wrapper.module) if ignored.isdisjoint((each.name, f".{each.name}"))]
        where = f"{type(wrapper.module).__name__} (wrapped by DDP at {callsite.user_line()})"
        if slots and not getattr(wrapper, "_comm_hooks", None):
            _watched.append(Replicas(PATCH, wrapper.process_group, slots, where, wrapper))


@PATCH.guard(Target(_DDP, "DistributedDataParallel.register_comm_hook", "self state hook"))
def check_hook(invocation: Invocation) -> None:
    if not _reduces(invocation["hook"]):
        for replicas in _wrapped_by(invocation["self"]):
            replicas.give_up()


def _reduces(hook: Any) -> bool:
    name = (
        hook.__name__ if str(getattr(hook, "__module__", "")).startswith("torch.") and inspect.isfunction(hook) else ""
    )
    if name.endswith("_compress_wrapper_hook"):
        return _reduces(inspect.getclosurevars(hook).nonlocals.get("hook"))
    return name in _REDUCING_HOOKS


def _wrapped_by(wrapper: Any) -> list[Replicas]:
    return [each for each in _watched if each.wrapper and each.wrapper() is wrapper]


@PATCH.guard(Target(_DDP, "DistributedDataParallel.no_sync", "self"))
def note_no_sync(invocation: Invocation) -> None:
    for replicas in _wrapped_by(invocation["self"]):
        replicas.has_entered_no_sync = True


@PATCH.guard(
    Target("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState.init", "self modules", optional=True),
    Target("torch.distributed.tensor.parallel.api", "parallelize_module", "module", optional=True),
)
def note_model(invocation: Invocation) -> None:
    for module in invocation["modules"] or [invocation["module"]]:
        _with_dtensors[id(module)] = module


def _note_parameter(module: Any, name: str, parameter: Any) -> None:
    if type(parameter).__name__ == "DTensor" and id(module) not in _known:
        _with_dtensors[id(module)] = module


def _watch_dtensors() -> None:
    noted = list(_with_dtensors.values())
    _with_dtensors.clear()
    inner = {id(each) for module in noted for each in module.modules() if each is not module}
    roots = [module for module in noted if id(module) not in inner and id(module) not in _known]
    by_group: dict[Any, list[Slot]] = {}
    for root in roots:
        _known.update({id(each): each for each in root.modules()})
        for slot in _slots(root):
            parameter = slot.get()
            for dimension, placement in enumerate(getattr(parameter, "placements", ())):
                mesh = parameter.device_mesh
                if placement.is_replicate() and mesh.size(dimension) > 1 and mesh.get_coordinate() is not None:
                    name = slot.name if len(roots) == 1 else f"{type(root).__name__}.{slot.name}"
                    by_group.setdefault(mesh.get_group(dimension), []).append(slot._replace(name=name))
    for group, slots in by_group.items():
        _watched.append(Replicas(PATCH, group, slots, f"{type(roots[-1]).__name__}'s DTensors"))


@PATCH.guard(BACKWARD)
def sample(invocation: Invocation) -> Iterator[None]:
    if _in_backward or not (_watched or _with_dtensors) or not session.current or _is_capturing():
        return
    _watched[:] = [each for each in _watched if each.is_watched]
    for replicas in _watched:
        replicas.before_backward()
    try:
        _in_backward.append(True)
        yield
    finally:
        _in_backward.clear()
    if invocation.error is None and session.current:
        if _with_dtensors:  # only now has FSDP put its shards back
            _watch_dtensors()
        for replicas in _watched:
            replicas.after_backward()
        session.current.settle()


def _for_each(act: Callable[[Replicas], None]) -> None:
    """In an optimizer's hook, or at the end, where no guard contains a fault."""
    try:
        for replicas in _watched if session.current and not _is_capturing() else ():
            act(replicas)
    except Exception as error:
        PATCH.contain(error)


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _set_up() -> None:
    if not _hooks and PATCH.is_active(_DDP):
        _hooks.append(
            sys.modules["torch.nn.modules.module"].register_module_parameter_registration_hook(_note_parameter)
        )


def _tear_down() -> None:
    _watched.clear()
    while _hooks:
        _hooks.pop().remove()


PATCH.set_ups.append(_set_up)
PATCH.tear_downs.append(_tear_down)
PATCH.on(BEFORE_STEP)(lambda optimizer: _for_each(Replicas.before_step))
PATCH.on(AFTER_STEP)(lambda optimizer: _for_each(Replicas.enter_samples))
lifetime.before_end.append(partial(_for_each, Replicas.enter_samples))
