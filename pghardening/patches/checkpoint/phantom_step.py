from __future__ import annotations

import inspect
from contextlib import ExitStack
from itertools import compress
from typing import Any, Iterator, NamedTuple
from weakref import ref

from ...core import callsite, device
from ...core.device import unobserved
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.patch import Harm, Kind, Patch, Target
from ...core.tensors import any_nonzero, is_plain, leaves, local
from ...core.upstream import own_rank, torch
from ...peers.consent import Consent
from ...steps import optimizers as steps
from ...steps import passes
from ...steps.samples import readable
from .. import _starting_state as starting_state
from . import _templates as templates
from . import _upstream as upstream

PATCH = Patch(
    __name__,
    kind=Kind.REPAIR,
    harm=Harm.WRONG,
    bug="Asking a fresh optimizer for its state makes it take a step.",
    symptom="Asking a fresh optimizer for its state, as a checkpoint at step 0 does, changes the rest of the run.",
    cause="`get_state_dict` makes the state by a real step with zero gradients and a learning rate of 0. That step is "
    "counted, leaves weight decay in the momentum, and lets some optimizers move the weights.",
    remedy="Gives torch's own optimizers their starting state again, right after that step. Rprop, ASGD, dampened SGD "
    "and all others keep the step. If it has left a trace, and is saved or trained on, the patch warns.",
    affected="torch 2.2 to 2.16. The patch needs 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/164929",
)
PATCH.probe(upstream.probe)
_CONSENT = Consent(PATCH)  # a rank that alone lost the step would drift from its replicas

_CHANGE = "takes that step back"


class _Step(NamedTuple):
    """The step that upstream has taken to make an optimizer's state."""

    line: str  # the job's line that asked for the state
    old_counts: list[Any] | None  # the integers among the groups' settings before the step, if it changed them
    has_moved: bool  # the step changed the weights
    may_have_changed_state: bool


class _State:
    """Parameters are known by their positions: one that refers to its optimizer would else keep that alive."""

    def __init__(self) -> None:
        # Optimizers that got their starting state back, with the parameters for which that matters.
        self.spared: IdentityMap[set[int]] = IdentityMap()
        self.unused: IdentityMap[None] = IdentityMap()  # those that have not seen a backward pass since
        # From their first step on: the parameters that no load has filled, until one gets a gradient.
        self.unfilled: IdentityMap[set[int]] = IdentityMap()
        self.stepped: IdentityMap[_Step] = IdentityMap()  # optimizers that took upstream's step
        # Where get_state_dict has returned copies, the storage of one, by which we recognise that dict when it is
        # saved.
        self.copies: IdentityMap[ref[Any]] = IdentityMap()


state = PATCH.keeps(_State)


@PATCH.guard(Target(upstream.HELPERS, "_init_optim_state", "optim"))
def follow_the_step(invocation: Invocation) -> Iterator[None]:
    """Lets upstream step, so that the job's hooks and the optimizer's collectives run on each rank as they do there."""
    given = invocation["optim"]
    if not upstream.is_fresh(given):
        return
    if type(given) is torch.optim.SparseAdam:
        given.state.update(starting_state.of(given, [each for each in steps.parameters(given) if each.requires_grad]))
        invocation.function = lambda *args, **kwargs: None
        PATCH.announce("get_state_dict gives SparseAdam its starting state. Unpatched, it fails on dense gradients.")
        return
    optimizer = steps.unwrapped(given)
    state.stepped.pop(optimizer)
    groups = optimizer.param_groups
    weights = [local(next((each for each in group["params"] if each.requires_grad), None)) for group in groups[:4]]
    corners = [each[(slice(4),) * each.dim()] for each in weights if is_plain(each)]
    copies = [each.clone() for each in corners]
    counts = _integers(groups)
    is_known = starting_state.is_known(given)
    has_own_start: list[bool] = []  # the job's hooks, which run before ours, may give the optimizer another start
    with ExitStack() as hooks:
        if is_known:
            hook = given.register_step_pre_hook(lambda own, *_: has_own_start.append(starting_state.has_begun(own)))
            hooks.callback(hook.remove)
        yield
    if invocation.error:
        return
    is_taken_back = is_known and _CONSENT.is_given and not any(has_own_start)
    if is_taken_back:
        _take_the_step_back(optimizer)
    step = _Step(
        callsite.user_line(),
        counts if _integers(groups) != counts and not is_taken_back else None,
        any(any_nonzero([~torch.isclose(*pair, 0, 0, equal_nan=True) for pair in zip(corners, copies)])),
        not is_taken_back and bool(_groups_that_a_step_changes(optimizer)),
    )
    if step.old_counts or step.has_moved or step.may_have_changed_state:
        state.stepped[optimizer] = step


