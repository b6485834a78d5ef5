"""Reproduces the faults handled in patches/training."""

from __future__ import annotations

import math
import time
from typing import Any, Callable

from ..core.upstream import dist, torch
from ._declaring import is_reported


def _train(steps: int, batch: Callable[[int], Any]) -> Any:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()
    return model


@is_reported()
def first_nan(rank: int) -> None:
    model = _train(5, lambda step: torch.full((1, 2), math.nan if (rank, step) == (1, 2) else 1.0))
    assert model.module.weight.isfinite().all(), "every rank's weights hold NaN"


@is_reported(seconds=30)
def slow_ranks(rank: int) -> None:
    def load_the_batch(step: int) -> Any:
        time.sleep(0.01 + 0.06 * rank)
        return torch.ones(1, 2)

    began = time.monotonic()
    _train(50, load_the_batch)
    assert time.monotonic() - began < 3, "every rank has the step time of the slowest"
