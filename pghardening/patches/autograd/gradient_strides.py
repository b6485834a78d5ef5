from __future__ import annotations

from importlib import import_module
from typing import Any

from ...core.guards import Invocation
from ...core.patch import Harm, Patch
from ...core.upstream import dist, torch
from ...ranks import facts
from ._functional import MODULE, backward

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="If the result of a `torch.distributed.nn.functional` collective is transposed or permuted, "
    "the elements of its gradient come back in the wrong places.",
    cause="Backward sends and receives a gradient as it lies in memory, which autograd decides on each rank alone.",
    remedy="Makes each gradient contiguous before it travels. That changes its order on the wire, so "
    "the patch stands down in a group with a member that lacks it.",
    affected="`broadcast`, `gather`, `reduce` and `all_gather` in torch 1.10, 2.4, 2.13 and 2.16; "
    "`all_reduce` too in 1.10 and 2.4.",
    link="https://github.com/pytorch/pytorch/issues/120386",
    order=-1,
)
facts.used_by(PATCH)

_NAMES = "_Broadcast _Gather _Scatter _Reduce _Reduce_Scatter _AllGatherBase _AlltoAll _AllReduce"


def _is_strided(gradient: Any) -> bool:
    return gradient is not None and gradient.layout == torch.strided and not gradient.is_contiguous()


@PATCH.guard(*map(backward, _NAMES.split()))
def pack(invocation: Invocation) -> None:
    """Says nothing: upstream is right if all ranks have the same strides, and one rank can't tell."""
    ctx, *gradients = invocation.args
    if any(map(_is_strided, gradients)) and facts.is_on_everywhere(PATCH, ctx.group):
        PATCH.fired += 1
        invocation.args = (ctx, *(each.contiguous() if _is_strided(each) else each for each in gradients))


@PATCH.guard(backward("_AllGather"))
def pack_and_announce(invocation: Invocation) -> None:
    ctx, *gradients = invocation.args
    # On Gloo upstream sends contiguous copies, and receives them into buffers with these gradients' order.
    is_permuted = any(_is_strided(each) and not torch.empty_like(each).is_contiguous() for each in gradients)
    if (
        is_permuted
        and len(gradients) > 1
        and dist.get_backend(ctx.group) is dist.Backend.GLOO
        and facts.is_on_everywhere(PATCH, ctx.group)
    ):
        PATCH.announce(
            f"on rank {dist.get_rank()}, the gradient of torch.distributed.nn.functional.all_gather is permuted in "
            "memory. It is now made contiguous first, since PyTorch would mix up its elements."
        )
    pack(invocation)


@PATCH.reproduction
def reproduce(rank: int) -> None:
    x, weights = torch.ones(2, 2, requires_grad=True), torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    import_module(MODULE).broadcast(x, 0).backward(weights.t().contiguous().t() if rank else weights)
    assert rank or x.grad.tolist() == [[0, 2], [0, 0]], f"twice [[0, 1], [0, 0]] added up to {x.grad.tolist()}"
