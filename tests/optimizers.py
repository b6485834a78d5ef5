"""Optimizers, wrappers, hooks and schedulers of the kinds that jobs use, for tests to draw from."""

from functools import partial

import torch
from torch import optim


class Renamed(optim.Adam):
    pass


class Averaging(optim.AdamW):
    """Adds state of its own to its parent's."""

    def step(self, closure=None):
        super().step(closure)
        look_ahead(self)


# A class runs step hooks once it has had an instance, so Averaging's numbers would depend on the jobs before it.
optim.AdamW([torch.zeros(1)])


class FromScratch(optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            self.update(group, [each for each in group["params"] if each.grad is not None])

    def mean(self, weight):
        return self.state[weight].setdefault("mean", torch.zeros_like(weight))


class CountsInTheGroup(FromScratch):
    """As Apex's FusedAdam."""

    def update(self, group, weights):
        group["step"] = group.get("step", 0) + 1
        for weight in weights:
            weight.sub_(self.mean(weight).lerp_(weight.grad, 0.1), alpha=group["lr"] / (1 - 0.9 ** group["step"]))


class StartsFromTheGradient(FromScratch):
    """As NovoGrad. Its count is a Python integer."""

    def update(self, group, weights):
        for weight in weights:
            state = self.state[weight]
            if not state:
                state.update(step=0, mean=weight.grad.clone())
            state["step"] += 1
            weight.sub_(state["mean"].lerp_(weight.grad, 0.1), alpha=group["lr"] / state["step"])


class CachesLists(FromScratch):
    """Gathers its state once, as for the foreach operators."""

    def __init__(self, groups, lr):
        super().__init__(groups, lr)
        self.lists = {}

    def update(self, group, weights):
        key = tuple(map(id, weights))
        if key not in self.lists:
            self.lists[key] = [self.mean(each) for each in weights]
        for weight, mean in zip(weights, self.lists[key]):
            weight.sub_(mean.lerp_(weight.grad, 0.1), alpha=group["lr"])


class MovesAtRateZero(FromScratch):
    """Its weight decay does not go with the learning rate."""

    def update(self, group, weights):
        for weight in weights:
            weight.mul_(0.99).sub_(self.mean(weight).lerp_(weight.grad, 0.1), alpha=group["lr"])


OPTIMIZERS = {
    "SGD": optim.SGD,
    "SGD, decay": partial(optim.SGD, weight_decay=0.1),
    "SGD, momentum": partial(optim.SGD, momentum=0.9),
    "SGD, Nesterov, decay": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "SGD, dampening": partial(optim.SGD, momentum=0.9, dampening=0.5),
    "Adam": optim.Adam,
    "Adam, amsgrad, decay": partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "AdamW": optim.AdamW,
    "AdamW, foreach": partial(optim.AdamW, foreach=True),
    "AdamW, fused": partial(optim.AdamW, fused=True),
    "Adamax": optim.Adamax,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "RMSprop": optim.RMSprop,
    "RMSprop, centered, decay": partial(optim.RMSprop, centered=True, momentum=0.5, weight_decay=0.1),
    "Adadelta": optim.Adadelta,
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5),
    "Adafactor": optim.Adafactor,
    "Rprop": optim.Rprop,
    "ASGD": optim.ASGD,
    **{each.__name__: each for each in (Renamed, Averaging, *FromScratch.__subclasses__())},
}


class Wrapper(optim.Optimizer):
    """Hands everything on to the optimizer within, as Accelerate's does."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    state = property(lambda self: self.optimizer.state)
    param_groups = property(lambda self: self.optimizer.param_groups)
    defaults = property(lambda self: self.optimizer.defaults)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure=None):
        self.optimizer.step(closure)


def stepping(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


@torch.no_grad()
def look_ahead(optimizer, *_):
    """A hook for after the step, which keeps slow weights in the optimizer's state."""
    for weight in stepping(optimizer):
        slow = optimizer.state[weight].setdefault("slow", getattr(weight, "first_slow", weight).clone())
        weight.lerp_(slow.lerp_(weight, 0.5), 0.5)


def warm_up(optimizer, *_):
    """A hook for before the step, which counts in the groups."""
    for group in optimizer.param_groups:
        group["seen"] = group.get("seen", 0) + 1
    for weight in stepping(optimizer):
        weight.grad.mul_(1 - 0.5 ** optimizer.param_groups[0]["seen"])


class OutsideScheduler:
    """No LRScheduler. It notes its base rate as timm's does."""

    def __init__(self, optimizer, last_epoch=-1):
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.bases = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.step()

    def step(self):
        self.last_epoch += 1
        for group, base in zip(self.optimizer.param_groups, self.bases):
            group["lr"] = base / (1 + self.last_epoch)


SCHEDULERS = {
    "LambdaLR": partial(optim.lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch),
    "StepLR": partial(optim.lr_scheduler.StepLR, step_size=2, gamma=0.5),
    "LinearLR": partial(optim.lr_scheduler.LinearLR, start_factor=0.5, total_iters=4),
    "outside": OutsideScheduler,
}
