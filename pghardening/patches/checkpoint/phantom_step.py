from __future__ import annotations

from typing import Any, Iterator, NamedTuple
from weakref import WeakKeyDictionary, ref

from ...core import callsite
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import own_rank, torch
from ...ranks import facts, lifetime
from .. import _starting_state as starting_state
from .. import _steps as steps
from .._tensors import any_nonzero, is_plain, local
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
    line: str  # the job's line that asked for the state
    groups: Any  # the optimizer's param_groups list, which load_state_dict replaces
    integers: list[Any]  # the integers among the groups' settings, before the step
    has_moved: bool  # the step changed the weights


class _State:
    def __init__(self) -> None:
        # Optimizers that got their starting state without a step. Each maps to its parameters that no load has filled,
        # or to None until that is known.
        self.spared: WeakKeyDictionary[Any, list[Any] | None] = WeakKeyDictionary()
        self.stepped: WeakKeyDictionary[Any, _Step] = WeakKeyDictionary()  # optimizers that took upstream's step
        # One tensor from each optimizer's latest state dict, by which we recognise that dict when it is saved.
        self.given: WeakKeyDictionary[Any, ref[Any]] = WeakKeyDictionary()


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
    state.spared[optimizer] = None
    if isinstance(optimizer, torch.optim.SparseAdam):
        PATCH.announce("get_state_dict gives SparseAdam its starting state. Unpatched, it fails on dense gradients.")
    return None


def _is_changed_by_a_step(optimizer: Any, group: dict[str, Any]) -> bool:
    """Returns whether a step with zero gradients changes this group's state, for one of torch's own optimizers.

    Most of them count their steps, and some only accumulate the weight decay.
    """
    name = type(optimizer).__name__
    if name == "SGD":
        return bool(group["momentum"] and (group["weight_decay"] or group["dampening"]))
    return bool(group["weight_decay"]) if name in ("RMSprop", "Adadelta") else name != "Muon"


def _watch_the_step(optimizer: Any, invocation: Invocation) -> Iterator[None]:
    state.stepped.pop(optimizer, None)
    groups = optimizer.param_groups
    weights = [local(group["params"][0]) for group in groups[:4] if group["params"]]
    corners = [each[(slice(4),) * each.dim()] for each in weights if is_plain(each)]
    copies, integers = [each.clone() for each in corners], _integers(groups)
    yield
    if not invocation.error:
        has_moved = any(any_nonzero([~torch.isclose(*pair, 0, 0, equal_nan=True) for pair in zip(corners, copies)]))
        state.stepped[optimizer] = _Step(callsite.user_line(), groups, integers, has_moved)


def _integers(groups: list[Any]) -> list[Any]:
    return [[value for value in group.values() if type(value) is int] for group in groups]


def _shows(optimizer: Any, step: _Step) -> bool:
    """Returns whether upstream's step has left a trace: moved weights, a step count, or weight decay in the state.

    Other values don't count, since the optimizer may simply start with them.
    """
    groups = optimizer.param_groups
    if step.has_moved or _integers(groups) != step.integers:
        return True
    if starting_state.is_torchs(optimizer) and not any(_is_changed_by_a_step(optimizer, each) for each in groups):
        return False
    entry = next((each for each in optimizer.state.values() if isinstance(each, dict) and each), {})
    counts = [value for key, value in entry.items() if type(value) is int or key == "step"]
    if counts or not entry or any(group.get("dampening") for group in groups):
        return any(each == 1 for each in counts) if counts else bool(entry)
    tensors = [each for each in entry.values() if torch.is_tensor(each)]
    return any(group.get("weight_decay") for group in groups) and any(any_nonzero(tensors))


@PATCH.on(templates.LOADED)
def forget_after_a_load(load: templates.Load) -> None:
    state.stepped.clear()


@PATCH.guard(upstream.SET)
def forget_after_a_resume(invocation: Invocation) -> Iterator[None]:
    yield
    for optimizer in invocation["optimizers"]:
        state.stepped.pop(steps.unwrapped(optimizer), None)


