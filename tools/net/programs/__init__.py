"""One module a project. It gives its name as PROJECT, and its JOBS as (title, ranks, function).

Each rank calls the function with its rank and the world size. What that yields is compared bit for bit.
A function may carry `planted`, the place of its mistake; `optional`, to be left out unless it passes on stock; and
`project`, for a row of its own. No program imports pghardening. This file holds what they share.
"""

from importlib.metadata import version

import torch
import torch.distributed as dist
from torch import nn

STEPS = 6


def published(package):
    return f"{package} {version(package)}"


def jobs(*functions, worlds=(2, 3)):
    return [(function.__name__, world, function) for world in worlds for function in functions]


def join():
    dist.init_process_group("gloo")


def network():
    """The same on every rank. Neither 2 nor 3 divides any of its sizes."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(7, 13), nn.ReLU(), nn.Linear(13, 7))


def samples(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def fit(model, optimizer=None, loss_of=None):
    """Each rank has its own data. Yields the mean losses, and then the weights."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for batch in samples(STEPS, 5, 7, seed=dist.get_rank()):
        optimizer.zero_grad()
        loss = loss_of(batch) if loss_of else model(batch).square().mean()
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        yield total
    yield list(model.parameters())
