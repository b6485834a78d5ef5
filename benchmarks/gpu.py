"""The host's time to launch an NCCL call, and the whole time of a training step on a GPU."""

import os
import sys
from functools import partial

import torch
import torch.distributed as dist
from harness import against_stock, show_ratios
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

BACKEND = "cpu:gloo,cuda:nccl"
WIDTH = 512
SEQUENCES = int(os.environ.get("BENCHMARK_ROWS", 64))  # of 512 tokens. Choose it for a step of about 100 ms.


def take_a_gpu(rank):
    if torch.cuda.device_count() < 2:  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())


def launch(rank):
    take_a_gpu(rank)
    tensor = torch.zeros(1, device="cuda")
    return partial(dist.all_reduce, tensor)


def sharded(model):
    for module in (*model, model):
        fully_shard(module)
    return model


def training(wrap, rank):
    """Of a transformer with 6 layers and 19 million parameters, in bfloat16."""
    take_a_gpu(rank)
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(WIDTH, 8, batch_first=True) for _ in range(6)]
    model = wrap(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    torch.manual_seed(rank)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(SEQUENCES, 512, WIDTH, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()

    return step


CASES = [
    # Blocks are short and start on an idle GPU, so that no launch waits for room in its queue.
    ("launching a 4-byte all_reduce, by default", launch, "on", 40, None),
    ("launching a 4-byte all_reduce, strict", launch, "strict", 40, None),
    ("a DDP step", partial(training, DistributedDataParallel), "on", 4, 1.02),
    ("an FSDP2 step", partial(training, sharded), "on", 4, 1.02),
]

if __name__ == "__main__":
    for title, make_step, mode, calls, limit in CASES:
        if all(word in title for word in sys.argv[1:]):
            figures = against_stock(make_step, calls, mode, backend=BACKEND, before_block=torch.cuda.synchronize)
            show_ratios(title, figures, limit)
