"""Saves and loads a state of 1 GB, a model and its AdamW, against stock PyTorch.

The checkpoint goes to the temporary folder, so set TMPDIR to choose the disk.
"""

import os
import shutil
import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import SECONDS, against_stock, on_ranks, show, switch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LIMIT = 1.05
WIDTH = 1024
LAYERS = int(os.environ.get("BENCHMARK_LAYERS", 86))  # with two moments, each takes 12 MiB


def measure(folder, is_sharded):
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    switch("on")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()

    def state(optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer)))

    def load(optimizer):
        loaded = state(optimizer)
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])

    steps = {
        "save": lambda: dcp.save(state(optimizer), checkpoint_id=folder),
        "load": lambda: load(optimizer),
        "load into a fresh optimizer": lambda: load(torch.optim.AdamW(model.parameters())),
    }
    return {name: against_stock(step, SECONDS, 1, before_block=dist.barrier) for name, step in steps.items()}


def main():
    for title, is_sharded in (("Replicated", False), ("FSDP2", True)):
        folder = tempfile.mkdtemp()
        try:
            results = on_ranks(lambda rank: measure(folder, is_sharded), seconds=900 + 6 * SECONDS)[0]  # noqa: B023
        finally:
            shutil.rmtree(folder)
        print(f"{title}, {LAYERS * 12 / 1024:.2f} GiB, 2 ranks")
        for name, (seconds, ratios) in results.items():
            show(f"{name}: stock", seconds, unit="s")
            show(f"{name}: stock again", ratios["stock again"])
            show(f"{name}: pghardening", ratios["pghardening"], LIMIT)


if __name__ == "__main__":
    main()
