"""Records the steps of the models that a patch has asked for. The patch declares `uses(models.recorded)`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..core import device
from ..core.guards import Invocation
from ..core.patch import STOPPING, Event, Patch, Target
from ..core.upstream import torch
from ..peers import job
from . import optimizers, passes
from .model_recorder import ModelRecorder
from .model_records import Model, Reader
from .turns import in_turns

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

_DDP = "torch.nn.parallel.distributed"
_recorders: list[ModelRecorder] = []


def recorded(patch: Patch) -> None:
    patch.uses(job.launches_and_waits, optimizers.tracked)
    patch.guard(Target(_DDP, "DistributedDataParallel._post_forward", "self output"))(_note_the_output)
    patch.guard(Target(_DDP, "DistributedDataParallel.no_sync", "self"))(_note_no_sync)
    patch.guard(Target("torch.nn.modules.module", "Module.load_state_dict", "self state_dict"))(_note_a_load)
    patch.on(passes.BEGINNING)(_begin_a_pass)
    patch.on(passes.ENDED)(_end_a_pass)
    patch.on(optimizers.BEFORE_STEP)(_begin_a_step)
    patch.on(optimizers.AFTER_STEP)(_end_a_step)
    patch.on(job.ENDING)(_finish)
    patch.on(STOPPING)(_recorders.clear)


# At these, listeners may `follow` more models. A model's first record is that of the pass at hand.
BEFORE_A_PASS = Event(recorded)
AFTER_A_PASS = Event(recorded)


def follow(model: Model, reader: Reader) -> None:
    _recorders.append(ModelRecorder(model, reader))


def followed() -> list[Model]:
    return [each.model for each in _recorders]


def give_up_on(wrapper: Module) -> None:
    for recorder in _wrapped_by(wrapper):
        recorder.reader.give_up()


def _may_read() -> bool:
    return job.has_peers() and not device.is_capturing()


def _wrapped_by(wrapper: Module) -> list[ModelRecorder]:
    return [each for each in _recorders if each.model.wrapper is wrapper]


def _note_the_output(invocation: Invocation) -> None:
    if torch.is_grad_enabled():
        for recorder in _wrapped_by(invocation["self"]):
            recorder.passes.output = type(invocation["output"]).__name__


def _note_no_sync(invocation: Invocation) -> None:
    for recorder in _wrapped_by(invocation["self"]):
        recorder.passes.has_entered_no_sync = True


def _note_a_load(invocation: Invocation) -> None:
    for recorder in _recorders:
        recorder.overwrites.note_a_load(invocation["self"])


@in_turns
def _begin_a_pass(backward: passes.Pass) -> None:
    if not backward.is_alone or not _may_read():
        return
    _recorders[:] = [each for each in _recorders if each.reader.is_reading]
    BEFORE_A_PASS.emit()
    for recorder in _recorders:
        recorder.before_backward()


def _end_a_pass(backward: passes.Pass) -> None:
    if backward.error is not None or not backward.is_alone or not _may_read():
        return
    _read_after_a_pass(backward.line)
    if _recorders:
        job.deliver_verdicts()


@in_turns
def _read_after_a_pass(line: str) -> None:
    AFTER_A_PASS.emit()
    for recorder in _recorders:
        recorder.after_backward(line)


def _stepped_by(optimizer: Optimizer) -> list[ModelRecorder]:
    if not _recorders or not _may_read():
        return []
    return [each for each in _recorders if each.optimizer.may_be(optimizer)]


@in_turns
def _begin_a_step(optimizer: Optimizer) -> None:
    for recorder in _stepped_by(optimizer):
        recorder.before_step()


@in_turns
def _end_a_step(optimizer: Optimizer) -> None:
    for recorder in _stepped_by(optimizer):
        recorder.after_step(optimizer)


def _finish(error: BaseException | None, is_uncaught: bool) -> None:
    if _recorders and _may_read():
        for recorder in _recorders:
            recorder.finish()
