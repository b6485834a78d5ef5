"""Reproduces the faults handled in patches/setup."""

from __future__ import annotations

import os
import tempfile
import time
from importlib import import_module
from typing import Any, Iterable

from ..core.patch import Unsupported
from ..core.upstream import dist, torch, torch_release
from ._declaring import is_reported


def _sharded(model: Any) -> Any:
    if torch_release() < (2, 8):
        raise Unsupported("needs fully_shard on the CPU, of torch 2.8 or later")
    mesh = import_module("torch.distributed.device_mesh").init_device_mesh("cpu", (2,))
    return import_module("torch.distributed.fsdp").fully_shard(model, mesh=mesh)


def _train(model: Any, batches: Iterable[Any], optimizer: Any = None) -> None:
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def _let_the_ranks_compare() -> None:
    time.sleep(1.5)
    dist.barrier()


@is_reported()
def same_data(rank: int) -> None:
    torch.manual_seed(0)
    _train(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), torch.randn(8, 4, 2))
    _let_the_ranks_compare()
    raise AssertionError("both ranks have trained on the same batches")


@is_reported()
def dataset_order(rank: int) -> None:
    torch.manual_seed(rank)
    training, _ = torch.utils.data.random_split(range(64), [48, 16])
    list(torch.utils.data.DistributedSampler(training))
    _let_the_ranks_compare()
    raise AssertionError("each rank trains on the other's validation samples")


@is_reported()
def stale_optimizer(rank: int) -> None:
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = _sharded(model).weight.full_tensor()
    _train(model, torch.ones(1, 4, 2), optimizer)
    assert not torch.equal(before, model.weight.full_tensor()), "the step has changed nothing"


@is_reported()
def never_filled(rank: int) -> None:
    model = torch.nn.Linear(2, 2, device="meta")
    model.register_buffer("inv_freq", torch.arange(9.0, device="meta"), persistent=False)
    model.to_empty(device="cpu").reset_parameters()
    _train(model, torch.ones(1, 4, 2))
    assert torch.equal(model.inv_freq, torch.arange(9.0)), "the buffer holds garbage"


@is_reported()
def paired_by_position(rank: int) -> None:
    model = torch.nn.Linear(2, 2)
    for name in ["near", "far"][:: -1 if rank else 1]:
        model.register_buffer(name, torch.tensor(len(name)))
    torch.nn.parallel.DistributedDataParallel(model)
    _let_the_ranks_compare()
    assert model.far == 3, "the two buffers have been swapped"


@is_reported()
def stale_weights(rank: int) -> None:
    model = _sharded(torch.nn.Linear(2, 2))
    batch = torch.ones(1, 2)
    shard = model.bias
    with torch.no_grad():
        before = model(batch)
        shard += 1
        assert not torch.equal(before, model(batch)), "the model answers with its old weights"


@is_reported()
def local_norms(rank: int) -> None:
    if torch_release() < (2, 6):
        raise Unsupported("needs FSDP on the CPU, of torch 2.6 or later")
    wrap = import_module("torch.distributed.fsdp").FullyShardedDataParallel
    model = wrap(torch.nn.Linear(4, 4), device_id=torch.device("cpu"))
    model(torch.ones(1, 4)).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    square = sum(each.grad.square().sum() for each in model.parameters())
    dist.all_reduce(square)
    assert square < 1.01, "the model's norm is above the limit"


@is_reported()
def one_file(rank: int) -> None:
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        for _ in range(8):
            dist.barrier()
            torch.save(torch.full((1 << 21,), rank), os.path.join(folder[0], "last.pt"))
        _let_the_ranks_compare()
    raise AssertionError("both ranks have written one file at once")
