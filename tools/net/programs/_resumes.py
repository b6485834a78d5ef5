"""What the programs share that resume through torch.distributed.checkpoint."""

from itertools import count

import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from numpy import allclose
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from . import STEPS, samples

SAVED_AT = 3
_folders = count()


class Trainer:
    """Stateful, as the tutorial's AppState."""

    options = None

    def __init__(self, model, optimizer, scheduler=None):
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler

    def step(self, at):
        weight = next(self.model.parameters())
        batch = samples(STEPS, 5, weight.shape[1], seed=dist.get_rank())[at].to(weight.dtype)
        loss = self.model(batch).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        return loss.item()

    def train(self, steps):
        return [self.step(at) for at in steps]

    def state_dict(self):
        state = dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer, options=self.options)))
        return {**state, "scheduler": self.scheduler.state_dict()} if self.scheduler else state

    def load_state_dict(self, state):
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts, options=self.options)
        if self.scheduler:
            self.scheduler.load_state_dict(state["scheduler"])

    def save(self):
        folder = f"checkpoint-{next(_folders)}"
        checkpoint.save({"trainer": self}, checkpoint_id=folder)
        return folder

    def load(self, folder):
        checkpoint.load({"trainer": self}, checkpoint_id=folder)

    def goes_on_as(self, unbroken):
        """Shows that the resume is correct, on stock too. Returns the losses and the weights."""
        losses, wanted = (each.train(range(SAVED_AT, STEPS)) for each in (self, unbroken))
        # A new DDP orders its buckets anew, so that three ranks round their sums otherwise.
        assert allclose(losses, wanted), f"{type(self.optimizer).__name__}: {losses}, not {wanted}"
        return losses, list(self.model.parameters())


def resumed(make_trainer, **options):
    old, new = make_trainer(), make_trainer()
    old.options = new.options = StateDictOptions(**options)
    yield old.train(range(SAVED_AT))
    new.load(old.save())
    yield new.goes_on_as(old)
