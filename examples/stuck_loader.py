"""One rank never gets its data. Stock PyTorch times out on the rank that did nothing wrong."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist


def load_the_data():
    time.sleep(600 * dist.get_rank())
    return torch.ones(32)


dist.init_process_group("gloo", timeout=timedelta(seconds=10))
dist.all_reduce(load_the_data())
dist.destroy_process_group()
