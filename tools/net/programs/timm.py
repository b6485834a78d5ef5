import argparse
from functools import partial

import torch
from timm import create_model, optim, scheduler, utils

from . import jobs, join, network, published
from ._resumes import SAVED_AT, Trainer, resumed

RATE = 0.05
OPTIMIZERS = "adamw", "lamb", "lars", "lion", "adan", "adabelief", "adamp", "madgrad", "novograd", "rmsproptf"


def training(rank, world):
    """The distributed steps of its train.py, which is not in the package."""
    utils.init_distributed_device(argparse.Namespace(device="cpu", dist_backend="gloo"))
    model = torch.nn.parallel.DistributedDataParallel(create_model("test_resnet", num_classes=5))
    optimizer = optim.create_optimizer_v2(model, "lamb", lr=0.01)
    for reduce in (True, False):
        optimizer.zero_grad()
        loss = model(torch.randn(3, 3, 32, 32)).square().mean()
        loss.backward()
        optimizer.step()
        utils.distribute_bn(model, world, reduce)
        yield utils.reduce_tensor(loss.detach(), world), list(model.buffers())


class Scheduled(Trainer):
    """timm's schedulers keep no count. They are told the epoch."""

    def __init__(self, name, has_schedule=True):
        model = torch.nn.parallel.DistributedDataParallel(network())
        super().__init__(model, optim.create_optimizer_v2(model, name, lr=RATE, weight_decay=0.01))
        self.cosine = scheduler.CosineLRScheduler(self.optimizer, 10) if has_schedule else None

    def schedule(self, rate):
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.cosine = scheduler.CosineLRScheduler(self.optimizer, 10)

    def step(self, at):
        self.cosine.step(at)
        return super().step(at)


def resuming(rank, world):
    join()
    for name in OPTIMIZERS:
        yield from resumed(partial(Scheduled, name))


def scheduling_after_the_load(rank, world):
    """From the rate that the job sets: the old one, or a fiftieth of it for a new phase."""
    join()
    for rate in (RATE, RATE / 50):
        old, new = Scheduled("adamw"), Scheduled("adamw", has_schedule=False)
        old.train(range(SAVED_AT))
        new.load(old.save())
        for group in old.optimizer.param_groups:
            del group["initial_lr"]
        for trainer in (old, new):
            trainer.schedule(rate)
        yield new.goes_on_as(old)


PROJECT, JOBS = published("timm"), jobs(training, resuming, scheduling_after_the_load)
