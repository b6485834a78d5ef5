"""Turns the records of a model's steps into the facts that its replicas compare."""

from __future__ import annotations

from functools import partial
from typing import Sequence

from ...core.patch import Patch
from ...peers import facts
from ...steps.model_records import Elements, Extent, Model, ModelStep, Outset
from . import _rounding, _schedule
from ._diagnosis import diagnose
from ._schedule import Schedule

# Local steps between averages look like a bypassed DDP wrapper until the first average comes. So without a reduction
# a difference must last for the first of these, or for the second once the stall time has passed or the job ends.
_MOST_LOCAL_STEPS = 512
_UNREDUCED_STEPS = 8
_HASTENED_UNTIL = 10  # the step up to which the ranks compare at once


class _Track:
    """Parameters that are compared together, and the fact under which their digests are posted."""

    def __init__(self, extent: Extent, places: Sequence[int], fact: facts.Fact) -> None:
        self.extent = extent
        self.places = places
        self.fact = fact
        self.step = 0  # the last that was posted

    def among(self, weights: dict[int, Elements]) -> list[Elements]:
        """Returns nothing unless all were read."""
        found = [weights[place] for place in self.places if place in weights]
        return found if len(found) == len(self.places) else []

    def sketches(self, weights: dict[int, Elements]) -> list[int] | None:
        return [_rounding.sketch(each.numbers, each.dtype) for each in self.among(weights)] or None


def _track(patch: Patch, model: Model, extent: Extent, name: str, where: str) -> _Track:
    places = model.places(extent)
    names = [model.slots[place].name for place in places]
    rules = facts.Rules(on_disagreement=partial(diagnose, names, where))
    return _Track(extent, places, facts.Fact(patch, f"{name}-{len(names)}", model.group, rules, cause=name))


class Replicas:
    def __init__(self, patch: Patch, model: Model, name: str, where: str) -> None:
        """`name` is the same on every rank, and different for each model. `where` describes the model in words."""
        self._model = model
        self._unreduced = facts.Lasting(_MOST_LOCAL_STEPS, _UNREDUCED_STEPS, patch.settings.stall_seconds)
        self._tracks = [_track(patch, model, Extent.FEW, name, where)]
        if len(model.places(Extent.ALL)) > len(model.places(Extent.FEW)):
            self._tracks.append(_track(patch, model, Extent.ALL, name, where))

    @property
    def is_reading(self) -> bool:
        return self._tracks[0].fact.is_open and self._model.is_alive

    def give_up(self) -> None:
        for track in self._tracks:
            track.fact.close()

    def withdraw(self) -> None:
        for track in self._tracks:
            track.fact.post(None)

    def wants(self, outset: Outset) -> Extent:
        return max((track.extent for track in self._due(outset)), default=Extent.NONE)

    def check(self, step: ModelStep) -> None:
        for track in self._due(step.outset):
            self._post(track, step)

    def _due(self, outset: Outset) -> list[_Track]:
        return [track for track in self._tracks if self._schedule_of(track.extent, outset).is_due(outset.number)]

    def _schedule_of(self, extent: Extent, outset: Outset) -> Schedule:
        if extent is Extent.ALL:
            return _schedule.of_all_parameters(len(self._model.slots), outset.number)
        if outset.has_optimizer and outset.last_update.was_reduced and not self._model.outside:
            return _schedule.of_a_few_parameters(outset.number)
        return _schedule.EVERY_STEP

    def _lasting(self, extent: Extent, outset: Outset) -> facts.Lasting:
        if self._model.outside or not outset.last_update.was_reduced:
            return self._unreduced
        readings = self._schedule_of(extent, outset).readings_with_a_whole_burst(outset.number)
        if self._schedule_of(Extent.FEW, outset) is _schedule.EVERY_STEP:
            return facts.Lasting(readings)
        return facts.Lasting(readings, at_the_end=readings)  # a shorter difference may heal in the unread steps

    def _post(self, track: _Track, step: ModelStep) -> None:
        number = step.outset.number
        at_rest = step.weights_at_rest
        details = {
            **vars(step.outset.last_update),
            "step": number,
            "step_before": track.step,
            "outside": self._model.outside,
            "updates": step.updates,
            "is_at_rest": at_rest is not None,
            "sketches": track.sketches(step.weights if at_rest is None else at_rest),
            "sketches_after": track.sketches(step.weights_after_a_step),
        }
        digests = [each.digest for each in track.among(step.weights)]
        lasting = self._lasting(track.extent, step.outset)
        track.fact.post(digests, details, offset=step.launches, lasting=lasting, site=step.line)
        track.step = number
        if _schedule.BURST <= number <= _HASTENED_UNTIL:
            track.fact.hasten()
