import torch
from mmengine import dist
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.runner import Runner

from . import jobs, join, network, published, samples


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, inputs, mode):
        errors = self.network(inputs).square().mean(1)
        return {"loss": errors.mean()} if mode == "loss" else errors.tolist()


class Errors(BaseMetric):
    def process(self, batch, errors):
        self.results += errors

    def compute_metrics(self, results):
        return {"error": sum(results)}


def loader(size):
    dataset = [{"inputs": each} for each in samples(size, 7)]
    parts = {"sampler": {"type": "DefaultSampler"}, "collate_fn": {"type": "default_collate"}}
    return {"dataset": torch.utils.data.Subset(dataset, range(size)), "batch_size": 2, **parts}


def runner(rank, world):
    join()
    runner = Runner(
        MMDistributedDataParallel(module=Model()),
        "work",
        train_dataloader=loader(31),
        train_cfg={"by_epoch": True, "max_epochs": 2},
        val_dataloader=loader(7),
        val_cfg={},
        val_evaluator=[Errors()],
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        launcher="pytorch",
        custom_hooks=[{"type": "SyncBuffersHook"}],
    )
    yield runner.train().state_dict(), runner.val()


def helpers(rank, world):
    join()
    yield dist.sync_random_seed(), dist.all_gather(torch.randn(5)), dist.gather(torch.randn(5))
    yield dist.all_gather_object([rank] * rank), dist.gather_object({"rank": [rank] * rank})
    losses, weights = {"one": torch.randn(3), "other": torch.randn(2, 5)}, [torch.randn(5), torch.randn(7, 3)]
    dist.all_reduce_dict(losses, "mean")
    dist.all_reduce_params(weights)
    yield losses, weights, dist.collect_results(list(range(rank, 7, world)), 7, "cpu")


PROJECT, JOBS = published("mmengine"), jobs(runner, helpers)
