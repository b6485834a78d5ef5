"""Chooses the moment at which the weights of a backward pass are sampled.

The best one is *at rest*, just before the optimizer's step, by which time weights that the job has perturbed for its
passes are restored. Where no step is expected or none comes, they are sampled after the pass.
"""

from __future__ import annotations

from typing import NamedTuple

from .model_records import Extent, Model, Reader
from .model_weights import ModelWeights, Moment, Reading, Request, Taken


class _EarlySample(NamedTuple):
    """Taken before an optimizer's step whose closure has yet to run the backward pass."""

    extent: Extent
    taken: Taken | None


class _Gap:
    """What has gone unread since the last reading."""

    def __init__(self) -> None:
        self.has_passes = False
        self.optimizer_steps = 0


class ModelSampler:
    def __init__(self, model: Model, reader: Reader) -> None:
        self.gap = _Gap()
        self._model = model
        self._reader = reader
        self._weights = ModelWeights(model, reader)
        self._wanted: Request | None = None  # to sample at the optimizer's step
        self._latest: Reading | None = None  # held back, since a step may follow and replace it
        self._early: _EarlySample | None = None
        self._lacking_at_rest = Extent.NONE  # what was last read after a pass, as when a step has several

    def sample_at_the_step(self, request: Request) -> None:
        self._wanted = request

    def sample_now(self, request: Request) -> None:
        self._sample(request, Moment.AFTER_A_PASS)

    def repeat_at_the_step(self) -> bool:
        """Has the reading that is held back taken again. Returns whether the step has anything to sample."""
        if not self._wanted and self._latest:
            self._wanted = self._latest.request
        return self._wanted is not None

    def catch_up_at_rest(self) -> None:
        if self._lacking_at_rest:
            self.sample_aside(self._lacking_at_rest, Moment.AT_REST)
            self._lacking_at_rest = Extent.NONE

    def sample_early(self, extent: Extent) -> None:
        """For the pass that the step's closure will run."""
        self._early = _EarlySample(extent, self._weights.take(extent, Moment.AT_REST)) if extent else None

    def drop_the_early_sample(self) -> None:
        self._early = None

    def sample_aside(self, extent: Extent, moment: Moment) -> None:
        """It makes no record of its own, and goes into the later ones."""
        taken = self._weights.take(extent, moment)
        if taken:
            self._weights.add(Reading(taken))

    def hand_over(self, moment: Moment, has_optimizer: bool) -> None:
        """Takes the sample that has waited for a step, and makes the records of all that have arrived."""
        wanted = self._wanted
        self._wanted = None
        if wanted and self._reader.is_reading and self._model.is_as_at_first:
            self._sample(wanted, moment)
        if self._latest:
            self._weights.add(self._latest)
            self._latest = None
        self._weights.hand_over(has_optimizer)

    def _sample(self, request: Request, moment: Moment) -> None:
        """The reading replaces one that is being held back."""
        unread_steps = self._latest.unread_steps if self._latest else None
        self._latest = None
        taken = self._early_sample(request.extent) or self._weights.take(request.extent, moment)
        if not taken:
            self._reader.give_up()
            return
        if self.gap.has_passes:
            unread_steps = self.gap.optimizer_steps
        self.gap = _Gap()
        self._latest = Reading(taken, request, unread_steps)
        if not request.outset:
            return
        if taken.moment is not Moment.AT_REST:
            self._lacking_at_rest = max(self._lacking_at_rest, request.extent)
        elif request.extent >= self._lacking_at_rest:
            self._lacking_at_rest = Extent.NONE

    def _early_sample(self, extent: Extent) -> Taken | None:
        early = self._early
        self._early = None
        if not early or early.extent < extent:
            return None
        return early.taken if early.taken and early.taken.sample else None
