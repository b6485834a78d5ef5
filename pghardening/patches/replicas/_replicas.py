"""Parameters that should be equal on the ranks of a group, sampled for the backward passes that reach them."""

from __future__ import annotations

import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from ...core.patch import Event, Patch
from ...core.tensors import is_dtensor
from ...peers import facts
from ...steps import optimizers
from ...steps.samples import Sample, evenly, readable, sample
from .._modules import Slot
from .._starting_state import is_torchs
from . import _schedule
from ._schedule import Schedule
from ._tracks import Occasion, Reading, Request, Track, leaf_in, sketches_of
from ._updates import Updates

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

_FEW_PARAMETERS = 32  # are read often, and all of them rarely
# Local steps between averages look like a bypassed DDP wrapper until the first average comes. So without a reduction
# a difference must last for the first of these, or for the second once the stall time has passed or the job ends.
_MOST_LOCAL_STEPS = 512
_UNREDUCED_STEPS = 8
_FIRST_STEPS = 10
_PROBES = 8

UPDATED = Event()  # listeners get the Replicas whose weights have changed, by whatever means


class Model(NamedTuple):
    slots: list[Slot]
    name: str  # the same on every rank, and different for each model that is watched
    where: str  # in words
    outside: str = ""  # the wrapper that does not know these parameters, so that the job has to reduce them


class _Progress(NamedTuple):
    gradients: list[int | None]  # versions
    launches: int
    bytes: int


