"""A small training job that asks for its optimizer's state, saves and resumes, in many of the ways that jobs do."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Optional

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from optimizers import OPTIMIZERS, SCHEDULERS, Wrapper, look_ahead, stepping, warm_up
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS, RATE = 5, 0.05
FORMS = {
    "nested": {},
    "flattened": {"flatten_optimizer_state_dict": True},
    "full": {"full_state_dict": True},
    "full, in a file": {"full_state_dict": True},
    "broadcast, in a file": {"full_state_dict": True, "broadcast_from_rank0": True},
    "bare": {},  # the optimizer's own state_dict()
}
# For each optimizer, the layers in each of its groups.
LAYOUTS = {
    "one group": [[(0, 1)]],
    "two groups": [[(0,), (1,)]],
    "two optimizers": [[(0,)], [(1,)]],
    "empty group last": [[(0, 1), ()]],
    "empty group first": [[(), (0, 1)]],
    "two empty groups": [[(), (0, 1), ()]],
}
# What the second layer does before the save, in the step that follows it, and from then on.
FATES = {
    "trained": ("trains", "trains", "trains"),
    "renamed": ("trains", "trains", "trains"),
    "frozen for good": ("frozen", "frozen", "frozen"),
    "thawed later": ("frozen", "frozen", "trains"),
    "thawed at the save": ("frozen", "trains", "trains"),
    "frozen at the save": ("trains", "frozen", "frozen"),
    "frozen for a while": ("trains", "frozen", "trains"),
    "unused": ("unused", "unused", "unused"),
    "used later": ("unused", "trains", "trains"),
}


class CheckingPlanner(dcp.DefaultLoadPlanner):
    def create_local_plan(self):
        plan = super().create_local_plan()
        assert plan.items
        return plan


PLANNERS = {
    "default": lambda: None,
    "subclass": CheckingPlanner,
    "partial": lambda: dcp.DefaultLoadPlanner(allow_partial_load=True),
}


@dataclass
class Job:
    optimizer: str
    is_wrapped: bool
    hook: Optional[str]
    layout: str
    scheduler: Optional[str]
    scheduler_made: str
    fate: str
    form: str
    is_stateful: bool
    is_strict: bool
    planner: str
    asks: Optional[str]
    saves_at: int
    saves_with_gradients: bool
    before_the_load: Optional[str]
    parallel: str

    @property
    def is_full(self):
        return "full_state_dict" in FORMS[self.form]

    @property
    def is_in_a_file(self):
        return self.form.endswith("in a file")

    def is_possible(self):
        """Leaves out what can't train, and broadcasts in which rank 0 of stock raises while rank 1 waits."""
        if self.optimizer in ("Adafactor", "Rprop") and self.parallel == "FSDP2":
            return False
        # These hooks change the run in upstream's extra step, which it takes whatever else is repaired.
        if self.hook and self.is_full and len(self.hazards()) > 1:
            return False
        goes_on = self.scheduler_made in ("after, with last_epoch", "after, and replayed")
        if goes_on and self.scheduler in ("StepLR", "LinearLR"):  # the job would scale the loaded rate once more
            return False
        if len(self.hazards()) > 1 and not self.can_be_warned():
            return False
        if not self.form.startswith("broadcast"):
            return True
        if self.is_strict and {"renamed", "a parameter has no state"} & set(self.hazards()):
            return False
        return "empty" not in self.layout and not (self.saves_with_gradients and not self.saves_at)

    def can_be_warned(self):
        """Two hazards need a warning. None is due for a fault in other people's code, or for a lax load."""
        is_unseen = self.optimizer == "CachesLists" or (self.scheduler == "outside" and self.scheduler_made != "before")
        return not is_unseen and self.planner != "partial" and self.is_strict

    def hazards(self):
        """The faults of stock that it may meet. pghardening may speak to such a job, and to no other."""
        before, at_the_save, _ = FATES[self.fate]
        is_stateless = self.optimizer in ("SGD", "SGD, decay")
        has_idle_optimizer = self.layout == "two optimizers" and at_the_save == "frozen"
        is_new_phase = self.scheduler_made == "after, for a new phase"
        sets_its_own_base = is_new_phase and self.scheduler == "outside" and not self.is_in_a_file
        found = {
            "asks a fresh optimizer": self.asks == "at step 0" or not self.saves_at,
            "asks an optimizer that keeps no state": (is_stateless and (self.is_wrapped or self.hook))
            or (has_idle_optimizer and self.hook),
            "splits no state": is_stateless and self.layout == "two optimizers",
            "shards no state": self.is_full and (is_stateless or has_idle_optimizer),
            "offers less state than was saved": self.before_the_load in ("backward", "partial step")
            or self.form == "bare",
            "takes no step that would make the hook's state": self.optimizer == "Adagrad" and self.hook,
            "steps after the weights are in": self.optimizer == "MovesAtRateZero" and self.is_in_a_file,
            "replaces cached state": self.optimizer == "CachesLists" and self.is_full,
            "a parameter has no state": before != "trains" and at_the_save != "frozen",
            "a frozen parameter has state": before == "trains" and at_the_save == "frozen",
            "renamed": self.fate == "renamed",
            "empty groups": "empty" in self.layout,
            "initial_lr": self.scheduler and self.scheduler_made != "before" and not sets_its_own_base,
        }
        return [name for name in found if found[name]]


