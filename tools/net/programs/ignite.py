import ignite.distributed as idist
import torch
from ignite import metrics
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer

from . import jobs, network, published, samples


def engines(rank, world):
    idist.initialize("gloo")
    data = torch.utils.data.TensorDataset(samples(31, 7), torch.arange(31) % 7)
    model, loader = idist.auto_model(network()), idist.auto_dataloader(data, batch_size=6, num_workers=0)
    optimizer = idist.auto_optim(torch.optim.SGD(model.parameters(), 0.1))
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(trainer.state.epoch))
    yield trainer.run(loader, 2).output
    kinds = {"accuracy": metrics.Accuracy(), "recall": metrics.Recall(), "matrix": metrics.ConfusionMatrix(7)}
    kinds["total"] = metrics.EpochMetric(lambda scores, labels: scores.sum().item())
    yield create_supervised_evaluator(model, kinds).run(loader).metrics
    yield idist.all_gather("rank" * (rank + 1)), idist.all_gather({"rank": rank}), idist.all_reduce(rank, "MAX")
    yield idist.broadcast(None if rank else torch.randn(5), safe_mode=True)
    yield idist.utils.all_gather_tensors_with_shapes(torch.randn(rank + 1, 2), [[n + 1, 2] for n in range(world)])
    yield idist.all_reduce(torch.randn(5), group=[0, world - 1])


PROJECT, JOBS = published("pytorch-ignite"), jobs(engines)
