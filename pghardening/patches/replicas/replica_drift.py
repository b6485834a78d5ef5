from __future__ import annotations

import inspect
import sys
import zlib
from collections import Counter
from typing import TYPE_CHECKING, Any, Iterator

from ...core import callsite
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.modules import (
    Slot,
    fsdp_parameter_groups,
    is_sharded_by_fsdp2,
    models_that_hold,
    modules_in,
    parameters_in,
    slots_in,
)
from ...core.patch import STARTED, STATUS_IS_ASKED, STOPPING, Harm, Kind, Patch, Phase, Target
from ...core.tensors import is_dtensor
from ...core.upstream import torch
from ...peers import facts, job
from ...steps import models, optimizers
from ...steps.model_records import Model
from ...steps.optimizers import parameters
from ...steps.samples import readable
from . import _deepspeed
from ._replicas import Replicas

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    symptom="The loss goes down and nothing raises, but the ranks are training different models.",
    cause="DDP and DTensor assume that replicas stay equal. A forward pass that goes round the wrapper, a step skipped "
    "on one rank, a scheduler that reads the local loss, or unequal seeds make them differ.",
    remedy="Compares digests of DDP's parameters, and of DTensor parameters along replicated mesh dimensions, in the "
    "background. One warning names the parameter, the ranks, the steps and the likely cause. Under DeepSpeed it "
    "compares the learning rates.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://docs.pytorch.org/docs/stable/notes/ddp.html",
    phase=Phase.OBSERVE,
)
PATCH.uses(models.recorded, _deepspeed.compare_rates)

_DDP = "torch.nn.parallel.distributed"
# These communication hooks leave every rank with the same gradients. For any other hook we can't tell.
_REDUCING_HOOKS = (
    "allreduce_hook",
    "fp16_compress_hook",
    "bf16_compress_hook",
    "powerSGD_hook",
    "batched_powerSGD_hook",
)


class _State:
    def __init__(self) -> None:
        # Modules that may hold DTensors, and are not yet watched.
        self.with_dtensors: IdentityMap[None] = IdentityMap()
        self.known: IdentityMap[None] = IdentityMap()  # modules already examined
        self.wraps: Counter[tuple[str, int]] = Counter()  # by group and checksum of the parameters' names
        self.hook: Any = None
        self.backward_passes = 0


state = PATCH.keeps(_State)


def _watch(handle: ProcessGroup, slots: list[Slot], where: str, wrapper: Any = None, outside: str = "") -> None:
    group = facts.Group.of(handle)
    names = zlib.crc32(repr([slot.name for slot in slots]).encode())
    state.wraps[group.name, names] += 1
    model = Model(slots, group, wrapper, outside)
    replicas = Replicas(PATCH, model, f"{names:x}-{state.wraps[group.name, names]}", where)
    models.follow(model, replicas)


def _slots(root: Module) -> list[Slot]:
    """Returns a slot for each trainable parameter that can be sampled, counting a shared parameter once."""
    found: dict[int, Slot] = {}
    for slot in slots_in(root):
        parameter = slot.get()
        if readable(parameter) is not None and parameter.requires_grad:
            found.setdefault(id(parameter), slot)
    return list(found.values())


def _slots_of_ddp(wrapper: Module) -> list[Slot]:
    ignored = set(wrapper.parameters_to_ignore)  # DDP's reducer puts a dot before the root's own parameters
    return [each for each in _slots(wrapper.module) if ignored.isdisjoint((each.name, f".{each.name}"))]


def _watch_what_ddp_does_not_know() -> None:
    wrappers = [each.wrapper for each in models.followed()]
    for wrapper in {id(each): each for each in wrappers if each is not None}.values():
        own = [each for each in models.followed() if each.wrapper is wrapper]
        known = {slot.name for each in own for slot in each.slots}
        slots = [each for each in _slots_of_ddp(wrapper) if each.name not in known]
        if slots:
            _watch(wrapper.process_group, slots, type(wrapper.module).__name__, wrapper, outside="DDP")


def _watch_what_fsdp_does_not_hold(sharded: list[Any]) -> None:
    """Watches plain parameters outside the sharded modules, if an optimizer steps them together with the shards."""
    held = {id(each) for module in sharded for each in parameters_in(module)}
    stepped = [parameters(optimizer) for optimizer in optimizers.alive()]
    plain = {
        id(each) for own in stepped if not held.isdisjoint(map(id, own)) for each in own if not is_dtensor(each)
    } - held
    meshes = {each.device_mesh for module in sharded for each in parameters_in(module) if is_dtensor(each)}
    # In a mixture of experts, seen by its all-to-alls, each rank has its own experts, which may have started as copies.
    has_experts = job.has_made_all_to_alls()
    if not plain or has_experts or len(meshes) != 1 or next(iter(meshes)).ndim != 1:
        return
    for root in models_that_hold(sharded[0]):
        slots = [slot for slot in _slots(root) if id(slot.get()) in plain]
        if slots:
            _watch(meshes.pop().get_group(), slots, type(root).__name__, outside="FSDP")
            return


