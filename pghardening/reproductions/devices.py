"""Reproduces the faults handled in patches/devices."""

from __future__ import annotations

import io

from ..core.patch import Unsupported
from ..core.upstream import dist, torch
from ._declaring import is_reported


def _require_two_gpus() -> None:
    if torch.cuda.device_count() < 2:
        raise Unsupported("needs two GPUs")


@is_reported(seconds=60)
def load_location(rank: int) -> None:
    _require_two_gpus()
    torch.cuda.set_device(rank)
    saved = [io.BytesIO()]
    if rank == 0:
        torch.save(torch.ones(4, device="cuda"), saved[0])
    dist.broadcast_object_list(saved)
    loaded = torch.load(io.BytesIO(saved[0].getvalue()))
    assert loaded.device.index == rank, "the tensor is on rank 0's GPU"


@is_reported(seconds=60)
def shared_gpu(rank: int) -> None:
    _require_two_gpus()
    dist.all_reduce(torch.ones(1, device="cuda"), group=dist.new_group(backend="nccl"))
