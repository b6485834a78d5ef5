"""Short training runs for torchrun: `train.py NAME`. Each rank prints its losses exactly. None imports pghardening."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

STEPS = 6
RANK = int(os.environ["RANK"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def batches(seed=RANK):
    return torch.randn(STEPS, 4, 8, generator=torch.Generator().manual_seed(seed))


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def fit(model, inputs, loss_of=None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in inputs:
        optimizer.zero_grad()
        loss = loss_of(batch) if loss_of else model(batch).square().mean()
        loss.backward()
        optimizer.step()
        mean = loss.detach().clone()
        dist.all_reduce(mean)
        losses.append(mean.item())
    return losses


def ddp():
    return fit(nn.parallel.DistributedDataParallel(network()), batches())


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    return fit(fully_shard(network(), mesh=mesh()), batches())


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return fit(parallelize_module(network(), mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()}), batches(0))


def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = network()[2:] if RANK else network()[:2]
    schedule = Schedule1F1B(PipelineStage(part, RANK, 2, torch.device("cpu")), 2, loss_fn=nn.MSELoss())
    optimizer, losses = torch.optim.SGD(part.parameters(), 0.1), []
    for batch in batches(0):
        optimizer.zero_grad()
        micro = []
        schedule.step(target=batch, losses=micro) if RANK else schedule.step(batch)
        optimizer.step()
        losses += [each.item() for each in micro] or [part[0].weight.sum().item()]
    return losses


def checkpointing():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.fsdp import fully_shard

    saved, loaded = (fully_shard(network(), mesh=mesh()) for _ in range(2))
    losses = fit(saved, batches())
    checkpoint.async_save(saved.state_dict(), checkpoint_id="checkpoint").result()
    state = loaded.state_dict()
    checkpoint.load(state, checkpoint_id="checkpoint")
    loaded.load_state_dict(state)
    return losses + fit(loaded, batches())


def compiled():
    """A collective inside the graph, one at a graph break, and a backward pass in compiled code."""
    model = nn.parallel.DistributedDataParallel(network())

    @torch.compile(backend="aot_eager")
    def loss_of(batch):
        scale = batch.abs().mean()
        dist.all_reduce(scale)
        dist.barrier()
        shift = batch.sum()
        dist.all_reduce(shift, async_op=True).wait()
        model(batch).sum().backward()
        return model(batch / scale + shift / 100).square().mean()

    return fit(model, batches(), loss_of)


def accelerate(mistake=""):
    from accelerate import Accelerator

    accelerator, model, losses = Accelerator(cpu=True), network(), []
    loader = torch.utils.data.DataLoader(batches(0).flatten(0, 1)[:-1], batch_size=2)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        output = model(batch)
        accelerator.backward(output.square().mean())
        optimizer.step()
        losses += accelerator.gather_for_metrics(output.detach().sum(1)).tolist()
        if mistake == "one_rank" and step == 3 and accelerator.is_main_process:
            accelerator.reduce(output.detach().mean())  # planted: accelerate one_rank
        if mistake == "ragged" and step == 3:
            accelerator.gather(output.detach()[: 1 + RANK])  # planted: accelerate ragged
    return losses


def lightning(mistake=""):
    import lightning

    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, step):
            loss = self.network(batch).square().mean()
            self.log("loss", loss, sync_dist=True, on_epoch=True)
            losses.append(loss.item())
            if mistake == "one_rank" and step == 3 and self.trainer.is_global_zero:
                self.log("extra", loss, sync_dist=True, prog_bar=True)  # planted: lightning one_rank
            if mistake == "ragged" and step == 3:
                self.all_gather(batch[: 1 + RANK])  # planted: lightning ragged
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, enable_progress_bar=False)
    trainer.fit(Model(), torch.utils.data.DataLoader(batches(0).flatten(0, 1), batch_size=2))
    return losses


def torchrec():
    import torchrec
    from torchrec.datasets.random import RandomRecDataset
    from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
    from torchrec.models.dlrm import DLRM, DLRMTrain

    torch.manual_seed(0)
    keys, cpu = ["user", "item"], torch.device("cpu")
    tables = [
        torchrec.EmbeddingBagConfig(name=key, num_embeddings=50, embedding_dim=8, feature_names=[key]) for key in keys
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DistributedModelParallel(DLRMTrain(DLRM(bags, 4, [8], [4, 1], cpu)), device=cpu)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    data = iter(RandomRecDataset(keys, 4, hash_size=50, ids_per_feature=2, num_dense=4, manual_seed=RANK))
    pipeline = TrainPipelineSparseDist(model, optimizer, cpu)
    return [pipeline.progress(data)[0].item() for _ in range(STEPS)]


if __name__ == "__main__":
    name, *mistake = sys.argv[1:]
    if name not in ("accelerate", "lightning"):
        dist.init_process_group("gloo")
    losses = globals()[name](*mistake)
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    ours = sys.modules["pghardening"].status() if "pghardening" in sys.modules else []
    result = {
        "losses": [float(loss).hex() for loss in losses],
        "graph_breaks": sum(counters.get("graph_break", {}).values()),
        "graphs": counters.get("stats", {}).get("unique_graphs", 0),
        "active": [record.name for record in ours if record.state == "active" and not record.reason],
    }
    with open(f"result{RANK}.json", "w") as file:
        json.dump(result, file)
    dist.barrier()
    dist.destroy_process_group()
