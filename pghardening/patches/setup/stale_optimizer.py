from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Iterator
from weakref import ref

from ...core import callsite, text
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.modules import named_tensors, parameters_in
from ...core.patch import Harm, Kind, Patch, Target
from ...core.upstream import torch
from ...steps import optimizers
from ...steps.optimizers import AFTER_STEP, BEFORE_STEP, parameters
from ...steps.turns import in_turns
from ._targets import FSDP1, FSDP2_GROUP, TO_EMPTY, is_distributed, speaks

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    symptom="The optimizer steps and the loss does not fall, because it was made before the model was sharded.",
    cause="Sharding, `to_empty` and `load_state_dict(assign=True)` give a model new parameters, but no optimizer.",
    remedy="Warns if an optimizer steps parameters that one of those calls has replaced, and that have no gradient, "
    "while the new ones have gradients and no optimizer.",
    affected="Every torch release. The patch needs torch 2.0 or later.",
    link="https://github.com/huggingface/accelerate/issues/2665",
)
PATCH.uses(optimizers.tracked)

_MOST_LOOKS = 32  # steps in which the new parameters may still be without gradients
_MOST_REPLACEMENTS = 1024


class _Replacement:
    """A call that has taken some of an optimizer's parameters out of these modules."""

    def __init__(self, call: str, modules: list[Any], names: dict[int, str]) -> None:
        self.call = call
        self.modules = [ref(each) for each in modules]
        self.names = names  # by position in the optimizer
        self.looks = 0

    def parameters(self) -> list[Any]:
        alive = (module() for module in self.modules)
        return [each for module in alive if module is not None for each in parameters_in(module)]


replacements: IdentityMap[list[_Replacement]] = PATCH.keeps(IdentityMap)  # by optimizer


def _held_by_optimizers(modules: list[Any]) -> IdentityMap[dict[int, str]]:
    """Returns, for each optimizer, the names that these modules have for its parameters, by position."""
    held: IdentityMap[dict[int, str]] = IdentityMap()
    alive = optimizers.alive()
    if not alive:
        return held
    names = {id(each): name for module in modules for name, each in named_tensors(module)}
    for optimizer in alive:
        found = {at: names[id(each)] for at, each in enumerate(parameters(optimizer)) if id(each) in names}
        if found:
            held[optimizer] = found
    return held


def _note(what: str, argument: str, invocation: Invocation) -> Iterator[None]:
    """Keeps only names and positions meanwhile: FSDP frees each layer's whole weights as it shards them."""
    given = invocation[argument]
    if what == "load_state_dict(assign=True)" and not invocation["assign"]:
        return
    modules = list(given) if type(given) in (list, tuple) else [given]
    if not all(isinstance(each, torch.nn.Module) for each in modules):
        return
    before = _held_by_optimizers(modules)
    if not before:
        return
    yield
    after = _held_by_optimizers(modules)
    for optimizer, names in before.items():
        gone = {at: name for at, name in names.items() if at not in (after.get(optimizer) or {})}
        if gone:
            noted = replacements.setdefault(optimizer, [])
            noted.append(_Replacement(f"{what} at {callsite.user_line()}", modules, gone))
            del noted[:-_MOST_REPLACEMENTS]


for _what, _argument, _target in [
    ("fully_shard", "modules", Target(FSDP2_GROUP, "FSDPParamGroup.__init__", "self params modules", optional=True)),
    ("FSDP", "module", Target(FSDP1, "FullyShardedDataParallel.__init__", "self module", optional=True)),
    (
        "parallelize_module",
        "module",
        Target("torch.distributed.tensor.parallel.api", "parallelize_module", "module", True),
    ),
    ("to_empty", "self", TO_EMPTY),
    (
        "load_state_dict(assign=True)",
        "self",
        Target("torch.nn.modules.module", "Module.load_state_dict", "self state_dict | strict assign"),
    ),
]:
    PATCH.guard(_target)(partial(_note, _what, _argument))


@PATCH.on(BEFORE_STEP)
@in_turns
def spare_master_copies(optimizer: Optimizer) -> None:
    """Forgets replaced parameters that have a gradient, since those are master copies.

    The job gives them gradients, before the step or in its closure, and keeps them in sync with the model itself.
    """
    noted = replacements.get(optimizer)
    if not noted:
        return
    idle = {at for at, each in enumerate(parameters(optimizer)) if each.requires_grad and each.grad is None}
    for replacement in noted:
        replacement.names = {at: name for at, name in replacement.names.items() if at in idle}


@PATCH.on(AFTER_STEP)
@in_turns
def check(optimizer: Optimizer) -> None:
    noted = replacements.get(optimizer)
    if not noted:
        return
    spare_master_copies(optimizer)
    held = parameters(optimizer)
    stepped = {id(each) for one in optimizers.alive() for each in parameters(one)}
    proven = []
    for replacement in noted:
        current = replacement.parameters()
        in_the_model = set(map(id, current))
        replacement.names = {at: name for at, name in replacement.names.items() if id(held[at]) not in in_the_model}
        replacement.looks += 1
        if replacement.names and any(_has_a_gradient(each) and id(each) not in stepped for each in current):
            proven.append(replacement)
    noted[:] = [each for each in noted if each.names and each.looks < _MOST_LOOKS and not proven]
    if proven and is_distributed() and speaks(PATCH):
        stale = {at: name for each in proven for at, name in each.names.items()}
        PATCH.doubt(
            f"the optimizer that steps at {callsite.user_line()} was made before {proven[0].call}, which replaced "
            f"parameters such as `{text.printable(next(iter(proven[0].names.values())))}`. {len(stale)} of the "
            f"{len(held)} that it holds are no longer in the model, and had no gradient. The model has gradients that "
            "no torch.optim optimizer steps",
            "make the optimizer after that line.",
        )


def _has_a_gradient(parameter: Tensor) -> bool:
    return bool(parameter.is_leaf and parameter.grad is not None)  # FSDP1 leaves views there, whose .grad warns