def any_job(dice):
    def usually(usual, *others):
        return usual if dice.random() < 0.6 else dice.choice(others)

    return Job(
        optimizer=dice.choice(list(OPTIMIZERS)),
        is_wrapped=dice.random() < 0.2,
        hook=usually(None, None, "after the step", "before the step", "global"),
        layout=usually("one group", "two groups", "two optimizers", *LAYOUTS),
        scheduler=dice.choice([None, "outside", *SCHEDULERS]),
        scheduler_made=usually("before", "after, with last_epoch", "after, and replayed", "after, for a new phase"),
        fate=usually("trained", *FATES),
        form=dice.choice(["nested", "nested", "flattened", *FORMS]),
        is_stateful=dice.random() < 0.5,
        is_strict=dice.random() < 0.8,
        planner=usually("default", "subclass", "partial"),
        asks=usually(None, "at step 0", "after each backward", "after each step"),
        saves_at=dice.choice([0, 1, 1, 2, 2, 3]),
        saves_with_gradients=dice.random() < 0.2,
        before_the_load=usually(None, "backward", "partial step", "step"),
        parallel=dice.choice(["plain", "plain", "DDP", "FSDP2"]),
    )


@lru_cache(maxsize=None)
def mesh():
    return init_device_mesh("cpu", (2,))


class Network(torch.nn.Module):
    def __init__(self, second_name):
        super().__init__()
        torch.manual_seed(0)
        self.first = torch.nn.Linear(3, 3)
        self.add_module(second_name, torch.nn.Linear(3, 3, bias=False))

    def forward(self, x, depth):
        for layer in list(self.children())[:depth]:
            x = layer(x).tanh()
        return (x - 0.5).square().mean()


class Trainer:
    """What one process of the job holds. It is Stateful, as the tutorial's AppState."""

    def __init__(self, job, second_name="second"):
        self.job, self.second_name, self.schedulers = job, second_name, []
        self.options = helpers.StateDictOptions(strict=job.is_strict, **FORMS[job.form])
        self.model = Network(second_name)
        self.layers = list(self.model.children())
        if job.parallel == "DDP":
            self.model = torch.nn.parallel.DistributedDataParallel(self.model, find_unused_parameters=True)
        elif job.parallel == "FSDP2":
            fully_shard(self.model, mesh=mesh())
        self.optimizers = [self.new_optimizer(groups) for groups in LAYOUTS[job.layout]]

    def new_optimizer(self, layers_by_group):
        groups = [
            {"params": [each for at in layers for each in self.layers[at].parameters()], "lr": RATE / (1 + place)}
            for place, layers in enumerate(layers_by_group)
        ]
        optimizer = OPTIMIZERS[self.job.optimizer](groups, lr=RATE)
        if self.job.hook == "after the step":
            optimizer.register_step_post_hook(look_ahead)
        elif self.job.hook == "before the step":
            optimizer.register_step_pre_hook(warm_up)
        return Wrapper(optimizer) if self.job.is_wrapped else optimizer

    def groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def schedule(self, replayed=0, **options):
        make = SCHEDULERS.get(self.job.scheduler)
        self.schedulers = [make(each, **options) for each in self.optimizers if make]
        for scheduler in self.schedulers * replayed:
            scheduler.step()

    def start_a_new_phase(self):
        """torch's schedulers go on from the present rate, and the other one from a rate that the job sets."""
        for group in self.groups() if self.job.scheduler == "outside" else ():
            group["lr"] = RATE / 50
        self.schedule()

    def enter(self, step):
        phase = 0 if step < self.job.saves_at else 1 if step == self.job.saves_at else 2
        fate = FATES[self.job.fate][phase]
        self.layers[1].requires_grad_(fate != "frozen")
        self.depth = 1 if fate == "unused" else 2

    def backward(self, step, depth=None):
        seed = 2 * step + (self.job.parallel != "plain") * dist.get_rank()
        self.model(torch.randn(4, 3, generator=torch.Generator().manual_seed(seed)), depth or self.depth).backward()

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()

    def train(self, steps, asks=None):
        for step in steps:
            self.enter(step)
            if asks == "at step 0" and not step:
                self.ask()
            self.backward(step)
            if asks == "after each backward":
                self.ask()
            self.update()
            for scheduler in self.schedulers:
                scheduler.step()
            yield []
            if asks == "after each step":
                self.ask()

    def numbers(self):
        parts = [each.to_local() if hasattr(each, "to_local") else each for each in self.model.parameters()]
        return [number for each in parts for number in each.flatten().tolist()] + [each["lr"] for each in self.groups()]

    def ask(self):
        return helpers.get_optimizer_state_dict(self.model, self.optimizers, options=self.options)

    def run_the_hook(self):
        """As in upstream's extra step. No repair takes that back, since one rank alone may have the hook."""
        self.enter(0)
        for each in self.model.parameters():
            each.grad = torch.zeros_like(each) if each.requires_grad else None
        for optimizer in self.optimizers:
            if self.job.hook == "before the step":
                warm_up(optimizer)
            else:  # an entry in the state would keep the optimizer from making its own
                for each in stepping(optimizer):
                    each.first_slow = each.detach().clone()
        self.model.zero_grad()

    def state_dict(self):
        if self.job.form == "bare":
            optimizers = {f"optimizer{at}": each for at, each in enumerate(self.optimizers)}
            state = {key: each.state_dict() if self.job.is_stateful else each for key, each in optimizers.items()}
        else:
            state = {"optimizers": self.ask()}
        # A job that renames a layer takes care of the weights, but forgets the optimizer.
        weights = helpers.get_model_state_dict(self.model, options=self.options)
        return {"model": {key.replace(self.second_name, "second"): each for key, each in weights.items()}, **state}

    def load_state_dict(self, state):
        weights = {key.replace("second", self.second_name): each for key, each in state["model"].items()}
        helpers.set_model_state_dict(self.model, weights, options=self.options)
        if self.job.form != "bare":
            helpers.set_optimizer_state_dict(self.model, self.optimizers, state["optimizers"], options=self.options)
        elif self.job.is_stateful:
            for at, optimizer in enumerate(self.optimizers):
                optimizer.load_state_dict(state[f"optimizer{at}"])

    def save(self, path):
        if self.job.is_in_a_file:
            state = self.state_dict()
            if not dist.get_rank():
                torch.save(state, path)
        else:
            state = {"trainer": self} if self.job.is_stateful else self.state_dict()
            dcp.save(state, storage_writer=dcp.FileSystemWriter(path, sync_files=False))

    def load(self, path):
        if self.job.is_in_a_file:
            is_sent = self.options.broadcast_from_rank0 and dist.get_rank()
            self.load_state_dict({"model": {}, "optimizers": {}} if is_sent else torch.load(path))
        elif self.job.is_stateful:
            dcp.load({"trainer": self}, checkpoint_id=path, planner=PLANNERS[self.job.planner]())
        else:
            state = self.state_dict()
            dcp.load(state, checkpoint_id=path, planner=PLANNERS[self.job.planner]())
            self.load_state_dict(state)


