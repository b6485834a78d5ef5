"""Reads a few of an optimizer's parameters in each step, without going through all of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import ref

from .samples import Sample, evenly, readable, sample

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

_SAMPLED = 16
_GRADIENTS = 4  # whose versions are read
_USES = 64  # after which the choice is renewed, since a job may freeze and unfreeze parameters


class Position(NamedTuple):
    """Where an optimizer holds a parameter."""

    group: int
    index_in_group: int


class Weights(NamedTuple):
    places: list[Position]
    sample: Sample


def _is_trained(parameter: Tensor) -> bool:
    return bool(parameter.requires_grad or parameter.grad is not None)


def gradient_version(parameter: Tensor) -> int | None:
    """Counts the writes to this rank's part of the gradient. None if there is none, or if torch keeps no count."""
    gradient = getattr(parameter.grad, "_local_tensor", parameter.grad)
    if gradient is None or gradient.is_inference():
        return None
    return int(gradient._version)


class Selection:
    """Some of an optimizer's trained parameters, spread evenly. It keeps neither them nor the optimizer alive."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = ref(optimizer)
        self.trained_bytes = 0  # of this rank's part
        self.device = None  # of the first trained parameter that is not on the CPU
        self._places: list[Position] = []
        self._sizes: list[int] = []  # of the groups
        self._uses = 0
        self._renew(optimizer)

    def _renew(self, optimizer: Optimizer) -> None:
        trained = {}
        for group_number, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                if _is_trained(parameter):
                    trained[Position(group_number, position)] = readable(parameter)
        parts = [each for each in trained.values() if each is not None]
        self.trained_bytes = sum(each.nbytes for each in parts)
        self.device = next((each.device for each in parts if not each.is_cpu), None)
        self._places = evenly(list(trained), _SAMPLED)
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        self._uses = 0

    def parameters(self) -> dict[Position, Tensor]:
        """Returns nothing once the optimizer's groups have changed, until its next step."""
        optimizer = self.optimizer()
        if optimizer is None or self._sizes != [len(group["params"]) for group in optimizer.param_groups]:
            return {}
        return {place: optimizer.param_groups[place.group]["params"][place.index_in_group] for place in self._places}

    def _current_parameters(self) -> dict[Position, Tensor]:
        """Only for the optimizer's own step. At other times its model may be frozen for a while, as in a GAN."""
        parameters = self.parameters()
        optimizer = self.optimizer()
        self._uses += 1
        is_due = self._uses > max(_USES, sum(self._sizes))
        if optimizer is not None and (is_due or not parameters or not all(map(_is_trained, parameters.values()))):
            self._renew(optimizer)
            return self.parameters()
        return parameters

    def sample(self) -> Weights | None:
        parts = {}
        for place, parameter in self._current_parameters().items():
            part = readable(parameter)
            if part is not None:
                parts[place] = part
        if self.device:
            parts = {place: part for place, part in parts.items() if part.device == self.device}
        taken = sample(list(parts.values()))
        return Weights(list(parts), taken) if taken else None

    def gradient_versions(self) -> list[int | None]:
        return [gradient_version(each) for each in evenly(list(self.parameters().values()), _GRADIENTS)]
