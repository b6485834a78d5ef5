from muon import Muon, MuonWithAuxAdam
from torch import nn

from . import fit, jobs, join, published


def matrices(world):
    """The last round is padded: with one scratch tensor, which four ranks repeat."""
    return nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(7, 7) for _ in range(min(2 * world - 1, 6)))))


def optimizers(rank, world):
    join()
    model = matrices(world)
    weights, biases = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    yield from fit(model, Muon(weights))
    groups = [{"params": weights, "use_muon": True}, {"params": biases, "use_muon": False}]
    yield from fit(model, MuonWithAuxAdam(groups))


PROJECT, JOBS = published("muon-optimizer"), jobs(optimizers, worlds=(2, 3, 4))
