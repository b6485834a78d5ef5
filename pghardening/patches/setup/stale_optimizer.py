from __future__ import annotations

from functools import partial
from typing import Any, Iterator

from ...calls.table import BACKWARD
from ...core import callsite, text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from .._steps import AFTER_STEP, BEFORE_STEP, parameters
from ..replicas import _optimizers
from ._targets import FSDP1, FSDP2_GROUP, TO_EMPTY, is_distributed, speaks

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="The optimizer steps and the loss does not fall, because it was made before the model was sharded.",
    cause="Sharding, `to_empty` and `load_state_dict(assign=True)` give a model new parameters, but no optimizer.",
    remedy="Notes which of an optimizer's parameters those calls replace, and warns if it holds them at its step.",
    affected="Every torch release. The patch needs torch 2.0 or later.",
    link="https://github.com/huggingface/accelerate/issues/2665",
)
PATCH.uses(_optimizers.watched)


class _State:
    def __init__(self) -> None:
        # By the id of an optimizer, and then of a parameter: its name, and the call that has replaced it.
        self.replaced: dict[int, dict[int, tuple[str, str]]] = {}
        self.has_backward = False  # a backward pass has run since the last replacement


state = PATCH.keeps(_State)


def _note(what: str, modules: Any) -> Iterator[None]:
    optimizers, modules = _optimizers.alive(), modules if isinstance(modules, (list, tuple)) else [modules]
    before = (
        {id(each): (name, each) for module in modules for name, each in module.named_parameters()} if optimizers else {}
    )
    yield
    now = {id(each) for module in modules for each in module.parameters()} if before else set()
    gone, call = before.keys() - now, f"{what} at {callsite.user_line()}"
    for optimizer in optimizers if gone else ():
        held = {id(each): (before[id(each)][0], call) for each in parameters(optimizer) if id(each) in gone}
        if held:
            state.replaced.setdefault(id(optimizer), {}).update(held)
            state.has_backward = False


def _on_a_call(what: str, argument: str, invocation: Invocation) -> Iterator[None] | None:
    if what == "load_state_dict(assign=True)" and not invocation["assign"]:
        return None
    return _note(what, invocation[argument]) if invocation[argument] is not None else None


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
    PATCH.guard(_target)(partial(_on_a_call, _what, _argument))


@PATCH.guard(BACKWARD)
def note_backward(invocation: Invocation) -> None:
    state.has_backward = True


@PATCH.on(BEFORE_STEP)
def spare_master_copies(optimizer: Any) -> None:
    """Forgets replaced parameters that have a gradient, since those are master copies.

    The job gives them gradients, before the step or in its closure, and keeps them in sync with the model itself.
    """
    replaced = state.replaced.get(id(optimizer))
    for each in parameters(optimizer) if replaced else ():
        if replaced and each.grad is not None:
            replaced.pop(id(each), None)


@PATCH.on(AFTER_STEP)
def check(optimizer: Any) -> None:
    spare_master_copies(optimizer)
    replaced = state.replaced.pop(id(optimizer), {}) if state.has_backward else {}
    held = parameters(optimizer) if replaced else []
    stale = [replaced[id(each)] for each in held if id(each) in replaced and each.requires_grad]
    if stale and is_distributed() and speaks(PATCH):
        name, call = stale[0]
        PATCH.doubt(
            f"the optimizer that steps at {callsite.user_line()} was made before {call}, which replaced "
            f"{text.count(len(stale), 'parameter')} of its {len(held)}, such as `{text.printable(name)}`. It still "
            "holds the old ones, so the model's are never trained",
            "make the optimizer after that line.",
        )
