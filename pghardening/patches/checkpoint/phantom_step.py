from __future__ import annotations

import inspect
from itertools import compress
from typing import Any, Iterator, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

from ...calls.table import BACKWARD
from ...core import callsite
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import own_rank, torch
from ...ranks import facts, lifetime, streams
from .. import _starting_state as starting_state
from .. import _steps as steps
from .._samples import readable, unobserved
from .._tensors import any_nonzero, is_plain, leaves, local
from . import _templates as templates
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    bug="Asking a fresh optimizer for its state makes it take a step.",
    symptom="Asking a fresh optimizer for its state, as a checkpoint at step 0 does, changes the rest of the run.",
    cause="`get_state_dict` makes the state by a real step with zero gradients and a learning rate of 0. That step is "
    "counted, leaves weight decay in the momentum, and lets some optimizers move the weights.",
    remedy="Gives torch's own optimizers their starting state without a step. Any other takes upstream's step, and "
    "so do Rprop, ASGD, dampened SGD and an optimizer with step hooks. If that step has left a trace, and is saved "
    "or trained on, the patch warns.",
    affected="torch 2.4, 2.13 and 2.16.",
    link="https://github.com/pytorch/pytorch/issues/164929",
)
PATCH.uses(lifetime.meeting)
PATCH.probe(upstream.probe)


class _Step(NamedTuple):
    """The step that upstream has taken to make an optimizer's state."""

    line: str  # the job's line that asked for the state
    groups_id: int  # of the optimizer's param_groups list, which load_state_dict replaces
    old_counts: list[Any] | None  # the integers among the groups' settings before the step, if it changed them
    has_moved: bool  # the step changed the weights
    may_have_changed_state: bool


class _State:
    """Parameters are known by their ids: one that refers to its optimizer would else keep that alive."""

    def __init__(self) -> None:
        # Optimizers that got their starting state without a step, with the parameters for which that matters.
        self.spared: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
        self.unused: WeakSet[Any] = WeakSet()  # those that have not seen a backward pass since
        # From their first step on: the parameters that no load has filled, until one gets a gradient.
        self.unfilled: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
        self.stepped: WeakKeyDictionary[Any, _Step] = WeakKeyDictionary()  # optimizers that took upstream's step
        # Where get_state_dict has returned copies, one of them, by which we recognise that dict when it is saved.
        self.copies: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()


state = PATCH.keeps(_State)


@PATCH.guard(Target(upstream.HELPERS, "_init_optim_state", "optim"))
def make_state(invocation: Invocation) -> Iterator[None] | None:
    optimizer = invocation["optim"]
    if not upstream.is_fresh(optimizer):
        return None
    # If only some ranks skipped the step, their replicas would diverge from those of unpatched peers.
    if not (starting_state.is_known(optimizer) and facts.is_on_everywhere(PATCH)):
        return _watch_the_step(steps.unwrapped(optimizer), invocation)
    trained = [each for each in steps.parameters(optimizer) if each.requires_grad]
    optimizer.state.update(starting_state.of(optimizer, trained))
    optimizer._opt_called = True  # as after upstream's step; a scheduler warns without it
    invocation.function = lambda *args, **kwargs: None
    state.spared[optimizer] = {id(each) for group in _groups_that_a_step_changes(optimizer) for each in group["params"]}
    state.unused.add(optimizer)
    if isinstance(optimizer, torch.optim.SparseAdam):
        PATCH.announce("get_state_dict gives SparseAdam its starting state. Unpatched, it fails on dense gradients.")
    return None


def _groups_that_a_step_changes(optimizer: Any) -> list[Any]:
    """Returns the groups whose state a step with zero gradients may change.

    Most optimizers count their steps, but some of torch's only accumulate the weight decay.
    """
    step, groups = inspect.unwrap(type(optimizer).step), optimizer.param_groups
    name = step.__qualname__ if step.__module__.startswith("torch.optim.") else ""
    if name == "SGD.step":
        return [each for each in groups if each["momentum"] and (each["weight_decay"] or each["dampening"])]
    if name in ("RMSprop.step", "Adadelta.step"):
        return [each for each in groups if each["weight_decay"]]
    return [] if name == "Muon.step" else list(groups)


