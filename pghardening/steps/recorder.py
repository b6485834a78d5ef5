"""Makes a record of each optimizer step, and hands it to the patches once its samples have reached the host."""

from __future__ import annotations

from collections import deque
from threading import get_ident
from typing import TYPE_CHECKING, Any

from ..calls.call import tensors_in
from ..core import callsite, device
from ..core.identity import IdentityMap
from ..core.patch import STATUS_IS_ASKED, STOPPING, Event, Patch
from ..peers import events, facts, job, session
from ..peers.protocol.channel import Channel
from . import inputs, optimizers, passes
from .passes import Pass
from .records import GRADIENTS, LOSS, Gradients, Reading, Step, Wants
from .samples import readable
from .turns import in_turns
from .weights import Selection, Weights

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

MOST_READINGS = 2048  # between two steps
_MOST_OPTIMIZERS = 4  # that are followed in one round, since each parameter may have its own
_MOST_PENDING = 256


class _Followed:
    """An optimizer whose steps are recorded."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.selection = Selection(optimizer)
        self.thread = get_ident()
        self.steps = 0
        self.round = 0  # of its last step
        self.weights_at_first: Weights | None = None


class _State:
    def __init__(self) -> None:
        self.session = session.current
        self.followed: IdentityMap[_Followed] = IdentityMap()  # by optimizer
        self.round = 0
        self.steps_in_round = 0
        self.has_new_gradients = False  # a backward pass has begun since the last step
        self.has_seen_a_pass = False
        self.last_call: object = None  # before the last step
        self.wants: Wants | None = None  # for the coming round, once the patches have been asked
        self.wants_weights = False  # in the steps of this round
        self.gradients = Gradients()
        self.line = ""  # of the last backward pass
        self.versions: list[int | None] = []  # of some gradients, after that pass
        self.pending: deque[Step] = deque(maxlen=_MOST_PENDING)


_state = _State()


def _attach(patch: Patch) -> None:
    patch.uses(job.launches_and_waits)
    patch.on(passes.BEGINNING)(_note_the_loss)
    patch.on(passes.ENDED)(_note_the_versions)
    patch.on(events.REDUCING)(_note_the_reduction)
    patch.on(optimizers.BEFORE_STEP)(_follow)
    patch.on(optimizers.AFTER_STEP)(_record)
    patch.on(events.ENDING)(_finish)
    patch.on(STOPPING)(_reset)


def needs_steps(patch: Patch) -> None:
    """For a patch that can check nothing without them."""
    patch.uses(_attach)
    patch.on(STATUS_IS_ASKED)(_why_unchecked)


def with_inputs(patch: Patch) -> None:
    """For a patch that may want the model's inputs."""
    patch.on(inputs.FORWARD)(_note_the_inputs)


PREPARING = Event(needs_steps)  # listeners get the number of the coming round, and may return their Wants
STEPPED = Event(_attach)  # listeners get the Step at once, when its samples may not be readable yet
RECORDED = Event(needs_steps)  # listeners get the Step when they are


def _current() -> _State | None:
    """Returns None where nothing may be read."""
    if _state.session is not session.current:
        _reset()
    if not _state.session or not _state.session.machine.me.checks.sees_launches or device.is_capturing():
        return None
    return _state


def _reset() -> None:
    global _state
    _listen(False)
    _state = _State()


def _listen(is_listening: bool) -> None:
    if _state.session:
        _state.session.launching.tells_of_reductions = is_listening


def _wants(state: _State) -> Wants:
    if state.wants is None:
        answers = PREPARING.emit(state.round + 1)
        state.wants = Wants(*map(any, zip(*answers)))
    return state.wants


def _why_unchecked() -> str:
    if session.current and (_state.session is not session.current or not _state.round):
        return "it has seen no optimizer step yet"
    return ""


# Before the step


@in_turns
def _note_the_inputs(forward: inputs.Forward) -> None:
    state = _current() if forward.has_gradients else None
    if not state or not _wants(state).inputs:
        return
    gradients = state.gradients
    for handle in forward.groups():
        gradients.data_channels.update(facts.Group.of(handle).channels)
    if not gradients.inputs:
        gradients.inputs = forward.elements()


