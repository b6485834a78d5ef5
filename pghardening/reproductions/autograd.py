"""Reproduces the faults handled in patches/autograd."""

from __future__ import annotations

from importlib import import_module

from ..core.patch import Unsupported
from ..core.upstream import dist, torch, torch_release
from ._declaring import is_reported, works

_FUNCTIONAL = "torch.distributed.nn.functional"


@is_reported()
def fsdp_unused_params(rank: int) -> None:
    if torch_release() < (2, 8):
        raise Unsupported("needs fully_shard on the CPU, of torch 2.8 or later")

    class Experts(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.left, self.right = (torch.nn.Parameter(torch.ones(2)) for _ in range(2))

        def forward(self) -> object:
            return (self.right if rank else self.left).sum()

    mesh = import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (2,))
    model = import_module("torch.distributed.fsdp").fully_shard(Experts(), mesh=mesh)
    model().backward()
    gradients = [None if each.grad is None else each.grad.to_local().item() for each in model.parameters()]
    assert gradients == [0.5, 0.5], f"two experts, one used by each rank, got the gradients {gradients}"


@works()
def gradient_strides(rank: int) -> None:
    x = torch.ones(2, 2, requires_grad=True)
    weights = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    import_module(_FUNCTIONAL).broadcast(x, 0).backward(weights.t().contiguous().t() if rank else weights)
    assert rank or x.grad.tolist() == [[0, 2], [0, 0]], f"twice [[0, 1], [0, 0]] added up to {x.grad.tolist()}"


@is_reported()
def reduce_op_gradients(rank: int) -> None:
    x = torch.tensor([1.0 + rank], requires_grad=True)
    import_module(_FUNCTIONAL).all_reduce(x, dist.ReduceOp.MAX).backward()
    assert x.grad.item() == 2 * rank, f"rank {rank} got the gradient {x.grad.item()} from a maximum that rank 1 holds"


@works(world=3)
def subgroup_gradients(rank: int) -> None:
    functional = import_module(_FUNCTIONAL)
    group = dist.new_group([1, 2])
    if rank:
        x = torch.ones(1, requires_grad=True)
        functional.broadcast(x, 1, group).backward()
        assert rank == 2 or x.grad.item() == 2, f"the source of a broadcast to 2 ranks got the gradient {x.grad.item()}"
        functional.gather(x, 1, group)
