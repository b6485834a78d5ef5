from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, Patch
from ...core.upstream import dist, torch
from ._functional import MODULE, backward, forward

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="`all_reduce`, `reduce` and `reduce_scatter` of `torch.distributed.nn.functional` give wrong gradients "
    "for MAX, MIN and PRODUCT. The last two do so for AVG and PREMUL_SUM as well.",
    cause="The backward of `all_reduce` applies the op to the gradients. The other two treat every op as a sum.",
    remedy="Gives the gradient that `amax`, `amin`, `prod` or `mean` would in one process. For MAX, MIN and PRODUCT "
    "it keeps the input, and backward takes up to two more collectives.",
    affected="torch 1.10, 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/152131",
)

_NONLINEAR = ("MAX", "MIN", "PRODUCT")
_LINEAR = ("AVG", "PREMUL_SUM")


@PATCH.guard(forward("_AllReduce"))
def note_all_reduce(invocation: Invocation) -> Iterator[None]:
    return _note(invocation, "all_reduce", _NONLINEAR, invocation.args[3:])


@PATCH.guard(forward("_Reduce"))
def note_reduce(invocation: Invocation) -> Iterator[None]:
    return _note(invocation, "reduce", _NONLINEAR + _LINEAR, invocation.args[4:])


@PATCH.guard(forward("_Reduce_Scatter"))
def note_reduce_scatter(invocation: Invocation) -> Iterator[None]:
    return _note(invocation, "reduce_scatter", _NONLINEAR + _LINEAR, invocation.args[4:])


def _note(invocation: Invocation, call: str, wrong_ops: tuple[str, ...], inputs: Any) -> Iterator[None]:
    ctx, op = invocation["ctx"], invocation["op"]
    if op == dist.ReduceOp.SUM or not any(ctx.needs_input_grad):
        return
    name = next((each for each in wrong_ops if hasattr(dist.ReduceOp, each) and op == getattr(dist.ReduceOp, each)), "")
    if name == "PREMUL_SUM" or (name and dist.get_world_size(invocation["group"]) > 1):
        yield
        if name in _NONLINEAR:
            ctx.save_for_backward(*inputs)
        ctx.pghardening_reduction = call, name, op, len(inputs)


@PATCH.guard(backward("_AllReduce"), backward("_Reduce"), backward("_Reduce_Scatter"))
def differentiate_the_op(invocation: Invocation) -> None:
    noted = getattr(invocation["ctx"], "pghardening_reduction", None)
    if noted:
        call, name, op, count = noted
        PATCH.announce(
            f"on rank {dist.get_rank()}, torch.distributed.nn.functional.{call} with ReduceOp.{name} now gives "
            "the gradient of that op. PyTorch's own backward is not right for it."
        )
        invocation.function = partial(_backward, invocation.function, name, op, count)


def _backward(upstream: Any, name: str, op: Any, count: int, ctx: Any, gradient: Any) -> Any:
    """The gradient of a sum, times the op's derivative by this rank's input."""
    ctx.op = dist.ReduceOp.SUM
    results = upstream(ctx, gradient)
    if name in _LINEAR:
        slopes = [1 / dist.get_world_size(ctx.group) if name == "AVG" else op.__getstate__()[1]] * count
    else:
        inputs = ctx.saved_tensors
        flat = torch.cat([each.reshape(-1) for each in inputs])
        slope = _of_product(flat, ctx.group) if name == "PRODUCT" else _of_extreme(flat.detach(), op, ctx.group)
        slopes = [part.view(each.shape) for part, each in zip(slope.split([each.numel() for each in inputs]), inputs)]
    return (*results[:-count], *(total * slope for total, slope in zip(results[-count:], slopes)))


def _of_product(own: Any, group: Any) -> Any:
    """The product of the others. Dividing the result by `own` would fail at zero."""
    factors = list(import_module(MODULE)._AllGather.apply(group, own))
    del factors[dist.get_rank(group)]
    return torch.stack(factors).prod(0).conj()


def _of_extreme(own: Any, op: Any, group: Any) -> Any:
    """Ranks that tie share the gradient evenly."""
    extreme = own.clone()
    dist.all_reduce(extreme, op, group)
    holds = own == extreme
    holders = holds.int()
    dist.all_reduce(holders, group=group)
    return holds.to(own.dtype) / holders


@PATCH.reproduction
def reproduce(rank: int) -> None:
    x = torch.tensor([1.0 + rank], requires_grad=True)
    import_module(MODULE).all_reduce(x, dist.ReduceOp.MAX).backward()
    assert x.grad.item() == 2 * rank, f"rank {rank} got the gradient {x.grad.item()} from a maximum that rank 1 holds"