class Replicas:
    def __init__(self, patch: Patch, group: facts.Group, model: Model, wrapper: Module | None = None) -> None:
        slots = model.slots
        self.names = {slot.name for slot in slots}
        self.wrapper = weakref.ref(wrapper) if wrapper is not None else None  # DDP's, if there is one
        # What the patch has seen since the last backward pass
        self.output: str | None = None  # the type that DDP's forward has returned
        self.has_entered_no_sync = False
        self.was_loaded = False

        self._model = model
        self._group = group
        self._unreduced = facts.Lasting(_MOST_LOCAL_STEPS, _UNREDUCED_STEPS, patch.settings.stall_seconds)
        self._few = Track(patch, group, evenly(slots, _FEW_PARAMETERS), model.where, model.name)
        self._all = Track(patch, group, slots, model.where, model.name) if len(slots) > _FEW_PARAMETERS else None
        self._probes = evenly(slots, _PROBES)
        self._are_dtensors = is_dtensor(slots[0].get())
        self._size = sum(readable(slot.get()).nbytes for slot in slots)
        self._optimizer: weakref.ref[Optimizer] | None = None

        self._steps = 0  # backward passes outside no_sync
        self._before = _Progress([], 0, 0)  # the running pass
        self._moved = 0  # the bytes that the group had moved by the last reading, and since then in backward passes
        self._cause: dict[str, Any] = {"was_reduced": True, "rates": []}  # of the weights: what the last step did
        self._has_synced = False  # since the optimizer's last step
        self._is_local = False  # the last pass has run under no_sync
        self._has_unread_passes = False
        self._unread_steps = 0  # of the optimizer, since the last reading

        self._expects_a_step = False
        self._wanted: list[Request] = []  # to sample at the optimizer's step
        self._latest: list[Reading] = []  # held back, since a step may follow and replace them
        self._pending: deque[Reading] = deque()  # until they have reached the host
        self._updates = Updates()
        self._after_a_step: Sample | None = None
        self._sketches_after: list[int] | None = None

    @property
    def _tracks(self) -> list[Track]:
        return [self._few, self._all] if self._all else [self._few]

    @property
    def is_watched(self) -> bool:
        if self.wrapper and self.wrapper() is None:
            return False
        return self._few.fact.is_open and all(slot.module() is not None for slot in self._probes)

    @property
    def _has_hooked_steps(self) -> bool:
        """Whether an optimizer holds these parameters whose steps we see."""
        return self._optimizer is not None and not optimizers.compiled.has_been_traced

    def give_up(self) -> None:
        for track in self._tracks:
            track.fact.close()

    def holds(self, module: Module) -> bool:
        return any(slot.module() is module for slot in self._probes)

    def finish(self) -> None:
        """Posts the last samples. If the weights were loaded or averaged since then, they may be equal again."""
        self._enter_the_samples(is_at_rest=True)
        if self.was_loaded or self._bytes_moved() - self._moved >= self._size:
            for track in self._tracks:
                track.fact.post(None)

    def _bytes_moved(self) -> int:
        """Parameters outside the wrapper are so few that any object call would pass for their average."""
        return self._group.reduced_bytes if self._model.outside else self._group.bytes

    # Backward passes

    def _progress(self) -> _Progress:
        versions = []
        for slot in self._probes:
            gradient = getattr(leaf_in(slot), "grad", None)
            versions.append(None if gradient is None else getattr(gradient, "_local_tensor", gradient)._version)
        return _Progress(versions, self._group.launches, self._bytes_moved())

    def before_backward(self) -> None:
        self._before = self._progress()

    def after_backward(self, line: str) -> None:
        after = self._progress()
        self._moved += after.bytes - self._before.bytes
        if after.gradients == self._before.gradients:  # the backward pass was another model's
            return
        if self._are_dtensors and not is_dtensor(self._probes[0].get()):  # FSDP accumulates, and has not resharded
            return
        self._enter_the_samples()
        self._is_local = self._was_under_no_sync()
        if self._is_local:
            self._sample([Request(self._few, None)], is_at_rest=False)
            return
        self._steps += 1
        self._has_synced = True
        self._request_the_samples(after.launches, line)
        self._note_the_cause(has_launched=after.launches > self._before.launches)

    def _was_under_no_sync(self) -> bool:
        has_entered = self.has_entered_no_sync
        self.has_entered_no_sync = False
        wrapper = self.wrapper() if self.wrapper else None
        if wrapper is None:
            return False
        if has_entered and not wrapper.require_forward_param_sync:  # the forward pass alone has run under it
            return True
        return not wrapper.require_backward_grad_sync

    def _schedule_of(self, track: Track, step: int) -> Schedule:
        if track is self._all:
            return _schedule.of_all_parameters(len(self.names), step)
        if self._has_hooked_steps and self._cause["was_reduced"] and not self._model.outside:
            return _schedule.of_a_few_parameters(step)
        return _schedule.EVERY_STEP

    def _due(self, step: int) -> list[Track]:
        return [track for track in self._tracks if self._schedule_of(track, step).is_due(step)]

    def _request_the_samples(self, launches: int, line: str) -> None:
        step = self._steps
        due = self._due(step)
        if self._few in due:
            self.was_loaded = False
            self._moved = self._bytes_moved()
        else:
            self._has_unread_passes = True
        for track in due:
            details = {**self._cause, "step": step, "step_before": track.step, "outside": self._model.outside}
            self._wanted.append(Request(track, Occasion(details, launches, self._lasting(track), line)))
            track.step = step
        if not self._expects_a_step:
            self._sample(self._wanted, is_at_rest=False)
        self._expects_a_step = False

    def _lasting(self, track: Track) -> facts.Lasting:
        if self._model.outside or not self._cause["was_reduced"]:
            return self._unreduced
        readings = self._schedule_of(track, self._steps).readings_with_a_whole_burst(self._steps)
        if self._schedule_of(self._few, self._steps) is _schedule.EVERY_STEP:
            return facts.Lasting(readings)
        return facts.Lasting(readings, at_the_end=readings)  # a shorter difference may heal in the unread steps

    def _note_the_cause(self, has_launched: bool) -> None:
        optimizer = self._find_the_optimizer()
        before = self._cause
        self._cause = {"was_reduced": True, "rates": []}
        if optimizer is not None:
            self._cause["rates"] = optimizers.rates(optimizer)
            self._cause["first_rates"] = before.get("first_rates") or optimizers.first_rates(optimizer)
            settings = None if self._is_time_to_look else before.get("settings")
            self._cause["settings"] = settings or optimizers.settings(optimizer)
        wrapper = self.wrapper() if self.wrapper else None
        if wrapper is not None:
            # A launch may be another model's reduction, so this wrapper's forward must have run too. Under
            # torch.compile it may do so without our guard.
            has_run = self.output is not None or getattr(wrapper, "_use_python_reducer", False)
            self._cause["was_reduced"] = bool(has_launched and has_run)
            self._cause["hidden_in"] = self.output if wrapper.static_graph else None
        self.output = None

    @property
    def _is_time_to_look(self) -> bool:
        return self._steps % _schedule.LONGEST_PERIOD in (1, 2)

    def _find_the_optimizer(self) -> Optimizer | None:
        if self._is_time_to_look:
            found = optimizers.holder_of(self._probes[-1].get())
            self._optimizer = weakref.ref(found) if found is not None else None
        return self._optimizer() if self._optimizer else None

    # Optimizer steps

    def may_be_stepped_by(self, optimizer: Optimizer) -> bool:
        """If we know of no optimizer that holds them, any may: one that steps copies looks like another model's."""
        own = self._optimizer() if self._optimizer else None
        if own is None or own is optimizer:
            return True
        probes = {id(slot.get()) for slot in self._probes}
        return not probes.isdisjoint(map(id, optimizers.parameters(optimizer)))

    def before_step(self) -> None:
        """Samples just before the optimizer's step, by which time weights perturbed for the passes are restored."""
        if not self._wanted:
            self._wanted = [reading.request for reading in self._latest]
        self._expects_a_step |= bool(self._wanted) or self._has_synced
        self._enter_the_samples(is_at_rest=True)
        for track in self._tracks:
            track.catch_up_at_rest()
        if optimizers.thread.has_closure:
            for track in self._due(self._steps + 1):
                track.before_the_closure = track.sample()

    def after_step(self, optimizer: Optimizer) -> None:
        self._enter_the_samples()
        for track in self._tracks:
            track.before_the_closure = None
        if self._optimizer:  # so this one holds the parameters
            self._unread_steps += 1
            self._has_synced = False
            if self._is_local and self._steps > _schedule.EVERY_STEP_UNTIL:  # as in local SGD
                self.give_up()
        # The job's own code within a step may begin by taking a perturbation back.
        has_own_code = optimizers.thread.has_closure or not is_torchs(optimizer) or optimizer._optimizer_step_pre_hooks
        if has_own_code and (self._steps <= _FIRST_STEPS or self._steps % _FIRST_STEPS == 0):
            self._after_a_step = self._few.sample()

    # Samples

    def _sample(self, wanted: list[Request], is_at_rest: bool) -> None:
        self._wanted = []
        replaced = {each.request.track: each.unread_steps for each in self._latest}
        self._latest = []
        for request in wanted:
            track = request.track
            earlier = track.before_the_closure
            track.before_the_closure = None
            tensors = track.tensors()
            if not tensors:
                self.give_up()
                continue
            unread_steps = replaced.get(track)
            if track is self._few:
                unread_steps = self._unread_steps if self._has_unread_passes else unread_steps
                self._has_unread_passes = False
                self._unread_steps = 0
            reading = Reading(request, earlier or sample(tensors), is_at_rest or bool(earlier), unread_steps)
            if request.occasion:
                track.lacks_a_sample_at_rest = not reading.is_at_rest
            self._latest.append(reading)

    def _enter_the_samples(self, is_at_rest: bool = False) -> None:
        if self._wanted and self.is_watched and self._are_dtensors == is_dtensor(self._probes[0].get()):
            self._sample(self._wanted, is_at_rest)
        self._wanted = []
        self._pending += self._latest
        self._latest = []
        while self._pending and (not self._pending[0].sample or self._pending[0].sample.is_ready):
            self._enter(self._pending.popleft())

    def _enter(self, reading: Reading) -> None:
        track, occasion = reading.request
        digests = reading.sample.digests() if reading.sample else []
        if track is self._few and self._updates.note(digests, occasion is not None, reading.unread_steps):
            UPDATED.emit(self)
        if self._updates.are_local:
            self.give_up()
        if not occasion:
            return
        details = {**occasion.details, **self._sketches(reading), "updates": self._updates.count}
        track.fact.post(digests, details, offset=occasion.offset, lasting=occasion.lasting, site=occasion.line)
        if _schedule.BURST <= details["step"] <= _FIRST_STEPS:
            track.fact.hasten()

    def _sketches(self, reading: Reading) -> dict[str, Any]:
        track = reading.request.track
        sketches = sketches_of(reading.sample) if reading.sample else None
        track.note_sketches(sketches, reading.is_at_rest)
        if self._after_a_step and self._after_a_step.is_ready:
            self._sketches_after = sketches_of(self._after_a_step)
            self._after_a_step = None
        return {
            "sketches": track.sketches_at_rest if self._has_hooked_steps else sketches,
            "is_at_rest": self._has_hooked_steps or reading.is_at_rest,
            "sketches_after": self._sketches_after if track is self._few else None,
        }