@PATCH.guard(Target(_DDP, "DistributedDataParallel.__init__", "self module"))
def watch_ddp(invocation: Invocation) -> Iterator[None]:
    yield
    wrapper = invocation["self"]
    if invocation.error is None and job.has_peers():
        slots = _slots_of_ddp(wrapper)
        where = f"{type(wrapper.module).__name__} (wrapped by DDP at {callsite.user_line()})"
        if slots and not getattr(wrapper, "_comm_hooks", None):
            _watch(wrapper.process_group, slots, where, wrapper)


@PATCH.guard(Target(_DDP, "DistributedDataParallel.register_comm_hook", "self state hook"))
def check_hook(invocation: Invocation) -> None:
    if not _reduces(invocation["hook"]):
        models.give_up_on(invocation["self"])


def _reduces(hook: Any) -> bool:
    if not inspect.isfunction(hook) or not str(hook.__module__).startswith("torch."):
        return False
    name = hook.__name__
    if name.endswith("_compress_wrapper_hook"):
        return _reduces(inspect.getclosurevars(hook).nonlocals.get("hook"))
    return name in _REDUCING_HOOKS


@PATCH.guard(
    Target("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState.init", "self modules", optional=True),
    Target("torch.distributed.tensor.parallel.api", "parallelize_module", "module", optional=True),
)
def note_model(invocation: Invocation) -> None:
    for module in invocation["modules"] or [invocation["module"]]:
        if isinstance(module, torch.nn.Module):
            state.with_dtensors[module] = None


def _note_parameter(module: Any, name: str, parameter: Tensor) -> None:
    if type(parameter).__name__ == "DTensor" and module not in state.known:
        state.with_dtensors[module] = None


def _is_unsharded(module: Any) -> bool:
    return any(not group.is_sharded for group in fsdp_parameter_groups(module))


def _groups_that_replicate(parameter: Tensor) -> list[Any]:
    if not is_dtensor(parameter) or parameter.device_mesh.get_coordinate() is None:
        return []
    mesh = parameter.device_mesh
    dimensions = [at for at, placement in enumerate(parameter.placements) if placement.is_replicate()]
    return [mesh.get_group(each) for each in dimensions if mesh.size(each) > 1]


def _watch_dtensors() -> None:
    noted = list(state.with_dtensors)
    if any(map(_is_unsharded, noted)):  # as while gradients are accumulated without resharding
        return
    state.with_dtensors.clear()
    inner = {id(each) for module in noted for each in modules_in(module) if each is not module}
    roots = [module for module in noted if id(module) not in inner and module not in state.known]
    by_group: dict[Any, list[Slot]] = {}
    for root in roots:
        for module in modules_in(root):
            state.known[module] = None
        for slot in _slots(root):
            name = slot.name if len(roots) == 1 else f"{type(root).__name__}.{slot.name}"
            for group in _groups_that_replicate(slot.get()):
                by_group.setdefault(group, []).append(slot._replace(name=name))
    sharded = [root for root in roots if is_sharded_by_fsdp2(root)]
    if sharded:
        _watch_what_fsdp_does_not_hold(sharded)
    for group, slots in by_group.items():
        _watch(group, slots, f"{type(roots[-1]).__name__}'s DTensors")


@PATCH.on(models.BEFORE_A_PASS)
def look_for_new_parameters() -> None:
    if not models.followed() and not state.with_dtensors:
        return
    state.backward_passes += 1
    interval = 4 if state.backward_passes < 32 else 128
    if state.backward_passes % interval == 0:
        _watch_what_ddp_does_not_know()


@PATCH.on(models.AFTER_A_PASS)
def look_for_dtensors() -> None:
    if state.with_dtensors:  # only now has FSDP put its shards back
        _watch_dtensors()


@PATCH.on(STATUS_IS_ASKED)
def why_unchecked() -> str:
    return "it has seen no backward pass yet" if models.followed() and not state.backward_passes else ""


@PATCH.on(job.OPENED)
def count_anew() -> None:
    state.wraps.clear()


@PATCH.on(STARTED)
def hear_of_new_parameters() -> None:
    if not state.hook and PATCH.is_active(_DDP):
        state.hook = sys.modules["torch.nn.modules.module"].register_module_parameter_registration_hook(_note_parameter)


@PATCH.on(STOPPING)
def remove_the_hook() -> None:
    if state.hook:
        state.hook.remove()
