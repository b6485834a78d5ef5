import os
from functools import partial

import torch
from accelerate import Accelerator
from accelerate.test_utils.scripts import test_ops, test_script, test_sync

from . import jobs, network, published, samples
from ._resumes import Trainer, resumed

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


def prepared(make_optimizer):
    accelerator, model = Accelerator(cpu=True), network()
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    return Trainer(*accelerator.prepare(model, optimizer, scheduler))


def resuming(rank, world):
    """The optimizer that is asked, saved and loaded is Accelerate's wrapper."""
    for make_optimizer in (torch.optim.AdamW, partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5)):
        for flatten in (False, True):
            yield from resumed(partial(prepared, make_optimizer), flatten_optimizer_state_dict=flatten)


def bundled(script, worlds=(2, 3)):
    return [(script.__name__.rpartition(".")[2], world, lambda rank, world: script.main()) for world in worlds]


PROJECT = published("accelerate")
JOBS = jobs(training, resuming) + bundled(test_ops) + bundled(test_sync)
JOBS += bundled(test_script, worlds=[2])  # on three it fails by itself
