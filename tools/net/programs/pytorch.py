import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from . import fit, jobs, join, network, published, samples


def mesh(world):
    return dist.device_mesh.init_device_mesh("cpu", (world,))


def ddp(rank, world):
    join()
    model = nn.parallel.DistributedDataParallel(network())
    yield from fit(model)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    yield from fit(model, optimizer)
    optimizer.consolidate_state_dict()
    with model.join():
        for batch in samples(2 + rank, 5, 7):
            model(batch).sum().backward()
    yield list(model.parameters())


def fsdp2(rank, world):
    join()
    model = fully_shard(network(), mesh=mesh(world))
    yield from fit(model)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    set_model_state_dict(model, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    yield whole, model.state_dict()


def tensor_parallel(rank, world):
    join()
    plan = {"0": ColwiseParallel(use_local_output=False), "2": RowwiseParallel()}
    yield from fit(parallelize_module(network(), mesh(world), plan))


def pipelining(rank, world):
    join()
    last = 2 * world - 1
    schedules = {"GPipe": [rank], "1F1B": [rank], "ZBVZeroBubble": [rank, last - rank]}
    schedules.update(dict.fromkeys(["Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"], (rank, rank + world)))
    for name, places in schedules.items():
        parts = nn.ModuleList(network() for _ in places)
        count, cpu = len(places) * world, torch.device("cpu")
        stages = [PipelineStage(part, place, count, cpu) for part, place in zip(parts, places)]
        schedule = get_schedule_class(name)(stages if stages[1:] else stages[0], 6, loss_fn=nn.MSELoss())
        optimizer = torch.optim.SGD(parts.parameters(), 0.1)
        for batch in samples(3, 12, 7):
            optimizer.zero_grad()
            losses = []
            schedule.step(*([] if rank else [batch]), target=batch, losses=losses)
            optimizer.step()
            yield losses, list(parts.parameters())


def checkpointing(rank, world):
    join()
    saved, loaded = (fully_shard(network(), mesh=mesh(world)) for _ in range(2))
    yield from fit(saved)
    checkpoint.async_save(saved.state_dict(), checkpoint_id="checkpoint").result()
    state = loaded.state_dict()
    checkpoint.load(state, checkpoint_id="checkpoint")
    loaded.load_state_dict(state)
    yield from fit(loaded)


def compiled(rank, world):
    """A collective inside the graph, one at a graph break, and a backward pass in compiled code."""
    join()
    model = nn.parallel.DistributedDataParallel(network())

    @torch.compile(backend="aot_eager")
    def loss_of(batch):
        scale = batch.abs().mean()
        dist.all_reduce(scale)
        dist.barrier()
        shift = batch.sum()
        dist.all_reduce(shift, async_op=True).wait()
        model(batch).sum().backward()
        return model(batch / scale + shift / 100).square().mean()

    yield from fit(model, loss_of=loss_of)
    assert counters["stats"]["unique_graphs"]
    yield counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


PROJECT, JOBS = published("torch"), jobs(ddp, fsdp2, tensor_parallel, pipelining, checkpointing, compiled)
