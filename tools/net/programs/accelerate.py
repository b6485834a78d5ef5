import os

import torch
from accelerate import Accelerator
from accelerate.test_utils.scripts import test_ops, test_script, test_sync

from . import jobs, network, published, samples

os.environ["ACCELERATE_USE_CPU"] = "1"


def training(rank, world, after_step=lambda accelerator, step, output: None):
    accelerator, model = Accelerator(cpu=True), network()
    loader = torch.utils.data.DataLoader(samples(31, 7), batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        output = model(batch)
        accelerator.backward(output.square().mean())
        optimizer.step()
        yield accelerator.gather_for_metrics(output.detach().sum(1))
        after_step(accelerator, step, output.detach())


def bundled(script, worlds=(2, 3)):
    return [(script.__name__.rpartition(".")[2], world, lambda rank, world: script.main()) for world in worlds]


PROJECT = published("accelerate")
JOBS = jobs(training) + bundled(test_ops) + bundled(test_sync)
JOBS += bundled(test_script, worlds=[2])  # on three it fails by itself
