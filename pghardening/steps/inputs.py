"""Tells of each forward pass of a data-parallel model, and samples its inputs once for all who ask."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any

from ..core.guards import Invocation
from ..core.patch import Event, Patch, Target
from ..core.tensors import leaves
from ..core.upstream import torch
from .samples import Sample, Sums, readable, sample

if TYPE_CHECKING:
    from torch import Tensor

_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_state"
_MOST_INPUTS = 64

_FORWARD_PASSES = (
    Target("torch.nn.parallel.distributed", "DistributedDataParallel._pre_forward", "self"),
    Target(_FSDP2, "FSDPState._root_pre_forward", "self", optional=True),
    Target(_FSDP1, "FullyShardedDataParallel.forward", "self", optional=True),
    Target("deepspeed.runtime.engine", "DeepSpeedEngine.forward", "self", optional=True),
)


class Forward:
    """A forward pass that is about to run. It holds the job's tensors, so a listener must not keep it."""

    def __init__(self, invocation: Invocation) -> None:
        self.has_gradients: bool = torch.is_grad_enabled()
        self._invocation = invocation
        self._elements: Sample | None = None

    @property
    def is_of_a_whole_model(self) -> bool:
        """FSDP's targets also run for each module inside the model."""
        return vars(self._invocation["self"]).get("_is_root") is not False

    def groups(self) -> list[Any]:
        """Returns the process groups over which the wrapper reduces gradients."""
        fields = vars(self._invocation["self"])
        sharded = fields.get("_fsdp_param_groups") or [fields.get("_fsdp_param_group")]
        found = []
        for parameter_group in filter(None, sharded):
            found.append(getattr(parameter_group.mesh_info, "shard_process_group", None))
            found.append(getattr(parameter_group.mesh_info, "replicate_process_group", None))
        found.append(fields.get("process_group"))
        found.append(fields.get("data_parallel_group"))
        return [each for each in found if each is not None]

    def elements(self) -> Sample | None:
        """Returns a sample of the inputs."""
        if not self._elements:
            self._elements = sample(self._tensors())
        return self._elements

    def sums(self) -> Sums:
        """Returns a sum of each floating-point input."""
        sums = Sums()
        for tensor in self._tensors():
            if tensor.is_floating_point():
                sums.add(tensor)
        return sums.send()

    def _tensors(self) -> list[Tensor]:
        """Returns the inputs that can be sampled together."""
        given = leaves([*self._invocation.args[1:], self._invocation.kwargs])
        found = [readable(each, of_any_dtype=True) for each in islice(given, _MOST_INPUTS)]
        tensors = [each for each in found if each is not None and each.numel()]
        return [each for each in tensors if each.device == tensors[0].device]


def _attach(patch: Patch) -> None:
    patch.guard(*_FORWARD_PASSES)(_tell_of_the_pass)


FORWARD = Event(_attach)  # listeners get the Forward


def _tell_of_the_pass(invocation: Invocation) -> None:
    FORWARD.emit(Forward(invocation))