@contextmanager
def process(job, **options):
    hooks = [register_optimizer_step_post_hook(look_ahead)] if job.hook == "global" else []
    try:
        yield Trainer(job, **options)
    finally:
        for hook in hooks:
            hook.remove()


def uninterrupted(job):
    """Never asks, saves or loads. Where the job asks a fresh optimizer, only its hook runs."""
    with process(job) as trainer:
        trainer.schedule()
        if job.hook and "asks a fresh optimizer" in job.hazards():
            trainer.run_the_hook()
        yield from trainer.train(range(job.saves_at))
        if job.scheduler_made == "after, for a new phase":
            # The job counts on dcp.load to leave the old base behind. From a file it hands that in itself.
            for group in [] if job.is_in_a_file else trainer.groups():
                group.pop("initial_lr", None)
            trainer.start_a_new_phase()
        yield from trainer.train(range(job.saves_at, STEPS))
        yield trainer.numbers()


def saving(job, path):
    with process(job) as trainer:
        trainer.schedule()
        yield from trainer.train(range(job.saves_at), job.asks)
        trainer.enter(job.saves_at)
        if job.saves_with_gradients:
            trainer.backward(job.saves_at)
        trainer.save(path)
        yield []


def resuming(job, path):
    with process(job, second_name="expert" if job.fate == "renamed" else "second") as trainer:
        trainer.enter(job.saves_at)
        if job.scheduler_made == "before":
            trainer.schedule(replayed=job.saves_at)
        if job.before_the_load:  # as to compile the model, or to see whether it fits
            trainer.backward(STEPS, depth=1 if job.before_the_load == "partial step" else None)
        if job.before_the_load in ("step", "partial step"):
            trainer.update()
        trainer.load(path)
        trainer.model.zero_grad()
        if job.scheduler_made == "after, with last_epoch":
            trainer.schedule(last_epoch=job.saves_at - 1)
        elif job.scheduler_made == "after, and replayed":
            trainer.schedule(replayed=job.saves_at)
        elif job.scheduler_made == "after, for a new phase":
            trainer.start_a_new_phase()
        yield []
        yield from trainer.train(range(job.saves_at, STEPS))
        yield trainer.numbers()


def interrupted(job, path):
    yield from saving(job, path)
    yield from resuming(job, path)
