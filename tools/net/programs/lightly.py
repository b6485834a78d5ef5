import torch
from lightly import loss
from lightly.models.utils import batch_shuffle, batch_unshuffle

from . import jobs, join, published


def losses(rank, world):
    join()
    pairs = [loss.NTXentLoss, loss.BarlowTwinsLoss, loss.VICRegLoss, loss.DCLLoss]
    swav, dino = loss.SwaVLoss(sinkhorn_gather_distributed=True), loss.DINOLoss(output_dim=7)
    kinds = [kind(gather_distributed=True) for kind in pairs]
    kinds += [lambda *views: swav(list(views), []), lambda *views: dino([each.detach() for each in views], views)]
    for loss_of in kinds * 2:
        views = (torch.randn(2, 5, 7) / 7).requires_grad_()
        value = loss_of(*views)
        value.backward()
        yield value, views.grad
    shuffled, order = batch_shuffle(torch.randn(5, 7), distributed=True)
    yield shuffled, batch_unshuffle(shuffled, order, distributed=True)


PROJECT, JOBS = published("lightly"), jobs(losses)
