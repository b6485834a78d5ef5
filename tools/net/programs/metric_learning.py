import torch
from pytorch_metric_learning import losses, miners
from pytorch_metric_learning.utils.distributed import DistributedLossWrapper, DistributedMinerWrapper

from . import fit, jobs, join, network, published


def wrappers(rank, world):
    join()
    model, labels = torch.nn.parallel.DistributedDataParallel(network()), torch.arange(5) % 2
    for efficient in (False, True):
        loss = DistributedLossWrapper(losses.ContrastiveLoss(), efficient)
        miner = DistributedMinerWrapper(miners.MultiSimilarityMiner(), efficient)

        def loss_of(batch, loss=loss, miner=miner):
            embeddings = model(batch)
            return loss(embeddings, labels, miner(embeddings, labels))

        yield from fit(model, loss_of=loss_of)


PROJECT, JOBS = published("pytorch-metric-learning"), jobs(wrappers)
