"""One rank can't pickle its metrics, and goes on. Stock PyTorch then mixes two steps, silently."""

import threading

import torch.distributed as dist

dist.init_process_group("gloo")
gathered = [None] * dist.get_world_size()
if dist.get_rank() == 0:
    dist.all_gather_object(gathered, "step 0")
    print(gathered)
else:
    try:
        dist.all_gather_object(gathered, threading.Lock())
    except TypeError:
        dist.all_gather_object(gathered, "step 1")
dist.destroy_process_group()
