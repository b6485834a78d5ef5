"""Finds the optimizer that holds a model's parameters, and reads its rates and settings."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import ref

from . import optimizers
from .model_records import Model, Update

if TYPE_CHECKING:
    from torch.optim import Optimizer

_LOOKING_PERIOD = 90  # steps. Looking for the optimizer goes through all its parameters, so it is done rarely.


class ModelOptimizer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._found: ref[Optimizer] | None = None

    @property
    def is_known(self) -> bool:
        return self._found is not None

    @property
    def is_followed(self) -> bool:
        """Whether we see its steps."""
        return self.is_known and not optimizers.compiled.has_been_traced

    def may_be(self, optimizer: Optimizer) -> bool:
        """If we know of none, any may be it: one that steps copies looks like another model's."""
        own = self._get()
        if own is None or own is optimizer:
            return True
        probes = {id(slot.get()) for slot in self._model.probes}
        return not probes.isdisjoint(map(id, optimizers.parameters(optimizer)))

    def describe(self, step: int, last: Update) -> Update:
        """Returns the rates and settings of that step. Those that seldom change are taken from the last."""
        is_time_to_look = step % _LOOKING_PERIOD in (1, 2)  # a job may make its optimizer after its first pass
        if is_time_to_look:
            found = optimizers.holder_of(self._model.probes[-1].get())
            self._found = ref(found) if found is not None else None
        update = Update()
        optimizer = self._get()
        if optimizer is None:
            return update
        update.rates = optimizers.rates(optimizer)
        update.first_rates = last.first_rates or optimizers.first_rates(optimizer)
        update.settings = last.settings
        if is_time_to_look or not update.settings:
            update.settings = optimizers.settings(optimizer)
        return update

    def _get(self) -> Optimizer | None:
        return self._found() if self._found else None
