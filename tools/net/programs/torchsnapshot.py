import torch
from torchsnapshot import Snapshot, StateDict

from . import fit, jobs, join, network, published


def snapshots(rank, world):
    join()
    saved, loaded = (torch.nn.parallel.DistributedDataParallel(network()) for _ in range(2))
    yield from fit(saved)
    state = {"model": saved, "own": StateDict(seen=torch.randn(3 + rank))}
    for snapshot in (Snapshot.take("now", state), Snapshot.async_take("later", state).wait()):
        own = StateDict(seen=torch.zeros(3 + rank))
        snapshot.restore({"model": loaded, "own": own})
        yield loaded.state_dict(), own["seen"]


PROJECT, JOBS = published("torchsnapshot"), jobs(snapshots)
