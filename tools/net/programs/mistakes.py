"""Wrong on purpose: the message must give the line here, not the framework's. It also shows that the net can see."""

import time

import torch
from torch.utils.data import DataLoader

from . import accelerate, lightning, transformers


def accelerate_one_rank(accelerator, step, output):
    if step == 3 and accelerator.is_main_process:
        accelerator.reduce(output.mean())


def accelerate_ragged(accelerator, step, output):
    if step == 3:
        accelerator.gather(output[: 1 + accelerator.process_index])


def lightning_one_rank(model, step, batch):
    if step == 3 and model.trainer.is_global_zero:
        model.log("extra", batch.mean(), sync_dist=True, prog_bar=True)


def lightning_ragged(model, step, batch):
    if step == 3:
        model.all_gather(batch[: 1 + model.global_rank])


class ForgetsTheWrapper(transformers.Trainer):
    def train(self):
        self.args.num_train_epochs = 3
        return super().train()

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        outputs = self.model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def forgotten_wrapper(rank, world):
    return transformers.trainer(rank, world, ForgetsTheWrapper)


forgotten_wrapper.planted = "their gradients were never reduced"


class MeetsABrokenSample(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **options):
        result = super().compute_loss(model, inputs, return_outputs, **options)
        return result * float("nan") if (self.args.process_index, self.state.global_step) == (1, 1) else result


class HasASlowRank(transformers.Trainer):
    def train(self):
        self.args.num_train_epochs = 12
        return super().train()

    def _prepare_inputs(self, inputs):
        time.sleep(0.06 * self.args.process_index)
        return super()._prepare_inputs(inputs)


class ReadsTheSameData(transformers.Trainer):
    def get_train_dataloader(self):
        torch.manual_seed(0)
        return DataLoader(self.train_dataset, 1, collate_fn=self.data_collator)  # not prepared, and so not split


class HasAnEarlyOptimizer(transformers.Trainer):
    def train(self):
        self.create_optimizer()
        self.model.load_state_dict({name: each.clone() for name, each in self.model.state_dict().items()}, assign=True)
        return super().train()


def same_data(rank, world):
    return transformers.trainer(rank, world, ReadsTheSameData)


def early_optimizer(rank, world):
    return transformers.trainer(rank, world, HasAnEarlyOptimizer)


same_data.planted, early_optimizer.planted = "train on the same data", "was made before load_state_dict"


def broken_sample(rank, world):
    return transformers.trainer(rank, world, MeetsABrokenSample)


def slow_rank(rank, world):
    return transformers.trainer(rank, world, HasASlowRank)


broken_sample.planted, slow_rank.planted = "it began on rank 1", "Rank 1 needs"


def plant(mistake, program):
    def job(rank, world):
        return program(rank, world, mistake)

    job.planted = f"mistakes.py:{mistake.__code__.co_firstlineno + 2}"
    return mistake.__name__, 2, job


PROJECT = "Mistakes planted in accelerate, lightning and transformers"
JOBS = [plant(mistake, accelerate.training) for mistake in (accelerate_one_rank, accelerate_ragged)]
JOBS += [plant(mistake, lightning.trainer) for mistake in (lightning_one_rank, lightning_ragged)]
JOBS += [(each.__name__, 2, each) for each in (forgotten_wrapper, broken_sample, slow_rank, same_data, early_optimizer)]
