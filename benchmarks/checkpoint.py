"""Saves and loads a state of 1 GB, a model and its AdamW, against stock PyTorch.

The checkpoint goes to the temporary folder, so set TMPDIR to choose the disk.
"""

import os
import tempfile
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import against_stock, show_ratios
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LIMIT = 1.05
WIDTH = 1024
LAYERS = int(os.environ.get("BENCHMARK_LAYERS", 86))  # with two moments, each takes 12 MiB


def make_step(work, is_sharded, parent, rank):
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    folder = [tempfile.mkdtemp(dir=parent)]
    dist.broadcast_object_list(folder)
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
        dcp.load(loaded, checkpoint_id=folder[0])
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optim"])

    steps = {
        "save": lambda: dcp.save(state(optimizer), checkpoint_id=folder[0]),
        "load": lambda: load(optimizer),
        "load into a fresh optimizer": lambda: load(torch.optim.AdamW(model.parameters())),
    }
    steps["save"]()
    return steps[work]


def main():
    for title, is_sharded in (("replicated", False), ("FSDP2", True)):
        for work in ("save", "load", "load into a fresh optimizer"):
            with tempfile.TemporaryDirectory() as parent:
                figures = against_stock(partial(make_step, work, is_sharded, parent), 1, before_block=dist.barrier)
            show_ratios(f"{work}, {title}, {LAYERS * 12 / 1024:.2f} GiB", figures, LIMIT)


if __name__ == "__main__":
    main()