@in_turns
def _note_the_loss(backward: Pass) -> None:
    state = _current()
    if not state:
        return
    state.has_new_gradients = True
    state.has_seen_a_pass = True
    state.line = backward.line
    readings = state.gradients.readings
    if not _wants(state).readings:
        return
    if len(readings) >= MOST_READINGS:  # they pile up where we can't see the optimizer's steps
        return
    if readings and readings[-1].what == GRADIENTS and _are_gradients_touched(state):  # a step was skipped
        state.gradients = Gradients(state.gradients.inputs, state.gradients.data_channels)
    _listen(True)
    for loss in map(readable, backward.losses):
        if loss is not None and loss.numel() == 1:
            _read(state, loss, Reading(LOSS, state.line))


def _read(state: _State, tensor: Tensor, reading: Reading) -> None:
    state.gradients.readings.append(reading)
    state.gradients.sums.add(tensor)


def _versions(state: _State) -> list[int | None]:
    # Reading a gradient can crash while another thread's backward pass replaces it.
    own = [each for each in state.followed.values() if each.thread == get_ident()]
    return [version for each in own[:_MOST_OPTIMIZERS] for version in each.selection.gradient_versions()]


def _note_the_versions(backward: Pass) -> None:
    if _state.gradients.readings:
        _state.versions = _versions(_state)


def _are_gradients_touched(state: _State) -> bool:
    """Whether the job has dropped or zeroed the gradients since the last backward pass."""
    versions = _versions(state)
    return versions != state.versions or set(versions) == {None}


@in_turns
def _note_the_reduction(argument: Any, channel: Channel) -> None:
    state = _state
    if len(state.gradients.readings) >= MOST_READINGS:
        _listen(False)
        return
    line = state.line if state.has_seen_a_pass else callsite.user_line()
    for tensor in map(readable, tensors_in(argument)):
        if tensor is not None and tensor.numel():
            _read(state, tensor, Reading(GRADIENTS, line, channel, tensor.nbytes))


# The step


@in_turns
def _follow(optimizer: Optimizer) -> None:
    if optimizer in _state.followed and _state.session is session.current:
        return
    state = _current()
    if not state or (state.steps_in_round >= _MOST_OPTIMIZERS and not state.has_new_gradients):
        return
    followed = _Followed(optimizer)
    if _wants(state).weights:
        followed.weights_at_first = followed.selection.sample()
    state.followed[optimizer] = followed


@in_turns
def _record(optimizer: Optimizer) -> None:
    state = _current()
    if not state:
        return
    followed = state.followed.get(optimizer)
    if _begins_a_round(state, followed):
        _begin_a_round(state)
    state.steps_in_round += 1
    state.last_call = _last_call(state)
    _listen_between_steps(state)
    if not followed:
        return
    if followed.round != state.round:  # DeepSpeed steps one optimizer several times in a round
        followed.round = state.round
        followed.steps += 1
    weights = followed.selection.sample() if state.wants_weights else None
    step = Step(followed.steps, state.round, followed.selection, state.gradients, followed.weights_at_first, weights)
    state.gradients.sums.send()
    device.note_the_peak(followed.steps)
    state.gradients = Gradients()
    state.pending.append(step)
    STEPPED.emit(step)
    _hand_over(state)


def _begins_a_round(state: _State, followed: _Followed | None) -> bool:
    """A job may compute its gradients in a way that we don't see. Its rounds then end when an optimizer steps again."""
    if state.has_new_gradients:
        return True
    if followed is None or followed.round != state.round:
        return False
    if _last_call(state) is not state.last_call:  # DeepSpeed's several steps of a round have no call between them
        state.has_seen_a_pass = False
    return not state.has_seen_a_pass


def _last_call(state: _State) -> object:
    return state.session.machine.calls.last if state.session else None


def _begin_a_round(state: _State) -> None:
    state.wants_weights = _wants(state).weights
    state.wants = None
    state.round += 1
    state.steps_in_round = 0
    state.has_new_gradients = False


def _listen_between_steps(state: _State) -> None:
    """Reductions are read from a backward pass to the step, or all the time in a job whose passes we don't see."""
    if not state.has_seen_a_pass:
        _listen(_wants(state).readings)
    elif not passes.count.running:  # an optimizer may also step within the pass
        _listen(False)


def _hand_over(state: _State) -> None:
    while state.pending and state.pending[0].has_arrived:
        RECORDED.emit(state.pending.popleft())


@in_turns
def _finish(error: BaseException | None, is_uncaught: bool) -> None:
    state = _current()
    if state:
        _hand_over(state)
    _reset()
