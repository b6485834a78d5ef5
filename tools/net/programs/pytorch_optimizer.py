from pytorch_optimizer import DeMo, DistributedMuon
from torch import nn

from . import fit, jobs, join, network, published


def muon(rank, world):
    """Seven matrices leave the last round with one, and the rest of it is padding."""
    join()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(7, 7) for _ in range(7))))
    weights, biases = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "use_muon": True}, {"params": biases, "use_muon": False}]
    yield from fit(model, DistributedMuon(groups))


def demo(rank, world):
    """It gathers compressed momenta, two calls at a time."""
    join()
    model = network()
    yield from fit(model, DeMo(model.parameters(), compression_top_k=4))


PROJECT, JOBS = published("pytorch-optimizer"), jobs(muon, demo)
