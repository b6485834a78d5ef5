from __future__ import annotations

from collections import deque
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from ...calls.call import tensors_in
from ...calls.table import BACKWARD
from ...core import callsite
from ...core.guards import Invocation
from ...core.patch import STOPPING, Harm, Patch, Phase
from ...core.upstream import torch
from ...ranks import facts, launches, lifetime, session, streams
from .._samples import Sample, can_sample, evenly
from .._steps import AFTER_STEP, BEFORE_STEP, parameters
from .._tensors import local, name_of
from . import _origin

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="The loss or the gradient norm turns NaN on every rank, and the job goes on and saves checkpoints.",
    cause="The reduction of the gradients gives one rank's NaN to all, after which nothing shows where it began.",
    remedy="Notes whether each rank's loss and gradients are finite before they are reduced. Once the weights hold "
    "NaN, one warning names the rank, the step, the line and a parameter. A step that is skipped draws no word.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/124348",
    phase=Phase.OBSERVE,
)
PATCH.uses(lifetime.launches_and_waits)
PATCH.probe(facts.require_audit)

_PARAMETERS = 16  # that are sampled after each step
_MOST_READINGS = 2048  # between two steps
_STEPS_BACK = 4  # A rank that has had NaN for as many steps, with no harm to the weights, has it on purpose.


class _Reading(NamedTuple):
    value: Any  # a tensor of one element
    what: str
    line: str


class _Weights:
    """Those of one optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self.step = 0
        self.at_first = _sample(optimizer)  # a parameter may hold NaN as padding

    def has_more_nans(self, names: list[int], sample: Sample) -> int | None:
        """The index of the first that has."""
        ids, before = self.at_first or ([], None)
        counts = sample.count_nans()
        if not before or ids != names:
            self.at_first = names, sample
            return None
        return (
            next((at for at, each in enumerate(before.count_nans()) if counts[at] > each), None)
            if any(counts)
            else None
        )


class _Step(NamedTuple):
    optimizer: ref[Any]
    weights: _Weights
    number: int
    after: tuple[list[int], Sample] | None
    readings: list[_Reading]
    values: Sample | None


class _State:
    def __init__(self) -> None:
        self.session: session.Session | None = None
        self.ranking: facts.Ranking | None = None
        self.weights: WeakKeyDictionary[Any, _Weights] = WeakKeyDictionary()
        self.readings: list[_Reading] = []  # since the last step
        self.line = ""
        self.pending: deque[_Step] = deque(maxlen=256)
        self.steps_read = 0
        self.history: deque[tuple[float, dict[str, Any]] | None] = deque(maxlen=_STEPS_BACK)  # this rank's own NaNs
        self.has_posted = False


state = PATCH.keeps(_State)


def _is_watching() -> bool:
    if state.session is not session.current:
        PATCH.drop_state()
        state.session = session.current
    is_on = state.session and not state.has_posted and PATCH.is_active(BACKWARD.module)
    return bool(is_on and not streams.is_capturing())


def _sample(optimizer: Any) -> tuple[list[int], Sample] | None:
    """With the ids of the parameters."""
    chosen = evenly([each for each in parameters(optimizer) if each.requires_grad], _PARAMETERS)
    tensors = {id(each): tensor for each in chosen for tensor in [local(each)] if can_sample(tensor)}
    device = next((each.device for each in tensors.values()), None)
    tensors = {key: each for key, each in tensors.items() if each.device == device}
    return (list(tensors), Sample(list(tensors.values()))) if tensors else None


@PATCH.guard(BACKWARD)
def note_the_loss(invocation: Invocation) -> None:
    if _is_watching() and len(state.readings) < _MOST_READINGS:
        launches.REDUCING.is_paused, state.line = False, callsite.user_line()
        given = invocation["tensors"]
        for loss in given if isinstance(given, (list, tuple)) else [given]:
            loss = local(loss) if isinstance(loss, torch.Tensor) and not _is_transformed() else None
            if loss is not None and can_sample(loss) and loss.numel() == 1:
                state.readings.append(_Reading(loss, "loss", state.line))


def _is_transformed() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


@PATCH.on(launches.REDUCING)
def note_the_gradients(argument: Any) -> None:
    """A sum reads each element once, and is not finite if any is."""
    launches.REDUCING.is_paused = len(state.readings) >= _MOST_READINGS
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():  # a job's modes may count the operators
        for tensor in tensors_in(argument):
            if can_sample(tensor) and tensor.numel():
                tensor = tensor.detach()
                value = tensor.amax() if tensor.dtype is torch.float16 else tensor.sum()  # whose sum would overflow
                state.readings.append(_Reading(value, "gradients", state.line))


@PATCH.on(BEFORE_STEP)
def note_the_first_weights(optimizer: Any) -> None:
    if _is_watching() and optimizer not in state.weights:
        state.weights[optimizer] = _Weights(optimizer)
        state.ranking = state.ranking or facts.Ranking(PATCH, facts.default_channel(), _origin.Judge(), is_once=True)


@PATCH.on(AFTER_STEP)
def sample_the_weights(optimizer: Any) -> None:
    launches.REDUCING.is_paused = True
    readings, state.readings = state.readings, []
    if _is_watching() and optimizer in state.weights:
        weights = state.weights[optimizer]
        weights.step += 1
        readings = [each for each in readings if each.value.device == readings[0].value.device]
        values = Sample([each.value for each in readings]) if readings else None
        state.pending.append(_Step(ref(optimizer), weights, weights.step, _sample(optimizer), readings, values))
        _read_the_samples()


def _read_the_samples() -> None:
    while state.pending and not state.has_posted:
        step = state.pending[0]
        if not all(each.is_ready for each in (step.values, step.after and step.after[1]) if each):
            return
        state.pending.popleft()
        state.steps_read += 1
        state.history.append(_own_nan(step))
        spoilt = step.weights.has_more_nans(*step.after) if step.after else None
        if step.after and spoilt is not None:
            _post(step, step.after[0][spoilt])


def _own_nan(step: _Step) -> tuple[float, dict[str, Any]] | None:
    """The first that this rank had in that step, with its score."""
    counts = step.values.count_nans(with_infinities=True) if step.values else []
    at = next((at for at, count in enumerate(counts) if count), None)
    if at is None:
        return None
    has_loss = any(each.what == "loss" for each in step.readings)
    details = {"what": step.readings[at].what, "line": step.readings[at].line, "began": step.number}
    return -(state.steps_read + at / _MOST_READINGS / 2), {**details, "has_loss": has_loss}


def _post(step: _Step, parameter_id: int) -> None:
    in_a_row = list(filter(None, takewhile(bool, reversed(state.history))))
    value, details = in_a_row[-1] if 0 < len(in_a_row) < _STEPS_BACK else (-1e18, {"what": ""})
    optimizer = step.optimizer()
    found = [each for each in (parameters(optimizer) if optimizer else ()) if id(each) == parameter_id]
    state.has_posted = True
    if state.ranking:
        state.ranking.post(value, {**details, "step": step.number, "parameter": name_of(found[0]) if found else "?"})


@PATCH.on(lifetime.ENDING)
def finish(error: BaseException | None, is_uncaught: bool) -> None:
    if _is_watching():
        with suppress(RuntimeError):  # the device has failed
            _read_the_samples()
    pause()
    PATCH.drop_state()


@PATCH.on(STOPPING)
def pause() -> None:
    launches.REDUCING.is_paused = True
