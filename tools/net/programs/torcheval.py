import torch
from torcheval.metrics import BinaryAUROC, Mean, MulticlassConfusionMatrix
from torcheval.metrics.toolkit import sync_and_compute, sync_and_compute_collection

from . import jobs, join, published


def metrics(rank, world):
    """Each rank has seen another number of batches, of another size."""
    join()
    curve, mean, matrix = BinaryAUROC(), Mean(), MulticlassConfusionMatrix(5)
    for _ in range(3):
        for size in range(4, 5 + rank):
            curve.update(torch.rand(size), torch.randint(2, (size,)))
            mean.update(torch.rand(size))
            matrix.update(torch.rand(size, 5), torch.randint(5, (size,)))
        yield sync_and_compute(curve), sync_and_compute_collection({"mean": mean, "matrix": matrix})


PROJECT, JOBS = published("torcheval"), jobs(metrics)
