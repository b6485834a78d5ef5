from __future__ import annotations

from time import monotonic
from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Phase
from ...core.upstream import dist, torch, torch_release
from ...ranks import facts, lifetime
from ._functional import backward

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    bug="Gradients of transposed results of collectives come back scrambled.",
    symptom="If the result of a `torch.distributed.nn.functional` collective is transposed or permuted, "
    "the elements of its gradient come back in the wrong places.",
    cause="Backward sends and receives a gradient as it lies in memory, which autograd decides on each rank alone.",
    remedy="Makes each gradient contiguous before it travels. That changes its order on the wire, so "
    "the patch stands down in a group with a member that lacks it.",
    affected="`broadcast`, `gather`, `reduce` and `all_gather` in torch 1.10, 2.4, 2.13 and 2.16; "
    "`all_reduce` too in 1.10 and 2.4.",
    link="https://github.com/pytorch/pytorch/issues/120386",
    phase=Phase.ARGUMENTS,
)
PATCH.uses(lifetime.meeting)

_NAMES = "_Broadcast _Gather _Scatter _Reduce _Reduce_Scatter _AllGatherBase _AlltoAll _AllReduce"
_LAG_SECONDS = 10  # how far a peer's host may lag behind, on a backend whose calls return at once

# By group and layout: when this rank first made such a gradient contiguous. It becomes None once we know whether all
# the members have that layout.
packed: dict[tuple[int, str], float | None] = PATCH.keeps(dict)


def _is_strided(gradient: Any) -> bool:
    return gradient is not None and gradient.layout == torch.strided and not gradient.is_contiguous()


def _order(gradient: Any) -> list[int]:
    """Returns the order in memory of the dimensions of upstream's copy of the gradient, or [] if it is contiguous."""
    like = torch.empty_like(gradient, device="meta") if _is_strided(gradient) else None
    if like is None or like.is_contiguous():
        return []
    return sorted((dim for dim in range(like.dim()) if like.shape[dim] > 1), key=like.stride, reverse=True)


@PATCH.guard(*map(backward, _NAMES.split()), backward("_AllGather"))
def pack(invocation: Invocation) -> Iterator[None]:
    ctx, *gradients = invocation.args
    if not any(map(_is_strided, gradients)) or not facts.is_on_everywhere(PATCH, ctx.group):
        return
    PATCH.fired += 1
    invocation.args = (ctx, *(each.contiguous() if _is_strided(each) else each for each in gradients))
    name, orders = type(ctx).__name__[: -len("Backward")], [_order(each) for each in gradients]
    if not any(orders) or dist.get_world_size(ctx.group) == 1:
        return
    is_gloo = dist.get_backend(ctx.group) is dist.Backend.GLOO
    # Upstream sends contiguous copies, but receives them into buffers that have these gradients' memory order.
    if name == "_AllGather" and is_gloo:
        _announce()
    elif name in ("_Broadcast", "_Gather", "_Reduce") or (name == "_AllReduce" and torch_release() < (2, 6)):
        yield from _announce_unless_all_agree(ctx.group, f"{name}{sorted(set(map(tuple, orders)))}", is_gloo)


def _announce_unless_all_agree(group: Any, layout: str, is_gloo: bool) -> Iterator[None]:
    """Announces the repair, unless every member's gradient has this layout, in which case upstream is right too.

    Each member that has the layout publishes that before its collective.
    """
    key, topic = (id(group), layout), f"{PATCH.name}{layout}"
    if key not in packed:
        packed[key] = monotonic()
        facts.publish(group, topic, True)
    yield
    since = packed[key]
    if since is None:
        return
    if len(facts.collect(group, topic)) < dist.get_world_size(group):
        if not is_gloo and monotonic() - since < _LAG_SECONDS:
            return
        _announce()
    packed[key] = None


def _announce() -> None:
    PATCH.announce(
        f"on rank {dist.get_rank()}, the gradient of a torch.distributed.nn.functional collective is permuted in "
        "memory. It is now made contiguous first, since PyTorch would mix up its elements."
    )