def _take_the_step_back(optimizer: Any) -> None:
    restored = set(map(id, starting_state.restore(optimizer)))
    changed = restored.intersection(
        id(each) for group in _groups_that_a_step_changes(optimizer) for each in group["params"]
    )
    if restored:
        state.spared[optimizer] = {at for at, each in enumerate(steps.parameters(optimizer)) if id(each) in changed}
        state.unused[optimizer] = None


def _groups_that_a_step_changes(optimizer: Any) -> list[Any]:
    """Returns the groups whose state a step with zero gradients may change.

    Most optimizers count their steps, but some of torch's only accumulate the weight decay.
    """
    step = inspect.unwrap(type(optimizer).step)
    groups = optimizer.param_groups
    name = step.__qualname__ if step.__module__.startswith("torch.optim.") else ""
    if name == "SGD.step":
        return [each for each in groups if each["momentum"] and (each["weight_decay"] or each["dampening"])]
    if name in ("RMSprop.step", "Adadelta.step"):
        return [each for each in groups if each["weight_decay"]]
    return [] if name == "Muon.step" else list(groups)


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
    step = state.stepped.pop(optimizer)
    if not step or not _shows(optimizer, step):
        return
    fix = (
        "leave a fresh optimizer out of a checkpoint, as in `if optimizer.state: state['optim'] = "
        "get_optimizer_state_dict(model, optimizer)`, and ask for its state only when there is one to load."
    )
    if PATCH.mode == "warn" and starting_state.is_known(optimizer) and not step.has_moved:
        fix += f" Or {PATCH.offer(_CHANGE)}"
    PATCH.doubt(
        f"on rank {own_rank()}, get_state_dict at {step.line} made the state of {type(optimizer).__name__} by a "
        f"step with zero gradients. {consequence} from a run that never asked",
        fix,
    )


def _announce(optimizer: Any) -> None:
    PATCH.announce(
        f"rank {own_rank()} asked for the state of {type(optimizer).__name__} before it had any, which counted as a "
        f"step. The patch {_CHANGE} in the optimizer's state, but not what any step hook did in it."
    )


def _mend_negative_counts(optimizer: Any) -> None:
    """A job that undoes upstream's step itself subtracts 1 from each count, and would now divide by zero."""
    entries = [optimizer.state.get(each, {}) for each in steps.parameters(optimizer)]
    counts = {at: readable(entry.get("step")) for at, entry in enumerate(entries)}
    counts = {at: count for at, count in counts.items() if count is not None}
    with unobserved(), torch.inference_mode():  # in which the state may have been made
        for at in compress(counts, any_nonzero([each < 0 for each in counts.values()])):
            counts[at].zero_()
            (state.spared.get(optimizer) or set()).discard(at)  # it has the same state on stock


def _unfilled(optimizer: Any) -> set[int]:
    """Returns the positions of the parameters that still have their starting state, where upstream has another."""
    _mend_negative_counts(optimizer)
    every = steps.parameters(optimizer)
    spared = state.spared.get(optimizer) or set()
    found = [at for at, each in enumerate(every) if at in spared and optimizer.state.get(each)]
    witnesses = [starting_state.witness(optimizer.state[every[at]]) for at in found]
    return {at for at, has_stepped in zip(found, any_nonzero(witnesses)) if not has_stepped}


# A load replaces the state, so that the step no longer matters. Reading that now spares the first step a host sync.


def _forget_what_is_filled(optimizer: Any) -> None:
    state.stepped.pop(optimizer)
    if optimizer not in state.spared:
        return
    state.spared[optimizer] = _unfilled(optimizer)
    if not state.spared[optimizer]:
        state.spared.pop(optimizer)
        state.unused.pop(optimizer)


