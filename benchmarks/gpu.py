"""The host's time to launch NCCL calls. The GPU's own time is left out: nothing in it changes."""

import os
from functools import partial

import torch
import torch.distributed as dist
from harness import SECONDS, against_stock, on_ranks, show, switch


def launch_time(mode, rank):
    if torch.cuda.device_count() < 2:  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    tensor = torch.zeros(1, device="cuda")
    switch(mode)
    # Blocks are short and start on an idle GPU, so that no launch waits for room in its queue.
    return against_stock(lambda: dist.all_reduce(tensor), SECONDS, 40, before_block=torch.cuda.synchronize)


if __name__ == "__main__":
    for mode in ("on", "strict"):
        seconds, ratios = on_ranks(partial(launch_time, mode), backend="cpu:gloo,cuda:nccl")[0]
        print(f"Launching a 4-byte all_reduce, {mode}: stock takes {seconds * 1e6:.0f} us")
        for name, ratio in ratios.items():
            show(name, ratio)
