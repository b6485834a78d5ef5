"""The cost of collectives and of training steps, against stock."""

import itertools
import os
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from harness import Variant, against_stock, show_ratios
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def all_reduce(elements, rank, group=None):
    tensor = torch.zeros(elements)
    return lambda: dist.all_reduce(tensor, group=group)


def changing_sizes(rank):
    tensor, numbers = torch.zeros(1024), itertools.count()
    return lambda: dist.all_reduce(tensor[: 1 + hash((next(numbers), 0)) % 1021])


def changing_splits(width, rank):
    """Each rank sends each 1 to 73 rows of `width` floats."""
    source, target, numbers = torch.zeros(256, width), torch.zeros(256, width), itertools.count()

    def step():
        number = next(numbers)
        sizes = [[1 + number % 61, 1 + number % 67], [1 + number % 71, 1 + number % 73]]
        sent, expected = sizes[rank], [sizes[0][rank], sizes[1][rank]]
        dist.all_to_all_single(target[: sum(expected)], source[: sum(sent)], expected, sent)

    return step


def layers(width=512, depth=4):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(depth)))


def training(model, rows=None):
    optimizer, inputs = torch.optim.SGD(model.parameters(), 0.01), torch.randn(rows or ROWS, 512)

    def step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def ddp_step(rank):
    """With a bucket for each layer."""
    return training(torch.nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=1))


def large_ddp_step(rank):
    """With 100 million parameters."""
    model = torch.nn.Sequential(torch.nn.Linear(512, 4096), layers(4096, 6))
    return training(torch.nn.parallel.DistributedDataParallel(model), rows=64)


def fsdp_step(rank):
    torch.manual_seed(0)
    model, mesh = layers(), init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return training(model)


def expert_step(rank):
    train, exchange = training(layers()), changing_splits(1024, rank)
    return lambda: (train(), [exchange() for _ in range(8)])


def under_detail(rank):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    return all_reduce(1, rank, dist.new_group())


ROWS = int(os.environ.get("BENCHMARK_ROWS", 1300))  # choose it for a step of about 100 ms
CASES = [
    ("a DDP step", ddp_step, "on", 2, 1.02),
    ("an FSDP2 step", fsdp_step, "on", 2, 1.02),
    ("a step of a large model", large_ddp_step, "on", 1, 1.02),
    ("a step with 8 all-to-alls whose splits never repeat", expert_step, "on", 2, 1.05),
    ("4 MB all_reduce", partial(all_reduce, 1 << 20), "on", 10, None),
    ("4-byte all_reduce", partial(all_reduce, 1), "on", 200, 1.3),
    ("4-byte all_reduce, strict", partial(all_reduce, 1), "strict", 200, 2.5),
    ("small all_reduce whose size never repeats", changing_sizes, "on", 200, 2.5),
    ("small all_to_all_single whose splits never repeat", partial(changing_splits, 1), "on", 200, 2.5),
]

if __name__ == "__main__":
    for title, make_step, mode, calls, limit in CASES:
        if all(word in title for word in sys.argv[1:]):
            others = {"DETAIL": Variant("off", under_detail, calls // 10)} if title == "4-byte all_reduce" else {}
            with tempfile.TemporaryDirectory() as folder:
                others["with a report folder"] = Variant(mode, make_step, calls, folder)
                show_ratios(title, against_stock(make_step, calls, mode, others), limit)
