from pytorch_optimizer import DistributedMuon
from torch import nn

from . import fit, jobs, join, published


def muon(rank, world):
    """Seven matrices leave the last round with one, and the rest of it is padding."""
    join()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(7, 7) for _ in range(7))))
    weights, biases = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": weights, "use_muon": True}, {"params": biases, "use_muon": False}]
    yield from fit(model, DistributedMuon(groups))


PROJECT, JOBS = published("pytorch-optimizer"), jobs(muon)
