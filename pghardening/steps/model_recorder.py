"""Follows one model through its backward passes and its optimizer's steps, and has its weights read as wanted."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import optimizers
from .model_optimizer import ModelOptimizer
from .model_passes import ModelPasses, Overwrites
from .model_records import Extent, Model, Outset, Reader, Update
from .model_sampler import ModelSampler
from .model_weights import Moment, Request

if TYPE_CHECKING:
    from torch.optim import Optimizer

_FIRST_STEPS = 10
_WARM_UP = 48  # steps. After them, an optimizer's step under no_sync is taken for local SGD.


class _SinceTheStep:
    """What has happened since the optimizer's last step."""

    def __init__(self) -> None:
        self.has_synced = False  # a pass has run outside no_sync
        self.has_read_all = False


class ModelRecorder:
    def __init__(self, model: Model, reader: Reader) -> None:
        self.model = model
        self.reader = reader
        self.passes = ModelPasses(model)
        self.overwrites = Overwrites(model)
        self.optimizer = ModelOptimizer(model)
        self._sampler = ModelSampler(model, reader)
        self._since_the_step = _SinceTheStep()
        self._steps = 0  # backward passes outside no_sync
        self._update = Update()  # of the last of those
        self._is_local = False  # the last pass has run under no_sync
        self._expects_a_step = False  # of the optimizer, after the next pass

    def finish(self) -> None:
        self._hand_over(Moment.AT_REST)
        if self.overwrites.are_possible:
            self.reader.withdraw()

    def _hand_over(self, moment: Moment) -> None:
        self._sampler.hand_over(moment, self.optimizer.is_followed)

    def _outset(self, number: int) -> Outset:
        return Outset(number, self._update, self.optimizer.is_followed)

    # Backward passes

    def before_backward(self) -> None:
        self.passes.begin()
        self.overwrites.begin_a_pass()

    def after_backward(self, line: str) -> None:
        self.overwrites.end_a_pass()
        ended = self.passes.end()
        if not ended:
            return
        self._hand_over(Moment.AFTER_A_PASS)
        self._is_local = ended.is_local
        if ended.is_local:
            self._sampler.sample_now(Request(Extent.FEW))
            return
        self._steps += 1
        self._since_the_step.has_synced = True
        self._request_the_weights(line)
        self._update = self.optimizer.describe(self._steps, self._update)
        self._update.was_reduced = ended.was_reduced
        self._update.hidden_in = ended.hidden_in

    def _request_the_weights(self, line: str) -> None:
        expects_a_step = self._expects_a_step
        self._expects_a_step = False
        outset = self._outset(self._steps)
        extent = self.reader.wants(outset)
        if extent is Extent.NONE:
            self._sampler.gap.has_passes = True
            return
        if extent is Extent.ALL:
            self._since_the_step.has_read_all = True
        self.overwrites.note_a_reading()
        request = Request(extent, outset, line, self.model.group.launches)
        if expects_a_step:
            self._sampler.sample_at_the_step(request)
        else:
            self._sampler.sample_now(request)

    # Optimizer steps

    def before_step(self) -> None:
        has_a_request = self._sampler.repeat_at_the_step()
        if has_a_request or self._since_the_step.has_synced:
            self._expects_a_step = True
        self._hand_over(Moment.AT_REST)
        self._sampler.catch_up_at_rest()
        if optimizers.thread.has_closure:
            self._sampler.sample_early(self.reader.wants(self._outset(self._steps + 1)))

    def after_step(self, optimizer: Optimizer) -> None:
        self._hand_over(Moment.AFTER_A_PASS)
        self._sampler.drop_the_early_sample()
        if self.optimizer.is_known:  # so this one holds the parameters
            self._sampler.gap.optimizer_steps += 1
            self._since_the_step.has_synced = False
            if self._is_local and self._steps > _WARM_UP:
                self.reader.give_up()
        if optimizers.runs_the_jobs_code(optimizer):  # which may begin by taking a perturbation back
            self._sample_after_the_step()
        self._since_the_step.has_read_all = False

    def _sample_after_the_step(self) -> None:
        if self._since_the_step.has_read_all:
            self._sampler.sample_aside(Extent.ALL, Moment.AFTER_A_STEP)
        elif self._steps <= _FIRST_STEPS or self._steps % _FIRST_STEPS == 0:
            self._sampler.sample_aside(Extent.FEW, Moment.AFTER_A_STEP)
