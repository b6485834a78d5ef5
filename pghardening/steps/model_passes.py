"""Sees which backward passes reach a model, and whether anything else may have overwritten its weights."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..core.modules import modules_in
from .model_records import Model
from .model_weights import leaf_in
from .samples import readable
from .weights import gradient_version

if TYPE_CHECKING:
    from torch.nn import Module


class ModelPass(NamedTuple):
    is_local: bool  # it has run under no_sync
    was_reduced: bool = False
    hidden_in: str | None = None  # with static_graph=True, the type that DDP's forward has returned


class ModelPasses:
    def __init__(self, model: Model) -> None:
        # What the guards have seen since the last backward pass
        self.output: str | None = None  # the type that DDP's forward has returned
        self.has_entered_no_sync = False

        self._model = model
        # As the running pass began
        self._versions: list[int | None] = []
        self._launches = 0

    def begin(self) -> None:
        self._versions = self._gradient_versions()
        self._launches = self._model.group.launches

    def end(self) -> ModelPass | None:
        """Returns None if the pass was another model's, or if FSDP accumulates and has not resharded."""
        if self._gradient_versions() == self._versions:
            return None
        if self._model.has_dtensors and not self._model.is_as_at_first:
            return None
        has_entered_no_sync = self.has_entered_no_sync
        self.has_entered_no_sync = False
        wrapper = self._model.wrapper
        if wrapper is None:
            return ModelPass(is_local=False, was_reduced=True)
        if has_entered_no_sync and not wrapper.require_forward_param_sync:  # the forward pass alone has run under it
            return ModelPass(is_local=True)
        if not wrapper.require_backward_grad_sync:
            return ModelPass(is_local=True)
        return self._synced_pass(wrapper)

    def _synced_pass(self, wrapper: Module) -> ModelPass:
        output = self.output
        self.output = None
        has_launched = self._model.group.launches > self._launches
        # A launch may be another model's reduction, so this wrapper's forward must have run too. Under torch.compile
        # it may do so without our guard.
        has_run = output is not None or bool(getattr(wrapper, "_use_python_reducer", False))
        hidden_in = output if wrapper.static_graph else None
        return ModelPass(is_local=False, was_reduced=has_launched and has_run, hidden_in=hidden_in)

    def _gradient_versions(self) -> list[int | None]:
        leaves = map(leaf_in, self._model.probes)
        return [None if each is None else gradient_version(each) for each in leaves]


class Overwrites:
    """Whether the job may have loaded or averaged the weights since they were last read."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._size = sum(readable(slot.get()).nbytes for slot in model.slots)
        self._was_loaded = False
        self._explained = 0  # the bytes that the group had moved by the last reading, and since then in passes
        self._before_the_pass = 0

    @property
    def are_possible(self) -> bool:
        return self._was_loaded or self._bytes_moved() - self._explained >= self._size

    def note_a_load(self, root: Module) -> None:
        holders = {id(slot.module()) for slot in self._model.probes}
        if not holders.isdisjoint(map(id, modules_in(root))):
            self._was_loaded = True

    def begin_a_pass(self) -> None:
        self._before_the_pass = self._bytes_moved()

    def end_a_pass(self) -> None:
        self._explained += self._bytes_moved() - self._before_the_pass

    def note_a_reading(self) -> None:
        self._was_loaded = False
        self._explained = self._bytes_moved()

    def _bytes_moved(self) -> int:
        """Parameters outside the wrapper are so few that any object call would pass for their average."""
        group = self._model.group
        return group.reduced_bytes if self._model.outside else group.bytes
