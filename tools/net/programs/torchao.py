from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchao import optim

from . import jobs, join, published
from ._resumes import Trainer, resumed

# CPUOffloadOptimizer needs a GPU.
OPTIMIZERS = (
    optim.Adam8bit,
    optim.AdamW8bit,
    optim.Adam4bit,
    optim.AdamW4bit,
    optim.AdamFp8,
    optim.AdamWFp8,
    optim._AdamW,
)


def trainer(parallelise, make_optimizer):
    """Only a shard of 4,096 numbers or more has quantised state, so the weight's is and the bias's is not."""
    torch.manual_seed(0)
    model = parallelise(nn.Linear(128, 96))
    return Trainer(model, make_optimizer(model.parameters(), lr=0.01))


@torch.compiler.set_stance("force_eager")  # each optimizer would compile its step for each parameter
def resumes(parallelise):
    return [list(resumed(partial(trainer, parallelise, each))) for each in OPTIMIZERS]


def ddp(rank, world):
    join()
    yield from resumes(nn.parallel.DistributedDataParallel)


def fsdp2(rank, world):
    join()
    yield from resumes(partial(fully_shard, mesh=dist.device_mesh.init_device_mesh("cpu", (world,))))


PROJECT, JOBS = published("torchao"), jobs(ddp, fsdp2)
