from __future__ import annotations

from types import GeneratorType
from typing import Any, Iterator
from weakref import WeakSet, WeakValueDictionary

from ...core import callsite
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import torch
from ...ranks import facts
from .._steps import parameters
from ._targets import speaks

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="Under FSDP1 or a pipeline, clipping lets large gradients through, or the ranks' loss scales come apart.",
    cause="`clip_grad_norm_` and `GradScaler` see only their own rank's tensors, which are a part of the model.",
    remedy="Warns, in their first calls, if they are given FSDP1's shards or a pipeline stage's parameters.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/72548",
)
PATCH.probe(facts.require_audit)

_FIRST_CALLS = 8  # how many calls are checked after each new model
_NO_LIMIT = 1e6  # with a max_norm this large, the call only measures the norm


class _State:
    def __init__(self) -> None:
        self.handles: WeakSet[Any] = WeakSet()  # FSDP1's FlatParamHandles
        self.stages: WeakValueDictionary[int, Any] = WeakValueDictionary()  # the pipeline stages' modules
        self.calls_left = 0


state = PATCH.keeps(_State)


@PATCH.guard(Target("torch.distributed.fsdp._flat_param", "FlatParamHandle.shard", "self", optional=True))
def note_the_shard(invocation: Invocation) -> None:
    state.handles.add(invocation["self"])
    state.calls_left = _FIRST_CALLS


@PATCH.guard(Target("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__", "self", optional=True))
def note_the_stage(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None and invocation["self"].group_size > 1:
        state.stages[id(invocation["self"].submod)] = invocation["self"].submod
        state.calls_left = _FIRST_CALLS


def _part_of_the_model(given: list[Any]) -> str:
    """Returns "shards" for FSDP1's shards, "stage" for a pipeline stage's parameters, and otherwise ""."""
    state.calls_left -= 1
    ids = set(map(id, given))
    for handle in list(state.handles):
        flat = handle.flat_param
        is_sharded = handle.uses_sharded_strategy and handle.world_size > 1 and handle.is_sharded(flat)
        if is_sharded and not ids.isdisjoint(map(id, [flat, *(flat._params or ())])):
            return "shards"
    return (
        "stage" if any(id(each) in ids for stage in list(state.stages.values()) for each in stage.parameters()) else ""
    )


@PATCH.guard(Target("torch.nn.utils.clip_grad", "clip_grad_norm_", "parameters max_norm", is_inlined=True))
def check_the_clipping(invocation: Invocation) -> None:
    given, limit = invocation["parameters"], invocation["max_norm"]
    if state.calls_left <= 0 or not isinstance(limit, (int, float)) or limit >= _NO_LIMIT:
        return
    if isinstance(given, GeneratorType):
        given = list(given)
        invocation["parameters"] = (each for each in given)  # still a generator, since upstream checks for one
    part = _part_of_the_model(list(given) if isinstance(given, (list, tuple)) else [given])
    fixes = {
        "shards": "call FSDP's own `model.clip_grad_norm_(limit)`.",
        "stage": "sum the squares of `get_total_norm` over the pipeline's ranks, and pass the root of that to "
        "`torch.nn.utils.clip_grads_with_norm_`.",
    }
    if part and speaks(PATCH):
        what = "FSDP shards" if part == "shards" else "pipeline stage"
        PATCH.doubt(
            f"clip_grad_norm_ at {callsite.user_line()} takes the norm of this rank's {what} alone, not of the model",
            fixes[part],
        )


@PATCH.guard(Target("torch.amp.grad_scaler", "GradScaler.step", "self optimizer", optional=True))
def check_the_scaler(invocation: Invocation) -> None:
    scaler, optimizer = invocation["self"], invocation["optimizer"]
    # A subclass may share its overflows with the other ranks, so only torch's own GradScaler is checked.
    is_plain = (
        state.calls_left > 0 and type(scaler).__module__.startswith("torch.") and type(scaler).__name__ == "GradScaler"
    )
    if is_plain and scaler.is_enabled() and isinstance(optimizer, torch.optim.Optimizer):
        part = _part_of_the_model(parameters(optimizer))
        if part and speaks(PATCH):
            PATCH.doubt(
                f"the GradScaler at {callsite.user_line()} sees an overflow only in this rank's {part}, so some ranks "
                "will skip a step that others take",
                "use `ShardedGradScaler` from torch.distributed.fsdp.sharded_grad_scaler, over all the model's ranks.",
            )