@PATCH.on(steps.BEFORE_STEP)
def warn_of_the_step(optimizer: Any) -> None:
    if state.stepped:
        _warn(optimizer, "Training goes on from that step, so it differs")


@PATCH.guard(
    Target(upstream.PLANNERS, "DefaultSavePlanner.create_local_plan", "self"),
    Target("torch.serialization", "save", "obj"),
)
def speak_at_a_save(invocation: Invocation) -> None:
    """Reports when a fresh optimizer's state is saved, since its next step may be in another process."""
    if not (state.stepped or state.spared):
        return
    saved = set(map(id, _tensors(invocation["obj"] if invocation["self"] is None else invocation["self"].state_dict)))
    for optimizer, given in list(state.given.items()):
        if given() is not None and id(given()) in saved:
            _warn(optimizer, "The checkpoint holds that step, so a run that resumes from it differs")
            if state.spared.get(optimizer, []) is None and _unfilled(optimizer):
                _announce(optimizer)


@PATCH.guard(upstream.GET)
def note_what_is_given(invocation: Invocation) -> Iterator[None]:
    yield
    asked = {id(each) for given in invocation["optimizers"] for each in (given, steps.unwrapped(given))}
    fresh = [each for each in (*state.stepped, *state.spared) if id(each) in asked]
    tensor = next(_tensors(invocation.result), None)
    state.given.update({each: ref(tensor) for each in fresh if tensor is not None})


def _tensors(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, dict) and depth < 6:
        for each in dict.values(value):
            yield from _tensors(each, depth + 1)
    elif torch.is_tensor(value):
        yield value


def _warn(optimizer: Any, consequence: str) -> None:
    step = state.stepped.pop(optimizer, None)
    if step and step.groups is optimizer.param_groups and _shows(optimizer, step):
        PATCH.doubt(
            f"on rank {own_rank()}, get_state_dict at {step.line} made the state of {type(optimizer).__name__} by a "
            f"step with zero gradients. {consequence} from a run that never asked",
            "leave a fresh optimizer out of a checkpoint, as in `if optimizer.state: state['optim'] = "
            "get_optimizer_state_dict(model, optimizer)`, and ask for its state only when there is one to load.",
        )


@PATCH.on(steps.BEFORE_STEP)
@PATCH.on(steps.AFTER_STEP)  # with a closure, the gradients exist only after the step has begun
def announce(optimizer: Any) -> None:
    unfilled = state.spared.pop(optimizer, []) if state.spared else []
    unfilled = _unfilled(optimizer) if unfilled is None else unfilled
    if any(each.grad is not None for each in unfilled):
        _announce(optimizer)
    elif unfilled:
        state.spared[optimizer] = unfilled


def _announce(optimizer: Any) -> None:
    PATCH.announce(
        f"rank {own_rank()} asked for the state of {type(optimizer).__name__} before it had any. Unpatched, that "
        "counts as a step; here it did not, so the run equals one that never asked."
    )


@PATCH.on(steps.STEP_IS_COMPILED)
def speak_before_a_compiled_step() -> None:
    for optimizer in [*state.stepped, *state.spared]:
        if any(each.grad is not None for each in steps.parameters(optimizer)):
            warn_of_the_step(optimizer)
            announce(optimizer)


def _unfilled(optimizer: Any) -> list[Any]:
    """Returns the parameters that still have their starting state, where upstream's step would have changed it."""
    groups = [group for group in optimizer.param_groups if _is_changed_by_a_step(optimizer, group)]
    every = [each for group in groups for each in group["params"] if optimizer.state.get(each)]
    witnesses = [starting_state.witness(optimizer.state[each]) for each in every]
    found = [each for each, has_stepped in zip(every, any_nonzero(witnesses)) if not has_stepped]
    if isinstance(optimizer, torch.optim.SGD):  # a weight of zero leaves no decay in the momentum
        return [each for each, is_nonzero in zip(found, any_nonzero(found)) if is_nonzero]
    # A job that undoes upstream's step itself has made the count negative, and would now divide by zero.
    for count in witnesses:
        count.clamp_(min=0)
    return found
