import argparse

import torch
from timm import create_model, optim, utils

from . import jobs, published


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


PROJECT, JOBS = published("timm"), jobs(training)
