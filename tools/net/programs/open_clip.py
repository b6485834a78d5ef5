import itertools

import torch
from open_clip.loss import ClipLoss, SigLipLoss

from . import jobs, join, published


def losses(rank, world):
    join()
    place = {"rank": rank, "world_size": world}
    kinds = [ClipLoss(*flags, **place) for flags in itertools.product((False, True), repeat=2)]
    kinds += [SigLipLoss(dist_impl=way, **place) for way in ("bidir", "shift", "reduce", "gather")]
    for loss_of in kinds * 2:
        images, texts = (torch.randn(5, 7, requires_grad=True) for _ in range(2))
        loss = loss_of(images, texts, torch.tensor(2.0), torch.tensor(-1.0))
        loss.backward()
        yield loss, images.grad, texts.grad


PROJECT, JOBS = published("open-clip-torch"), jobs(losses)