def _watch_the_step(optimizer: Any, invocation: Invocation) -> Iterator[None]:
    state.stepped.pop(optimizer, None)
    groups = optimizer.param_groups
    weights = [local(next((each for each in group["params"] if each.requires_grad), None)) for group in groups[:4]]
    corners = [each[(slice(4),) * each.dim()] for each in weights if is_plain(each)]
    copies, before = [each.clone() for each in corners], _integers(groups)
    yield
    if not invocation.error:
        state.stepped[optimizer] = _Step(
            callsite.user_line(),
            id(groups),
            before if _integers(groups) != before else None,
            any(any_nonzero([~torch.isclose(*pair, 0, 0, equal_nan=True) for pair in zip(corners, copies)])),
            bool(_groups_that_a_step_changes(optimizer)),
        )


def _integers(groups: list[Any]) -> list[Any]:
    return [[value for key, value in group.items() if type(value) is int and key != "lr"] for group in groups]


def _shows(optimizer: Any, step: _Step) -> bool:
    """Returns whether upstream's step has left a trace: moved weights, a step count, or weight decay in the state.

    Other values don't count, since the optimizer may simply start with them.
    """
    groups = optimizer.param_groups
    if step.has_moved or step.old_counts not in (None, _integers(groups)):
        return True
    if not step.may_have_changed_state:
        return False
    entry = next((each for each in optimizer.state.values() if isinstance(each, dict) and each), {})
    counts = [value for key, value in entry.items() if type(value) is int or key == "step"]
    if counts or not entry or any(group.get("dampening") for group in groups):
        return any(each == 1 for each in counts) if counts else bool(entry)
    tensors = [each for each in entry.values() if torch.is_tensor(each)]
    return any(group.get("weight_decay") for group in groups) and any(any_nonzero(tensors))


def _warn(optimizer: Any, consequence: str) -> None:
    step = state.stepped.pop(optimizer, None)
    if step and step.groups_id == id(optimizer.param_groups) and _shows(optimizer, step):
        PATCH.doubt(
            f"on rank {own_rank()}, get_state_dict at {step.line} made the state of {type(optimizer).__name__} by a "
            f"step with zero gradients. {consequence} from a run that never asked",
            "leave a fresh optimizer out of a checkpoint, as in `if optimizer.state: state['optim'] = "
            "get_optimizer_state_dict(model, optimizer)`, and ask for its state only when there is one to load.",
        )


def _announce(optimizer: Any) -> None:
    PATCH.announce(
        f"rank {own_rank()} asked for the state of {type(optimizer).__name__} before it had any. Unpatched, that "
        "counts as a step; here it did not, so the run equals one that never asked."
    )


def _mend_negative_counts(optimizer: Any) -> None:
    """A job that undoes upstream's step itself subtracts 1 from each count, and would now divide by zero."""
    counts = {id(each): readable(entry.get("step")) for each, entry in optimizer.state.items()}
    counts = {key: count for key, count in counts.items() if count is not None}
    with unobserved(), torch.inference_mode():  # in which the state may have been made
        for key in compress(counts, any_nonzero([each < 0 for each in counts.values()])):
            counts[key].zero_()
            state.spared.get(optimizer, set()).discard(key)  # it has the same state on stock


def _unfilled(optimizer: Any) -> set[int]:
    """Returns the ids of the parameters that still have their starting state, where upstream would have another."""
    _mend_negative_counts(optimizer)
    spared = state.spared[optimizer]
    found = [each for each in steps.parameters(optimizer) if id(each) in spared and optimizer.state.get(each)]
    witnesses = [starting_state.witness(optimizer.state[each]) for each in found]
    found = [each for each, has_stepped in zip(found, any_nonzero(witnesses)) if not has_stepped]
    if isinstance(optimizer, torch.optim.SGD):  # a weight of zero leaves no decay in the momentum
        found = list(compress(found, any_nonzero(found)))
    return set(map(id, found))


