import lightning
import torch

from . import jobs, network, published, samples


class Model(lightning.LightningModule):
    def __init__(self, after_step):
        super().__init__()
        self.network, self.losses, self.after_step = network(), [], after_step

    def training_step(self, batch, step):
        loss = self.network(batch).square().mean()
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.losses.append(self.all_gather(loss.detach()))
        self.after_step(self, step, batch)
        return loss

    def validation_step(self, batch, step):
        self.log("held_out", self.network(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(rank, world, after_step=lambda model, step, batch: None):
    callbacks = [lightning.pytorch.callbacks.EarlyStopping("held_out")]
    options = {"max_epochs": 2, "enable_progress_bar": False, "logger": False, "callbacks": callbacks}
    model, trainer = Model(after_step), lightning.Trainer(accelerator="cpu", devices=world, strategy="ddp", **options)
    trainer.fit(model, *(torch.utils.data.DataLoader(samples(size, 7), batch_size=2) for size in (31, 7)))
    yield model.losses, trainer.callback_metrics, model.state_dict()


def fabric(rank, world):
    fabric, model = lightning.Fabric(accelerator="cpu", devices=world, strategy="ddp"), network()
    fabric.launch()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(samples(31, 7), batch_size=2)):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        fabric.backward(loss)
        optimizer.step()
        yield fabric.all_reduce(loss.detach()), fabric.all_gather({"batch": batch}), fabric.broadcast(rank, world - 1)
    fabric.save("fabric.ckpt", {"model": model})
    yield fabric.load("fabric.ckpt")


PROJECT, JOBS = published("lightning"), jobs(trainer, fabric)
