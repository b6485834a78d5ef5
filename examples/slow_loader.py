"""One rank's disk is slow. On stock PyTorch every rank has the same step time, and nothing says why."""

import time

import torch
import torch.distributed as dist


def read(sample):
    time.sleep(0.09 if dist.get_rank() == 1 else 0.03)
    return sample


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(torch.randn(80, 4, 8), batch_size=None, collate_fn=read):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
