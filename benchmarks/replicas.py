"""The time that replica_drift takes after a backward pass, for models of 10 and 100 million parameters."""

import time
from functools import partial
from statistics import median

import torch
from harness import on_ranks, show, switch

from pghardening.patches.replicas import replica_drift


def check_time(width, rank):
    """As a share of the whole step, which has a batch of one row, and by itself."""
    switch("on")
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
    )
    (replicas,), checks, steps = replica_drift.state.watched, [], []
    check = replicas.after_backward

    def timed_check():
        start = time.perf_counter()
        check()
        checks.append(time.perf_counter() - start)

    replicas.after_backward = timed_check
    for _ in range(30):
        start = time.perf_counter()
        model(torch.ones(1, width)).sum().backward()
        steps.append(time.perf_counter() - start)
    return median(checks), median(steps)


if __name__ == "__main__":
    for width in (790, 2500):
        check, step = on_ranks(partial(check_time, width))[0]
        print(f"{16 * width * width / 1e6:.0f} million parameters in 32 tensors")
        show("one check", check * 1e6, unit="us")
        show("its share of a step with one row", 100 * check / step, unit="%")