@PATCH.on(templates.LOADED)
def forget_after_a_load(load: templates.Load) -> None:
    for optimizer in _fresh_optimizers():
        _forget_what_is_filled(optimizer)


@PATCH.guard(Target("torch.optim.optimizer", "Optimizer.load_state_dict", "self state_dict"))
def forget_after_a_plain_load(invocation: Invocation) -> Iterator[None]:
    yield
    if not invocation.error:
        _forget_what_is_filled(invocation["self"])


@PATCH.guard(upstream.SET)
def forget_after_a_resume(invocation: Invocation) -> Iterator[None]:
    yield
    for optimizer in map(steps.unwrapped, invocation["optimizers"]):
        state.stepped.pop(optimizer)
        state.copies.pop(optimizer)


def _fresh_optimizers() -> list[Any]:
    return [*state.stepped, *(each for each in state.spared if each not in state.stepped)]


# The state is trained on.


@PATCH.on(passes.BEGINNING)
def prepare_for_a_compiled_step(backward: passes.Pass) -> None:
    """A step that was compiled earlier runs no hook."""
    if state.unused and not device.is_capturing():
        for optimizer in state.unused:
            state.unused.pop(optimizer)
            _mend_negative_counts(optimizer)


@PATCH.on(steps.BEFORE_STEP)
def warn_of_the_step(optimizer: Any) -> None:
    if optimizer in state.stepped and not device.is_capturing():
        _warn(optimizer, "Training goes on from that step, so it differs")


@PATCH.on(steps.BEFORE_STEP)
@PATCH.on(steps.AFTER_STEP)  # with a closure, the gradients exist only after the step has begun
def announce(optimizer: Any) -> None:
    if optimizer in state.spared:
        # A capture allows no reading, so there we go by what the last load has left unfilled.
        state.unfilled[optimizer] = state.spared[optimizer] if device.is_capturing() else _unfilled(optimizer)
        state.spared.pop(optimizer)
    unfilled = state.unfilled.pop(optimizer)
    if not unfilled:
        return
    if any(each.grad is not None for at, each in enumerate(steps.parameters(optimizer)) if at in unfilled):
        _announce(optimizer)
    else:
        state.unfilled[optimizer] = unfilled


@PATCH.on(steps.STEP_IS_COMPILED)
def speak_before_a_compiled_step() -> None:
    for optimizer in _fresh_optimizers():
        if any(each.grad is not None for each in steps.parameters(optimizer)):
            warn_of_the_step(optimizer)
            announce(optimizer)


# The state is saved or copied, so that its next step may be out of our sight.


@PATCH.guard(Target("torch.optim.optimizer", "Optimizer.state_dict", "self"))
def prepare_for_a_snapshot(invocation: Invocation) -> None:
    if invocation["self"] in state.spared and not device.is_capturing():
        _mend_negative_counts(invocation["self"])


@PATCH.guard(upstream.GET)
def note_copies(invocation: Invocation) -> Iterator[None]:
    yield
    storage = next(_storages(invocation.result), None)
    for optimizer in map(steps.unwrapped, invocation["optimizers"]):
        if storage is not None and (optimizer in state.stepped or optimizer in state.spared):
            state.copies[optimizer] = ref(storage)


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
    if optimizer in state.spared and _unfilled(optimizer):
        _announce(optimizer)


def _speak_if_saved(saved: Any) -> None:
    fresh = _fresh_optimizers()
    storages = {id(each): each for each in _storages(saved)} if fresh else {}
    for optimizer in fresh:
        copy = state.copies[optimizer]() if optimizer in state.copies else None
        if any(id(each) in storages for each in (copy, *_storages(optimizer.state))):
            _warn(optimizer, "The checkpoint holds that step, so a run that resumes from it differs")
            if optimizer in state.spared and _unfilled(optimizer):
                _announce(optimizer)


def _storages(value: Any) -> Iterator[Any]:
    """Yields the storages of the tensors inside. Unlike a tensor, a storage may be referred to weakly."""
    parts = (local(each) for each in leaves(value) if torch.is_tensor(each))
    return (each.untyped_storage() for each in parts if is_plain(each))
