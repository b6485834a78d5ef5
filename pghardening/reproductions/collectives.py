"""Reproduces the faults handled in patches/collectives."""

from __future__ import annotations

import multiprocessing
import time
from importlib import import_module
from typing import Any

from ..core.patch import Unsupported
from ..core.upstream import dist, torch, torch_release
from ._declaring import is_reported, works


def _in_child(pipe: Any) -> None:
    try:
        dist.all_reduce(torch.ones(1))
    except RuntimeError as error:
        pipe.send(error)


@is_reported()
def dtypes(rank: int) -> None:
    dist.all_reduce(torch.ones(2, dtype=torch.int16))


@is_reported()
def forked_child(rank: int) -> None:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_in_child, args=(writer,))
    child.start()
    answered = reader.poll(3)
    child.kill()
    raise reader.recv() if answered else TimeoutError("the child hangs")


@is_reported()
def gloo_device(rank: int) -> None:
    if torch_release() < (1, 9):
        raise Unsupported("this release has no second device without a GPU")
    if torch_release() < (2, 0):
        return dist.all_reduce(torch.ones(2, device="meta"))  # type: ignore[no-any-return]
    import_module("torch._lazy.ts_backend").init()
    tensor = torch.ones(2, device="lazy")
    dist.all_reduce(tensor)
    assert tensor.cpu().tolist() == [2, 2], f"1 + 1 gave {tensor.cpu().tolist()}"


@is_reported()
def overlap(rank: int) -> None:
    outputs = [torch.zeros(1)] * 2
    dist.all_gather(outputs, torch.tensor([rank + 1.0]))
    raise AssertionError(f"gathering 1 and 2 gave {[each.item() for each in outputs]}")


@works(seconds=5)
def p2p_handles(rank: int) -> None:
    received = torch.zeros(1)
    if rank == 0:
        dist.isend(torch.ones(1), 1)
    else:
        time.sleep(0.3)
        dist.recv(received, 0)
        assert received.item() == 1, f"received {received.item()}"
    dist.barrier()


@is_reported()
def peer_ranks(rank: int) -> None:
    dist.send(torch.ones(1), 2)


@is_reported()
def split_sizes(rank: int) -> None:
    if torch_release() < (1, 7):
        raise Unsupported("Gloo lacks all_to_all_single in this release")
    output = torch.zeros(3, 2)
    dist.all_to_all_single(output, torch.arange(6.0).view(3, 2) + 10 * rank)
    raise AssertionError(f"3 rows were cut in two: {output.tolist()}")


@works()
def stacked_form(rank: int) -> None:
    if torch_release() < (2, 2):
        raise Unsupported("Gloo lacks this call in this release")
    output = torch.zeros(2, 3)
    dist.all_gather_into_tensor(output, torch.full((3,), float(rank)))
    assert output.tolist() == [[0, 0, 0], [1, 1, 1]], f"gathered {output.tolist()}"


@works()
def strided_views(rank: int) -> None:
    matrix = torch.tensor([[1.0, 7.0], [2.0, 7.0]])
    dist.all_reduce(matrix[:, 0])
    assert matrix.tolist() == [[2, 7], [4, 7]], f"summing column 0 of [[1, 7], [2, 7]] gave {matrix.tolist()}"
