from __future__ import annotations

from types import GeneratorType
from typing import Any, Iterator, NamedTuple

from ...core import callsite, device
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.modules import parameters_in
from ...core.patch import Harm, Kind, Patch, Target
from ...core.upstream import torch
from ...peers import job
from ...steps.optimizers import parameters
from ...steps.samples import Sample, readable, sample
from ._targets import speaks

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    symptom="Under FSDP1 or a pipeline, clipping lets large gradients through, or the ranks' loss scales come apart.",
    cause="`clip_grad_norm_` and `GradScaler` see only their own rank's tensors, which are a part of the model.",
    remedy="Warns if one of the first calls of `clip_grad_norm_` scales FSDP1's shards by their own norm.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/72548",
)
PATCH.uses(job.launches_and_waits)
HINTS = PATCH.part(
    Kind.HINT, "Warns if a pipeline stage is clipped alone, or a plain `GradScaler` steps a part of the model."
)

_FIRST_CALLS = 32  # how many calls are checked after each new model
_NO_LIMIT = 1e6  # with a max_norm this large, the call only measures the norm


class _Clipping(NamedTuple):
    norm: Sample
    limit: float
    line: str


class _State:
    def __init__(self) -> None:
        self.handles: IdentityMap[None] = IdentityMap()  # FSDP1's FlatParamHandles
        self.stages: IdentityMap[None] = IdentityMap()  # the pipeline stages' modules
        self.calls_left = 0
        self.clippings: list[_Clipping] = []  # of shards, until their norms have reached the host


state = PATCH.keeps(_State)


@PATCH.guard(Target("torch.distributed.fsdp._flat_param", "FlatParamHandle.shard", "self", optional=True))
def note_the_shard(invocation: Invocation) -> None:
    state.handles[invocation["self"]] = None
    state.calls_left = _FIRST_CALLS


@HINTS.guard(Target("torch.distributed.pipelining.stage", "_PipelineStageBase.__init__", "self", optional=True))
def note_the_stage(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None and invocation["self"].group_size > 1:
        state.stages[invocation["self"].submod] = None
        state.calls_left = _FIRST_CALLS


def _has_shards(given: list[Any]) -> bool:
    """Returns whether another rank holds a part of one of these parameters."""
    ids = set(map(id, given))
    for handle in state.handles:
        flat = handle.flat_param
        if not (handle.uses_sharded_strategy and handle.world_size > 1 and handle.is_sharded(flat)):
            continue
        originals = zip(flat._params or (), flat._shapes)
        if id(flat) in ids or any(id(each) in ids and each.numel() < shape.numel() for each, shape in originals):
            return True
    return False


def _is_of_a_stage(given: list[Any]) -> bool:
    ids = set(map(id, given))
    return any(id(each) in ids for stage in state.stages for each in parameters_in(stage))


@PATCH.guard(Target("torch.nn.utils.clip_grad", "clip_grad_norm_", "parameters max_norm", is_inlined=True))
def check_the_clipping(invocation: Invocation) -> Iterator[None]:
    _judge_the_clippings()
    given = invocation["parameters"]
    limit = invocation["max_norm"]
    if state.calls_left <= 0 or type(limit) not in (int, float) or limit >= _NO_LIMIT:
        return
    if not (speaks(PATCH) or speaks(HINTS)):
        return
    state.calls_left -= 1
    if isinstance(given, GeneratorType):  # note what upstream takes from it
        taken: list[Any] = []
        invocation["parameters"] = _noting(given, taken)
        given = taken
    yield
    tensors = list(given) if type(given) in (list, tuple) else [given]
    norm = readable(invocation.result)
    if norm is not None and speaks(PATCH) and _has_shards(tensors) and not device.is_capturing():
        taken_norm = sample([norm])
        if taken_norm:
            state.clippings.append(_Clipping(taken_norm, limit, callsite.user_line()))
        _judge_the_clippings()
    elif len(tensors) > 1 and _is_of_a_stage(tensors):
        HINTS.doubt(
            f"clip_grad_norm_ at {callsite.user_line()} takes the norm of this rank's pipeline stage alone, not of the "
            "model. That may be meant",
            "sum the squares of `get_total_norm` over the pipeline's ranks, and pass the root of that to "
            "`torch.nn.utils.clip_grads_with_norm_`.",
        )


def _noting(items: Iterator[Any], taken: list[Any]) -> Iterator[Any]:
    for item in items:
        taken.append(item)
        yield item


def _judge_the_clippings() -> None:
    while state.clippings and not device.is_capturing() and state.clippings[0].norm.is_ready:
        clipping = state.clippings.pop(0)
        if clipping.norm.read()[0][0] > clipping.limit:
            PATCH.doubt(
                f"clip_grad_norm_ at {clipping.line} has scaled this rank's FSDP shards by their own norm, not by the "
                "model's. Unless that is meant, the result depends on the number of ranks",
                "call FSDP's own `model.clip_grad_norm_(limit)`.",
                once=clipping.line,
            )


@HINTS.guard(Target("torch.amp.grad_scaler", "GradScaler.step", "self optimizer", optional=True))
def check_the_scaler(invocation: Invocation) -> None:
    scaler = invocation["self"]
    optimizer = invocation["optimizer"]
    # A subclass may share its overflows with the other ranks, so only torch's own GradScaler is checked.
    is_plain = type(scaler).__module__.startswith("torch.") and type(scaler).__name__ == "GradScaler"
    if state.calls_left <= 0 or not (is_plain and scaler.is_enabled() and isinstance(optimizer, torch.optim.Optimizer)):
        return
    state.calls_left -= 1
    stepped = parameters(optimizer)
    part = "shards" if _has_shards(stepped) else "stage"
    if (part == "shards" or _is_of_a_stage(stepped)) and speaks(HINTS):
        HINTS.doubt(
            f"the GradScaler at {callsite.user_line()} looks for an overflow only in this rank's {part}. Unless the "
            "job shares what it finds, some ranks can skip a step that others take",
            "use `ShardedGradScaler` from torch.distributed.fsdp.sharded_grad_scaler, over all the model's ranks.",
        )
