"""Samples a model's weights, and makes the records of its steps once the samples have reached the host."""

from __future__ import annotations

from array import array
from collections import deque
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, Sequence

from ..core.modules import Slot
from ..core.patch import Event
from .model_records import Elements, Extent, Model, ModelStep, Outset, Reader
from .samples import Sample, digest, readable, sample
from .updates import Updates

if TYPE_CHECKING:
    from torch import Tensor

UPDATED = Event()  # listeners get the Model whose weights have changed, by whatever means


class Moment(Enum):
    AFTER_A_PASS = auto()
    AT_REST = auto()  # just before an optimizer's step
    AFTER_A_STEP = auto()


class Taken(NamedTuple):
    moment: Moment
    places: Sequence[int]
    sample: Sample | None  # None if the GPU had no room for it

    def elements(self) -> dict[int, Elements]:
        if not self.sample:
            return {}
        found = {}
        for place, numbers, dtype in zip(self.places, self.sample.read(), self.sample.dtypes):
            packed = array("d", numbers)  # which takes a quarter of a list's memory
            found[place] = Elements(packed, dtype, digest(numbers))
        return found


class Request(NamedTuple):
    """For the weights of a backward pass."""

    extent: Extent
    outset: Outset | None = None  # None under no_sync, where ranks may take different numbers of passes
    line: str = ""
    launches: int = 0


class Reading(NamedTuple):
    taken: Taken
    request: Request | None = None  # None if it belongs to no pass
    unread_steps: int | None = None  # of the optimizer, if passes have gone unread since the last reading


def leaf_in(slot: Slot) -> Tensor | None:
    """A job may put a temporary in a parameter's place, as weight dropout and MAML do."""
    parameter = slot.get()
    return parameter if parameter is not None and parameter.is_leaf else None


def _renewed(older: dict[int, Elements], newer: dict[int, Elements]) -> dict[int, Elements]:
    """After a reading that has failed, the older ones are not those that the other ranks have."""
    return {**older, **newer} if newer else {}


class ModelWeights:
    def __init__(self, model: Model, reader: Reader) -> None:
        self._model = model
        self._reader = reader
        self._pending: deque[Reading] = deque()
        self._updates = Updates()
        self._at_rest: dict[int, Elements] = {}
        self._after_a_step: dict[int, Elements] = {}

    def take(self, extent: Extent, moment: Moment) -> Taken | None:
        """Returns None unless the parameters can be sampled together."""
        places = self._model.places(extent)
        tensors = [readable(leaf_in(self._model.slots[place])) for place in places]
        if any(each is None for each in tensors) or len({each.device for each in tensors}) != 1:
            return None
        return Taken(moment, places, sample(tensors))

    def add(self, reading: Reading) -> None:
        self._pending.append(reading)

    def hand_over(self, has_optimizer: bool) -> None:
        """Goes through the readings in their order, as far as they have arrived."""
        while self._pending:
            found = self._pending[0].taken.sample
            if found and not found.is_ready:
                return
            self._enter(self._pending.popleft(), has_optimizer)

    def _enter(self, reading: Reading, has_optimizer: bool) -> None:
        weights = reading.taken.elements()
        moment = reading.taken.moment
        request = reading.request
        if moment is Moment.AFTER_A_STEP:
            self._after_a_step = _renewed(self._after_a_step, weights)
        if moment is Moment.AT_REST and (request is None or request.outset):
            self._at_rest = _renewed(self._at_rest, weights)
        if request is None:
            return
        self._count_the_update(weights, request, reading.unread_steps)
        if not request.outset:
            return
        step = ModelStep(
            outset=request.outset,
            line=request.line,
            launches=request.launches,
            updates=self._updates.count,
            weights=weights,
            weights_at_rest=self._at_rest if has_optimizer or moment is Moment.AT_REST else None,
            weights_after_a_step=self._after_a_step,
        )
        self._reader.check(step)

    def _count_the_update(self, weights: dict[int, Elements], request: Request, unread_steps: int | None) -> None:
        digests = [weights[place].digest for place in self._model.places(Extent.FEW)] if weights else []
        if self._updates.note(digests, request.outset is not None, unread_steps):
            UPDATED.emit(self._model)
        if self._updates.are_local:
            self._reader.give_up()
