from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import torch
from . import _toy as toy
from . import _undo as undo
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="Asking a fresh optimizer for its state, as a checkpoint at step 0 does, changes the rest of the run.",
    cause="`get_state_dict` makes the state by a real step with zero gradients and a learning rate of 0. That step is "
    "counted, leaves weight decay in the momentum, runs the step hooks, and lets some optimizers move the weights.",
    remedy="Gives torch's optimizers their starting state without a step. Any other optimizer takes the step, but gets "
    "its weights back at once, and the rest at its first real step unless a checkpoint was loaded by then.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/164929",
)
PATCH.probe(upstream.probe)
PATCH.guard(upstream.SET)(undo.keep_what_was_loaded)


@PATCH.guard(Target(upstream.HELPERS, "_init_optim_state", "optim"))
def make_state(invocation: Invocation) -> Iterator[None]:
    optimizer = invocation["optim"]
    if optimizer.state:
        return
    if any(parameter.grad is not None for parameter in upstream.parameters(optimizer)):
        invocation.function = _skip  # as upstream does, though torch 2.4 raises
    elif str(getattr(optimizer.step, "__module__", "")).startswith("torch.optim."):
        optimizer.state.update(_starting_state(optimizer))
        optimizer._opt_called = True  # as after upstream's step; a scheduler warns without it
        invocation.function = _skip
        _watch(optimizer)
    else:
        yield from undo.around_the_step(PATCH, optimizer, _announce)


def _skip(optim: Any) -> None:
    pass


def _starting_state(optimizer: Any) -> dict[Any, Any]:
    """LBFGS and SparseAdam get none. Upstream's step raises for them."""
    try:
        for group in optimizer.param_groups:
            for parameter in (each for each in group["params"] if each.requires_grad):
                if isinstance(optimizer, torch.optim.SGD):
                    if group["momentum"]:
                        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
                elif hasattr(optimizer, "_init_group"):
                    _init_group(optimizer, group, parameter)
        return dict(optimizer.state)
    finally:
        optimizer.state.clear()  # upstream would take half a state for a whole one


def _init_group(optimizer: Any, group: dict[str, Any], parameter: Any) -> None:
    """It makes the state of parameters that have a gradient, and appends it to the lists that follow the group."""
    _, *names = inspect.signature(optimizer._init_group).parameters
    # torch 2.4's AdamW has a setting among them.
    lists: list[Any] = [group[name] if name == "amsgrad" else [] for name in names]
    parameter.grad = torch.empty_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
    try:
        optimizer._init_group({**group, "params": [parameter]}, *lists)
    finally:
        parameter.grad = None


def _watch(optimizer: Any) -> None:
    optim, groups = torch.optim, optimizer.param_groups
    if not optimizer.state:
        return
    # These start from the first gradient, or from the learning rate of that moment.
    if isinstance(optimizer, (optim.Rprop, optim.ASGD)) or any(group.get("dampening") for group in groups):
        undo.at_the_first_step(PATCH, optimizer, [], _announce)
        return
    if isinstance(optimizer, (optim.SGD, optim.RMSprop, optim.Adadelta)):  # they don't use the count of steps
        matters = any(group["weight_decay"] for group in groups)
    else:
        matters = not isinstance(optimizer, getattr(optim, "Muon", ()))
    if matters:
        parameter, entry = next(iter(optimizer.state.items()))
        first = upstream.local(next(iter(entry.values())))
        upstream.StepHook(PATCH, optimizer, partial(_announce_unless_loaded, groups, parameter, first._version))


def _announce_unless_loaded(groups: Any, parameter: Any, version: int, optimizer: Any) -> bool:
    """load_state_dict makes new groups, and dcp.load writes in place."""
    entry = optimizer.state.get(parameter)
    if optimizer.param_groups is groups and entry:
        first = upstream.local(next(iter(entry.values())))
        if first._version == version and not (first.is_cpu and first.any()):  # no host sync
            _announce(optimizer)
    return True


def _announce(optimizer: Any) -> None:
    PATCH.announce(
        f"rank {upstream.rank()} asked for the state of {type(optimizer).__name__} before it had any. Unpatched, that "
        "counts as a step; here it did not, so the run equals one that never asked."
    )


@PATCH.reproduction
def reproduce(rank: int) -> None:
    pair = toy.fresh()
    toy.helpers().get_optimizer_state_dict(*pair)
    got, want = toy.train(*pair), toy.train(*toy.fresh())
    assert got == want, f"trained to {got} after asking, and to {want} without"
