"""The host's time to launch NCCL calls. The GPU's own time is left out: nothing in it changes."""

import os
from functools import partial

import torch
import torch.distributed as dist
from harness import against_stock, show_ratios


def launch(rank):
    if torch.cuda.device_count() < 2:  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    tensor = torch.zeros(1, device="cuda")
    return partial(dist.all_reduce, tensor)


if __name__ == "__main__":
    for mode in ("on", "strict"):
        # Blocks are short and start on an idle GPU, so that no launch waits for room in its queue.
        figures = against_stock(launch, 40, mode, backend="cpu:gloo,cuda:nccl", before_block=torch.cuda.synchronize)
        show_ratios(f"Launching a 4-byte all_reduce, {mode}", figures, None)
