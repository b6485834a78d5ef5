"""Its Manager is left out, since that listens on every interface."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torchft.checkpointing.pg_transport import PGTransport
from torchft.process_group import ProcessGroupGloo

from . import fit, jobs, join, network, published

TIMEOUT = timedelta(seconds=120)


def quorums(rank, world):
    """One group, whose members change in place: all, all but the last, and all in reverse."""
    join()
    group = ProcessGroupGloo(TIMEOUT)
    for quorum, members in enumerate([range(world), range(world - 1), range(world)[::-1]]):
        if rank in members:
            store, place = f"127.0.0.1:{os.environ['MASTER_PORT']}/quorum{quorum}", members.index(rank)
            group.configure(store, str(rank), place, len(members))
            total, parts = torch.randn(5), [torch.empty(5) for _ in members]
            dist.all_gather(parts, total, group=group)
            dist.all_reduce(total, group=group)
            yield total, parts
        dist.barrier()
    transport, model = PGTransport(group, TIMEOUT, torch.device("cpu")), network()
    yield from fit(model)
    if place == 0:
        transport.send_checkpoint(list(range(1, world)), 1, model.state_dict(), TIMEOUT)
    else:
        yield transport.recv_checkpoint(0, transport.metadata(), 1, TIMEOUT)


PROJECT, JOBS = published("torchft"), jobs(quorums)
