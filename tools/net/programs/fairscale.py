import torch
from fairscale.nn.data_parallel import ShardedDataParallel
from fairscale.nn.model_parallel import ColumnParallelLinear, RowParallelLinear, initialize_model_parallel
from fairscale.optim import OSS, AdaScale

from . import fit, jobs, join, network, published


def sharded(rank, world):
    join()
    for buffer_size in (0, 128):
        model = network()
        optimizer = OSS(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        yield from fit(ShardedDataParallel(model, optimizer, reduce_buffer_size=buffer_size), optimizer)
        yield optimizer.clip_grad_norm(1.0)
        optimizer.consolidate_state_dict()
        yield None if rank else optimizer.state_dict()["state"]


def adascale(rank, world):
    join()
    model = torch.nn.parallel.DistributedDataParallel(network())
    yield from fit(model, AdaScale(torch.optim.SGD(model.parameters(), 0.1)))


def model_parallel(rank, world):
    join()
    initialize_model_parallel(world)
    yield from fit(torch.nn.Sequential(ColumnParallelLinear(7, 12), RowParallelLinear(12, 7)))


PROJECT, JOBS = published("fairscale"), jobs(sharded, adascale, model_parallel)