# A load replaces the state, so that the step no longer matters.


@PATCH.on(templates.LOADED)
def forget_after_a_load(load: templates.Load) -> None:
    state.stepped.clear()


@PATCH.guard(upstream.SET)
def forget_after_a_resume(invocation: Invocation) -> Iterator[None]:
    yield
    for optimizer in map(steps.unwrapped, invocation["optimizers"]):
        state.stepped.pop(optimizer, None)
        state.copies.pop(optimizer, None)


# The state is trained on.


@PATCH.guard(BACKWARD)
def prepare_for_a_compiled_step(invocation: Invocation) -> None:
    """A step that was compiled earlier runs no hook."""
    while state.unused and not streams.is_capturing():
        _mend_negative_counts(state.unused.pop())


@PATCH.on(steps.BEFORE_STEP)
def warn_of_the_step(optimizer: Any) -> None:
    if state.stepped:
        _warn(optimizer, "Training goes on from that step, so it differs")


@PATCH.on(steps.BEFORE_STEP)
@PATCH.on(steps.AFTER_STEP)  # with a closure, the gradients exist only after the step has begun
def announce(optimizer: Any) -> None:
    if state.spared and optimizer in state.spared:
        state.unfilled[optimizer] = _unfilled(optimizer)
        del state.spared[optimizer]
    unfilled = state.unfilled.pop(optimizer, None) if state.unfilled else None
    if unfilled and any(each.grad is not None for each in steps.parameters(optimizer) if id(each) in unfilled):
        _announce(optimizer)
    elif unfilled:
        state.unfilled[optimizer] = unfilled


@PATCH.on(steps.STEP_IS_COMPILED)
def speak_before_a_compiled_step() -> None:
    for optimizer in [*state.stepped, *state.spared]:
        if any(each.grad is not None for each in steps.parameters(optimizer)):
            warn_of_the_step(optimizer)
            announce(optimizer)


# The state is saved or copied, so that its next step may be out of our sight.


@PATCH.guard(upstream.GET)
def note_copies(invocation: Invocation) -> Iterator[None]:
    yield
    tensor = next(_tensors(invocation.result), None)
    asked = list(map(steps.unwrapped, invocation["optimizers"]))
    fresh_ids = set(map(id, [*state.stepped, *state.spared]))
    fresh = [each for each in asked if id(each) in fresh_ids]
    # A weak reference to an optimizer's own tensor would make torch.utils.swap_tensors fail.
    if fresh and tensor is not None and not any(tensor is own for each in asked for own in _tensors(each.state)):
        state.copies.update(dict.fromkeys(fresh, ref(tensor)))


@PATCH.guard(Target(upstream.SAVE.module, "_stateful_to_state_dict"))  # which save and async_save begin with
def speak_at_a_distributed_save(invocation: Invocation) -> Iterator[None]:
    yield
    _speak_if_saved(invocation.result)


@PATCH.guard(Target("torch.serialization", "save", "obj"))
def speak_at_a_save(invocation: Invocation) -> None:
    _speak_if_saved(invocation["obj"])


@PATCH.guard(Target("torch.optim.optimizer", "Optimizer.__getstate__", "self"))
def speak_at_a_copy(invocation: Invocation) -> None:
    optimizer = invocation["self"]
    if state.spared and optimizer in state.spared and _unfilled(optimizer):
        _announce(optimizer)


def _speak_if_saved(saved: Any) -> None:
    fresh = [*state.stepped, *state.spared]
    saved_ids = set(map(id, _tensors(saved))) if fresh else set()
    for optimizer in fresh:
        copy = state.copies[optimizer]() if optimizer in state.copies else None
        if not saved_ids.isdisjoint(map(id, [copy, *_tensors(optimizer.state)])):
            _warn(optimizer, "The checkpoint holds that step, so a run that resumes from it differs")
            if optimizer in state.spared and _unfilled(optimizer):
                _announce(optimizer)


def _tensors(value: Any) -> Iterator[Any]:
    return filter(torch.is_tensor, leaves(value))
