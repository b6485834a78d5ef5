"""Faults inside frameworks, where every rank is on one line. Each runs again with the message's own fix applied."""

import time
from datetime import timedelta
from functools import partial

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from . import network, samples
from .deepspeed import deepspeed, engine_of

SHORT, LONG, WORK = 4, 120, 7  # seconds: two timeouts, and work that lasts between them
JOBS = []


def case(planted, run, faulty, mended):
    """`faulty` and `mended` are the settings for `run`."""
    name = f"{run.__name__}_{len(JOBS) // 2}"
    fault = partial(run, **faulty)
    fault.planted = planted
    JOBS.append((name, 2, fault))
    JOBS.append((f"{name}_mended", 2, partial(run, **mended)))


def work_on_rank_0():
    until = time.monotonic() + WORK * (dist.get_rank() == 0)
    while time.monotonic() < until:
        sum(range(1000))


class Model(torch.nn.Module):
    def __init__(self, has_a_spare):
        super().__init__()
        self.network = network()
        self.spare = torch.nn.Linear(2, 2) if has_a_spare else None

    def forward(self, x, labels=None):
        return {"loss": self.network(x).square().mean()}


def transformers(rank, world, at_step_3=lambda trainer, control, rank: None, rows=(48, 48), rates=(1, 1), **options):
    class Callback(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                at_step_3(trainer, control, rank)

    model = Model(options.pop("has_a_spare", False))
    data = [{"x": row, "labels": row} for row in samples(rows[rank], 7)]
    options = {"num_train_epochs": 1, "ddp_find_unused_parameters": False, "disable_tqdm": True, **options}
    options.update(use_cpu=True, ddp_backend="gloo", report_to=[], save_strategy="no", learning_rate=rates[rank] / 100)
    arguments = TrainingArguments("out", per_device_train_batch_size=2, **options)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data[:6], callbacks=[Callback()])
    trainer.train()
    yield model.state_dict()


def stop(ranks):
    return {"at_step_3": lambda trainer, control, rank: setattr(control, "should_training_stop", rank in ranks)}


def evaluate(ranks):
    return {"at_step_3": lambda trainer, control, rank: rank in ranks and trainer.evaluate()}


def spare(**more):
    return {"has_a_spare": True, **more}


def slow(**more):
    return {"at_step_3": lambda *_: work_on_rank_0(), **more}


STEADY = {"lr_scheduler_type": "constant"}  # or the shorter schedule makes the rates differ first
case("set `control.should_training_stop` on every rank", transformers, stop([0]), stop([0, 1]))
case("call `Trainer.evaluate` on every rank", transformers, evaluate([0]), evaluate([0, 1]))
case("ddp_find_unused_parameters=True", transformers, spare(), spare(ddp_find_unused_parameters=True))
case("split one dataset that is the same on every rank", transformers, {"rows": (48, 32), **STEADY}, STEADY)
case("give every rank the same settings", transformers, {"rates": (1, 2)}, {})


def pytorch_lightning(rank, world, at_step_3=lambda module, loss: None, batches=(8, 8), has_a_spare=False, **options):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(samples(batches[rank], 2, 7, seed=rank))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(has_a_spare)

        def training_step(self, batch):
            loss = self.model(batch)["loss"]
            if self.global_step == 3:
                at_step_3(self, loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    if "timeout" in options:
        options["strategy"] = DDPStrategy(timeout=timedelta(seconds=options.pop("timeout")))
    options = {"strategy": "ddp", "max_epochs": 2, "logger": False, "enable_progress_bar": False, **options}
    module = Module()
    lightning.Trainer(accelerator="cpu", devices=world, **options).fit(module, DataLoader(Stream(), None))
    yield module.state_dict()


def log(ranks):
    return {"at_step_3": lambda module, loss: module.global_rank in ranks and module.log("x", loss, sync_dist=True)}


def log_keys(counts):
    def at_step_3(module, loss):
        module.log_dict({f"key{at}": loss for at in range(counts[module.global_rank])}, sync_dist=True)

    return {"at_step_3": at_step_3}


def stop_alone(module, loss):
    module.trainer.should_stop = module.global_rank == 0


def stop_together(module, loss):
    module.trainer.should_stop = module.trainer.strategy.reduce_boolean_decision(module.global_rank == 0, all=False)


UNEVEN = {"batches": (8, 6)}
case("set `limit_train_batches`", pytorch_lightning, UNEVEN, {**UNEVEN, "limit_train_batches": 6})
case("call `LightningModule.log` on every rank", pytorch_lightning, log([0]), log([0, 1]))
case("log the same keys", pytorch_lightning, log_keys([3, 2]), log_keys([3, 3]))
case("reduce_boolean_decision", pytorch_lightning, {"at_step_3": stop_alone}, {"at_step_3": stop_together})
case("ddp_find_unused_parameters_true", pytorch_lightning, spare(), spare(strategy="ddp_find_unused_parameters_true"))
case("DDPStrategy(timeout=", pytorch_lightning, slow(timeout=SHORT), slow(timeout=LONG))


def accelerate(rank, world, at_step_3=lambda: None, has_a_spare=False, timeout=LONG, handlers=()):
    handlers = [*handlers, InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=timeout))]
    accelerator = Accelerator(cpu=True, kwargs_handlers=handlers)
    model = Model(has_a_spare)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
    for step, batch in enumerate(samples(6, 2, 7, seed=rank)):
        accelerator.backward(model(batch)["loss"])
        optimizer.step()
        if step == 3:
            at_step_3()
    yield model.state_dict()


FIND_UNUSED = DistributedDataParallelKwargs(find_unused_parameters=True)
case("DistributedDataParallelKwargs(find_unused_parameters=True)", accelerate, spare(), spare(handlers=[FIND_UNUSED]))
case("InitProcessGroupKwargs(timeout=", accelerate, slow(timeout=SHORT), slow(timeout=LONG))


def zero(rank, world, savers=(), seeds=(0, 1), rates=(1, 1)):
    deepspeed.init_distributed("gloo", timeout=timedelta(seconds=20))
    optimizer = {"type": "Adam", "params": {"lr": rates[rank] / 100, "torch_adam": True}}
    engine = engine_of(network(), optimizer=optimizer, zero_optimization={"stage": 2, "reduce_bucket_size": 1000})
    for step, batch in enumerate(samples(30, 5, 7, seed=seeds[rank])):
        engine.backward(engine(batch).square().mean())
        engine.step()
        if step == 5 and rank in savers:
            engine.save_checkpoint("out")
    yield engine.module.state_dict()


case("call `DeepSpeedEngine.save_checkpoint` on every rank", zero, {"savers": [0]}, {"savers": [0, 1]})
case("train on the same data", zero, {"seeds": (0, 0)}, {})
case("give every rank the same settings", zero, {"rates": (1, 5)}, {})

PROJECT = "Causes planted in accelerate, deepspeed, lightning and transformers, and their fixes"
