"""The upstream functions that several patches watch, and what they all need to know of tensors and planners."""

from __future__ import annotations

import sys
from typing import Any, Callable

from ...core import compiler
from ...core.patch import NotNeeded, Patch, Target, Unsupported
from ...core.upstream import dist, torch, torch_release

PACKAGE = "torch.distributed.checkpoint"
HELPERS = f"{PACKAGE}.state_dict"
PLANNERS = f"{PACKAGE}.default_planner"

GET = Target(HELPERS, "_get_optim_state_dict", "model optimizers info")
SET = Target(HELPERS, "_load_optim_state_dict", "model optimizers state_dict info")
SPLIT = Target(HELPERS, "_split_optim_state_dict", "model optim optim_state_dict info")
UNFLATTEN = Target(HELPERS, "_unflatten_optim_state_dict", "optim state_dict info")
SET_UP_LOAD = Target(PLANNERS, "DefaultLoadPlanner.set_up_planner", "self state_dict metadata")
LOAD = Target(f"{PACKAGE}.state_dict_loader", "load", "state_dict")
# Every way to save goes through this one.
SAVE = Target(
    f"{PACKAGE}.state_dict_saver",
    "_save_state_dict",
    "state_dict storage_writer process_group coordinator_rank no_dist planner | use_collectives",
)


def probe(module: Any) -> None:
    if torch_release() < (2, 0):
        raise NotNeeded(f"this release has no {PACKAGE}")
    if torch_release() < (2, 4):
        raise Unsupported("it needs torch 2.4 or later")


def rank() -> int:
    return int(dist.get_rank()) if dist.is_initialized() else 0


def is_shared(save: Any) -> bool:
    """Whether several ranks write this checkpoint together."""
    is_alone = save["no_dist"] or save["use_collectives"] is False or not dist.is_initialized()
    return not is_alone and dist.get_world_size(save["process_group"]) > 1


def inherits(planner: Any, base: str, *methods: str) -> bool:
    """A planner that overrides these may rename keys or share them out in its own way."""
    default = getattr(sys.modules[PLANNERS], base)
    return all(getattr(type(planner), name) is getattr(default, name) for name in methods)


def is_dtensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "_local_tensor")


def local(tensor: Any) -> Any:
    if hasattr(type(tensor), "local_shards"):  # a ShardedTensor, which warns of any operation
        return tensor
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def is_plain(tensor: Any) -> bool:
    """Whether ordinary operators can read its values."""
    return (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    )


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class StepHook:
    """Calls `act(optimizer)` at each step until it returns True. It then stays idle: a hook can't remove itself."""

    def __init__(self, patch: Patch, optimizer: Any, act: Callable[[Any], bool], moment: str = "pre") -> None:
        self.patch = patch
        self.act: Callable[[Any], bool] | None = act
        hooks = vars(optimizer).get(f"_optimizer_step_{moment}_hooks")
        if hooks is not None:  # a wrapper around an optimizer has none
            for key in [key for key, hook in hooks.items() if isinstance(hook, StepHook) and not hook.act]:
                del hooks[key]
            getattr(optimizer, f"register_step_{moment}_hook")(self)

    def __call__(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if compiler.is_tracing() or not self.act:
            return
        act, self.act = self.act, None
        try:
            self.act = None if self.patch.mode == "off" or act(optimizer) else act
        except Exception as error:
            self.patch.contain(error)
