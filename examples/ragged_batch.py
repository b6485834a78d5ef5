"""The last batch is smaller on one rank. Stock Gloo aborts the process."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
for step in range(200):
    scores = torch.rand(17 if step == 199 and dist.get_rank() == 1 else 32)
    dist.all_gather([torch.empty_like(scores) for _ in range(dist.get_world_size())], scores)
dist.destroy_process_group()
