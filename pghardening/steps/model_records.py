"""The record of a step of one model. Here a step is a backward pass that reaches the model outside `no_sync`.

A rank may skip its optimizer's step, and a job may have no optimizer. So only passes are counted alike on all ranks.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol, Sequence
from weakref import ref

from ..core.modules import Slot
from ..core.tensors import is_dtensor
from ..peers import facts
from .samples import evenly

if TYPE_CHECKING:
    from torch import dtype
    from torch.nn import Module

_FEW_PARAMETERS = 32
_PROBES = 8


class Extent(IntEnum):
    """Which of a model's parameters are read. Each extent includes those before it."""

    NONE = 0
    FEW = 1
    ALL = 2


class Model:
    """Parameters whose gradients are to be reduced over a group. It keeps none of the job's objects alive."""

    def __init__(self, slots: list[Slot], group: facts.Group, wrapper: Module | None, outside: str) -> None:
        self.slots = slots
        self.group = group
        self.outside = outside  # the wrapper that does not know these parameters, so that the job has to reduce them
        self.probes = evenly(slots, _PROBES)  # which stand for the whole model
        self.has_dtensors = is_dtensor(slots[0].get())
        self._few = evenly(range(len(slots)), _FEW_PARAMETERS)
        self._wrapper = ref(wrapper) if wrapper is not None else None

    def places(self, extent: Extent) -> Sequence[int]:
        """Returns indexes into `slots`. Names won't do, since two models of one class may be followed as one."""
        return range(len(self.slots)) if extent is Extent.ALL else self._few

    @property
    def wrapper(self) -> Module | None:
        """DDP's, if there is one."""
        return self._wrapper() if self._wrapper else None

    @property
    def is_as_at_first(self) -> bool:
        """False while FSDP has put gathered copies in the shards' places."""
        return self.has_dtensors == is_dtensor(self.probes[0].get())

    @property
    def is_alive(self) -> bool:
        if self._wrapper and self.wrapper is None:
            return False
        return all(slot.module() is not None for slot in self.probes)


class Elements(NamedTuple):
    """Those that were sampled of one parameter."""

    numbers: Sequence[float]
    dtype: dtype
    digest: int


@dataclass
class Update:
    """What a step has done to the weights."""

    was_reduced: bool = True
    hidden_in: str | None = None  # with static_graph=True, the type that DDP's forward has returned
    rates: list[float] = field(default_factory=list)
    first_rates: list[float] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)


class Outset(NamedTuple):
    """What is known of a step before its weights are read."""

    number: int  # from 1
    last_update: Update  # of the step before, which has made these weights
    has_optimizer: bool  # one holds the parameters, and we see its steps


@dataclass
class ModelStep:
    """The weights go by their places in the model's `slots`. Those that the GPU had no room for are missing."""

    outset: Outset
    line: str  # of the backward pass
    launches: int  # of the group, by the end of that pass
    updates: int | None  # how often the weights have changed, unless we may have missed a change
    weights: dict[int, Elements]  # those that the step has begun with
    # Round a backward pass a job may have perturbed its weights. So these are the latest that were read at rest, just
    # before an optimizer's step, and just after one. The first is None if we see no such steps.
    weights_at_rest: dict[int, Elements] | None
    weights_after_a_step: dict[int, Elements]


class Reader(Protocol):
    """The check that a model's steps are recorded for."""

    @property
    def is_reading(self) -> bool: ...

    def wants(self, outset: Outset) -> Extent: ...

    def check(self, step: ModelStep) -> None: ...

    def give_up(self) -> None:
        """The model takes local steps under `no_sync`, or its weights can't be read."""

    def withdraw(self) -> None:
        """The job ends, and the weights may have been loaded or averaged since the last record."""
