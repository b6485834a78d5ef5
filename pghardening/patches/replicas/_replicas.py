"""Parameters that should be equal on the ranks of a group, sampled after each backward pass that reaches them."""

from __future__ import annotations

import weakref
import zlib
from collections import deque
from functools import partial
from typing import Any, NamedTuple, Sequence

from ...core.patch import Patch
from ...ranks import facts
from . import _optimizers
from ._diagnosis import diagnose
from ._samples import Sample, can_sample, local

_EACH_STEP = 32  # parameters. The others are sampled in three steps of every ninety.
_STEPS_IN_A_ROW, _PERIOD = 3, 90  # a difference that passes sooner, such as a perturbation, is meant
_FIRST_STEPS = 8
_PROBES = 8


class Slot(NamedTuple):
    """A parameter by its module. A weak reference to the tensor itself would make torch.utils.swap_tensors fail."""

    name: str
    module: weakref.ref[Any]
    attribute: str

    def get(self) -> Any:
        module = self.module()
        return module._parameters.get(self.attribute) if module is not None else None


def _evenly(slots: Sequence[Slot], most: int) -> list[Slot]:
    return [slots[at * (len(slots) - 1) // (most - 1)] for at in range(most)] if len(slots) > most else list(slots)


class _Track:
    def __init__(self, patch: Patch, group: Any, slots: list[Slot], where: str, key: str) -> None:
        self.slots, self.step = slots, 0
        names = [slot.name for slot in slots]
        self.series = facts.Series(
            patch, group, f"{key}-{len(slots)}", partial(diagnose, names, where), _STEPS_IN_A_ROW, key
        )


class Replicas:
    def __init__(self, patch: Patch, group: Any, slots: list[Slot], where: str, wrapper: Any = None) -> None:
        key = f"{zlib.crc32(repr([slot.name for slot in slots]).encode()):x}"
        self._tracks = [_Track(patch, group, _evenly(slots, _EACH_STEP), where, key)]
        self._tracks += [_Track(patch, group, slots, where, key)] if len(slots) > _EACH_STEP else []
        self._probes = _evenly(slots, _PROBES)
        self.wrapper = weakref.ref(wrapper) if wrapper is not None else None  # DDP's
        self._optimizer: weakref.ref[Any] | None = None
        self._before: tuple[list[int | None], int] = [], 0
        self._steps = self._updates = 0
        self._details: dict[str, Any] = {"was_reduced": True, "rates": []}  # of the last step, which made these weights
        self._pending: deque[tuple[_Track, Sample, dict[str, Any] | None]] = deque()
        self._digests: list[int] = []
        self._was_local = False

    @property
    def is_watched(self) -> bool:
        is_alive = all(slot.module() is not None for slot in self._probes) and (
            not self.wrapper or self.wrapper() is not None
        )
        return is_alive and self._tracks[0].series.is_open

    def give_up(self) -> None:
        for track in self._tracks:
            track.series.close()

    def _progress(self) -> tuple[list[int | None], int]:
        gradients = (getattr(slot.get(), "grad", None) for slot in self._probes)
        return [None if each is None else local(each)._version for each in gradients], self._tracks[0].series.launches

    def before_backward(self) -> None:
        self._before = self._progress()

    def after_backward(self) -> None:
        (gradients, launches), wrapper = self._progress(), self.wrapper and self.wrapper()
        if gradients == self._before[0]:  # it was another model's
            return
        if wrapper and not (wrapper.require_backward_grad_sync and wrapper.require_forward_param_sync):
            return self._sample(self._tracks[0], None)  # under no_sync, of which ranks may take different numbers
        self._steps += 1
        details = {**self._details, "step": self._steps, "offset": launches}
        for track in self._tracks if (self._steps - 1) % _PERIOD < _STEPS_IN_A_ROW else self._tracks[:1]:
            self._sample(track, {**details, "step_before": track.step})
            track.step = self._steps
        self._details = {"was_reduced": not wrapper or launches > self._before[1], "rates": self._rates()}

    def _rates(self) -> list[float]:
        if self._steps % _PERIOD in (1, 2):
            found = _optimizers.of(self._probes[-1].get())
            self._optimizer = weakref.ref(found) if found is not None else None
        optimizer = self._optimizer() if self._optimizer else None
        return _optimizers.rates(optimizer) if optimizer is not None else []

    def _sample(self, track: _Track, details: dict[str, Any] | None) -> None:
        tensors = [local(slot.get()) for slot in track.slots]
        if not all(map(can_sample, tensors)) or len({each.device for each in tensors}) > 1:
            return self.give_up()
        self._pending.append((track, Sample(tensors), details))
        return self.read_samples()

    def read_samples(self) -> None:
        while self._pending and self._pending[0][1].is_ready:
            track, sample, details = self._pending.popleft()
            digests = sample.digests()
            if track is self._tracks[0]:
                has_changed = bool(self._digests) and digests != self._digests
                if has_changed and self._was_local:  # a step on gradients that were not reduced, as in local SGD
                    self.give_up()
                self._digests, self._was_local, self._updates = digests, details is None, self._updates + has_changed
            if details:
                track.series.add(
                    digests, {**details, "updates": self._updates}, _STEPS_IN_A_ROW <= details["step"] <= _FIRST_STEPS
                )
