"""A correct job that every torch release can run. It must end the same, and as quietly, with pghardening."""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist

import pghardening
from pghardening.testbed.ranks import join, run_ranks

_models = []  # stock torch 2.0 can deadlock when it frees a DDP model with the last reference to its group


def job(mode, rank, folder):
    pghardening.disable()
    os.environ["PGHARDENING"] = mode
    pghardening.enable()
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    join(rank, 2, folder, 60)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    _models.append(model)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(5):
        loss = model(torch.randn(3, 4)).pow(2).mean()
        loss.backward()
        optimizer.step()
        total, parts = loss.detach(), [torch.zeros(step + 1), torch.zeros(step + 1)]
        dist.all_reduce(total)
        dist.all_gather(parts, torch.randn(step + 1))
        dist.send(parts[0], 1) if rank == 0 else dist.irecv(parts[1], 0).wait()
        seen.append([total.item(), torch.cat(parts).tolist()])
    if hasattr(dist, "all_gather_object"):
        dist.all_gather_object(gathered := [None, None], {"rank": rank})
        seen += gathered
    dist.barrier()
    dist.destroy_process_group()
    assert not [record for record in pghardening.status() if record.fired or "fault" in record.reason]
    return seen


if __name__ == "__main__":
    stock, guarded = (run_ranks(partial(job, mode), 2, 120) for mode in ("off", "on"))
    for before, after in zip(stock, guarded):
        if after.ending != "returned" or before.value != after.value or "pghardening[" in after.log:
            sys.exit(f"the correct job changed:\n{before}\n{after}")
    print("the correct job is unchanged")
