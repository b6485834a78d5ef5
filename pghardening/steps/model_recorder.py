"""Follows one model through its backward passes and its optimizer's steps, and chooses when to read its weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import ref

from ..core.tensors import is_dtensor
from . import optimizers
from .model_records import Extent, Model, Outset, Reader, Update
from .model_weights import ModelWeights, Moment, Reading, Request, Taken, leaf_in
from .samples import readable

if TYPE_CHECKING:
    from torch.nn import Module
    from torch.optim import Optimizer

_LOOKING_PERIOD = 90  # steps, after which the optimizer and its settings are looked up again
_FIRST_STEPS = 10
_WARM_UP = 48  # steps. After them, an optimizer's step under no_sync is taken for local SGD.


class _Progress(NamedTuple):
    gradients: list[int | None]  # versions
    launches: int
    bytes: int


class _EarlySample(NamedTuple):
    """Taken before an optimizer's step whose closure has yet to run the backward pass."""

    extent: Extent
    taken: Taken | None


class ModelRecorder:
    def __init__(self, model: Model, reader: Reader) -> None:
        self.model = model
        self.reader = reader
        # What the guards have seen since the last backward pass
        self.output: str | None = None  # the type that DDP's forward has returned
        self.has_entered_no_sync = False
        self.was_loaded = False

        self._weights = ModelWeights(model, reader)
        self._are_dtensors = is_dtensor(model.slots[0].get())
        self._size = sum(readable(slot.get()).nbytes for slot in model.slots)
        self._optimizer: ref[Optimizer] | None = None

        self._steps = 0  # backward passes outside no_sync
        self._before = _Progress([], 0, 0)  # the running pass
        self._moved = 0  # the bytes that the group had moved by the last reading, and since then in backward passes
        self._update = Update()  # of the last step
        self._has_synced = False  # since the optimizer's last step
        self._is_local = False  # the last pass has run under no_sync
        self._has_unread_passes = False
        self._unread_steps = 0  # of the optimizer, since the last reading

        self._expects_a_step = False
        self._wanted: Request | None = None  # to sample at the optimizer's step
        self._latest: Reading | None = None  # held back, since a step may follow and replace it
        self._early: _EarlySample | None = None
        self._has_read_all = False  # since the optimizer's last step
        self._lacking_at_rest = Extent.NONE  # what was last read after a pass, as when a step has several

    @property
    def _has_optimizer(self) -> bool:
        return self._optimizer is not None and not optimizers.compiled.has_been_traced

    def holds(self, module: Module) -> bool:
        return any(slot.module() is module for slot in self.model.probes)

    def finish(self) -> None:
        self._hand_over(Moment.AT_REST)
        if self.was_loaded or self._bytes_moved() - self._moved >= self._size:
            self.reader.withdraw()

    def _bytes_moved(self) -> int:
        """Parameters outside the wrapper are so few that any object call would pass for their average."""
        group = self.model.group
        return group.reduced_bytes if self.model.outside else group.bytes

    # Backward passes

    def _progress(self) -> _Progress:
        versions = []
        for slot in self.model.probes:
            gradient = getattr(leaf_in(slot), "grad", None)
            versions.append(None if gradient is None else getattr(gradient, "_local_tensor", gradient)._version)
        return _Progress(versions, self.model.group.launches, self._bytes_moved())

    def before_backward(self) -> None:
        self._before = self._progress()

    def after_backward(self, line: str) -> None:
        after = self._progress()
        self._moved += after.bytes - self._before.bytes
        if after.gradients == self._before.gradients:  # the backward pass was another model's
            return
        if self._are_dtensors and not self._is_as_at_first():  # FSDP accumulates, and has not resharded
            return
        self._hand_over(Moment.AFTER_A_PASS)
        self._is_local = self._was_under_no_sync()
        if self._is_local:
            self._sample(Request(Extent.FEW), Moment.AFTER_A_PASS)
            return
        self._steps += 1
        self._has_synced = True
        self._request_the_weights(line, after.launches)
        self._note_the_update(has_launched=after.launches > self._before.launches)

    def _is_as_at_first(self) -> bool:
        return self._are_dtensors == is_dtensor(self.model.probes[0].get())

    def _was_under_no_sync(self) -> bool:
        has_entered = self.has_entered_no_sync
        self.has_entered_no_sync = False
        wrapper = self.model.wrapper
        if wrapper is None:
            return False
        if has_entered and not wrapper.require_forward_param_sync:  # the forward pass alone has run under it
            return True
        return not wrapper.require_backward_grad_sync

    def _outset(self, number: int) -> Outset:
        return Outset(number, self._update, self._has_optimizer)

    def _request_the_weights(self, line: str, launches: int) -> None:
        expects_a_step = self._expects_a_step
        self._expects_a_step = False
        outset = self._outset(self._steps)
        extent = self.reader.wants(outset)
        if extent is Extent.NONE:
            self._has_unread_passes = True
            return
        self._has_read_all |= extent is Extent.ALL
        self.was_loaded = False
        self._moved = self._bytes_moved()
        request = Request(extent, outset, line, launches)
        if expects_a_step:
            self._wanted = request
        else:
            self._sample(request, Moment.AFTER_A_PASS)

    def _note_the_update(self, has_launched: bool) -> None:
        is_time_to_look = self._steps % _LOOKING_PERIOD in (1, 2)
        if is_time_to_look:
            found = optimizers.holder_of(self.model.probes[-1].get())
            self._optimizer = ref(found) if found is not None else None
        update = Update()
        optimizer = self._optimizer() if self._optimizer else None
        if optimizer is not None:
            update.rates = optimizers.rates(optimizer)
            update.first_rates = self._update.first_rates or optimizers.first_rates(optimizer)
            update.settings = self._update.settings
            if is_time_to_look or not update.settings:
                update.settings = optimizers.settings(optimizer)
        wrapper = self.model.wrapper
        if wrapper is not None:
            # A launch may be another model's reduction, so this wrapper's forward must have run too. Under
            # torch.compile it may do so without our guard.
            has_run = self.output is not None or getattr(wrapper, "_use_python_reducer", False)
            update.was_reduced = bool(has_launched and has_run)
            update.hidden_in = self.output if wrapper.static_graph else None
        self._update = update
        self.output = None

    # Optimizer steps

    def may_be_stepped_by(self, optimizer: Optimizer) -> bool:
        """If we know of no optimizer that holds them, any may: one that steps copies looks like another model's."""
        own = self._optimizer() if self._optimizer else None
        if own is None or own is optimizer:
            return True
        probes = {id(slot.get()) for slot in self.model.probes}
        return not probes.isdisjoint(map(id, optimizers.parameters(optimizer)))

    def before_step(self) -> None:
        """Samples just before the optimizer's step, by which time weights perturbed for the passes are restored."""
        if not self._wanted and self._latest:
            self._wanted = self._latest.request
        if self._wanted or self._has_synced:
            self._expects_a_step = True
        self._hand_over(Moment.AT_REST)
        if self._lacking_at_rest:
            self._sample_aside(self._lacking_at_rest, Moment.AT_REST)
            self._lacking_at_rest = Extent.NONE
        if optimizers.thread.has_closure:
            extent = self.reader.wants(self._outset(self._steps + 1))
            self._early = _EarlySample(extent, self._weights.take(extent, Moment.AT_REST)) if extent else None

    def after_step(self, optimizer: Optimizer) -> None:
        self._hand_over(Moment.AFTER_A_PASS)
        self._early = None
        if self._optimizer:  # so this one holds the parameters
            self._unread_steps += 1
            self._has_synced = False
            if self._is_local and self._steps > _WARM_UP:
                self.reader.give_up()
        if optimizers.runs_the_jobs_code(optimizer):  # which may begin by taking a perturbation back
            self._sample_after_the_step()
        self._has_read_all = False

    def _sample_after_the_step(self) -> None:
        if self._has_read_all:
            self._sample_aside(Extent.ALL, Moment.AFTER_A_STEP)
        elif self._steps <= _FIRST_STEPS or self._steps % _FIRST_STEPS == 0:
            self._sample_aside(Extent.FEW, Moment.AFTER_A_STEP)

    # Samples

    def _sample(self, request: Request, moment: Moment) -> None:
        """The reading replaces one that is being held back."""
        unread_steps = self._latest.unread_steps if self._latest else None
        self._latest = None
        taken = self._early_sample(request.extent) or self._weights.take(request.extent, moment)
        if not taken:
            self.reader.give_up()
            return
        if self._has_unread_passes:
            unread_steps = self._unread_steps
        self._has_unread_passes = False
        self._unread_steps = 0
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

    def _sample_aside(self, extent: Extent, moment: Moment) -> None:
        """It makes no record of its own, and goes into the later ones."""
        taken = self._weights.take(extent, moment)
        if taken:
            self._weights.add(Reading(taken))

    def _hand_over(self, moment: Moment) -> None:
        wanted = self._wanted
        self._wanted = None
        if wanted and self.reader.is_reading and self._is_as_at_first():
            self._sample(wanted, moment)
        if self._latest:
            self._weights.add(self._latest)
            self._latest = None
        self._weights.hand_over(self._has_optimizer)
