"""Helpers that tell kinds of tensor apart, read their values, and find where a module keeps them."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple
from weakref import ref

from ..core import background, text
from ..core.upstream import torch


class Slot(NamedTuple):
    """Where a module keeps a parameter or a buffer. A weak reference to the tensor would make swap_tensors fail."""

    name: str
    module: ref[Any]
    attribute: str

    def get(self) -> Any:
        module = self.module()
        for table in (module._parameters, module._buffers) if module is not None else ():
            if self.attribute in table:  # a scripted module's table has no get()
                return table[self.attribute]
        return None


def leaves(value: Any, per_list: int | None = 16) -> Iterator[Any]:
    """Yields the values inside nested dicts, lists and tuples. A list may be huge, so only its start is read.

    It runs no method of a subclass, which might change the job's state or draw a random number.
    """
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if not issubclass(type(each), (dict, list, tuple)):
            yield each
        elif id(each) not in seen:
            seen.add(id(each))
            pending += reversed(list(dict.values(each)) if isinstance(each, dict) else items(each, slice(per_list)))


def items(sequence: Any, part: slice) -> list[Any]:
    """Returns a part of a list or a tuple, bypassing a subclass's own indexing."""
    kind: Any = list if isinstance(sequence, list) else tuple
    return list(kind.__getitem__(sequence, part))


def is_dtensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "_local_tensor")


def local(tensor: Any) -> Any:
    """Returns this rank's part of a DTensor, or the tensor itself, detached from autograd. None stays None."""
    if tensor is None or hasattr(type(tensor), "local_shards"):  # any operation on a ShardedTensor warns
        return tensor
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()


def is_plain(tensor: Any) -> bool:
    """Returns whether ordinary operators can read the tensor's values."""
    return (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    )


def fsdp_parameter_groups(module: Any) -> list[Any]:
    """Returns the FSDP2 parameter groups of a module that fully_shard was applied to."""
    fsdp = module._get_fsdp_state()
    groups = fsdp._fsdp_param_groups if hasattr(fsdp, "_fsdp_param_groups") else [fsdp._fsdp_param_group]
    return [group for group in groups if group]


def any_nonzero(tensors: list[Any]) -> list[bool]:
    """Returns, for each tensor, whether this rank's part is known to hold a non-zero value.

    It takes one host sync for all the tensors on a device.
    """
    parts = [local(each) for each in tensors]
    flags = [each.any() if is_plain(each) else torch.tensor(False, device="cpu") for each in parts]
    return [bool(flag) for flag in on_host(flags)]


def on_host(tensors: list[Any]) -> list[Any]:
    """Returns these small tensors on the CPU, at the cost of one host sync for each device."""
    found = dict(enumerate(tensors))
    for device in {each.device for each in tensors if each.device.type != "cpu"}:
        places = [at for at, each in found.items() if each.device == device]
        parts = [found[at].flatten().contiguous().view(torch.uint8) for at in places]
        for at, part in zip(places, torch.cat(parts).cpu().split([len(each) for each in parts])):
            found[at] = part.clone().view(found[at].dtype).view(found[at].shape)
    return list(found.values())


def models_that_hold(wanted: Any) -> list[Any]:
    """Returns the outermost modules around a module or a parameter. This scans every object, so use it rarely.

    Another thread may be building a model, so the tables of all modules are copied before they are read.
    """
    holders: dict[int, list[Any]] = {}
    for module in background.instances_of(torch.nn.Module):
        for table in filter(None, map(vars(module).get, ("_modules", "_parameters"))):
            for held in list(table.values()):
                holders.setdefault(id(held), []).append(module)
    found, pending = {}, [wanted]
    while pending:
        each = pending.pop()
        if id(each) not in found:
            found[id(each)] = each
            pending += holders.get(id(each), [])
    return [each for key, each in found.items() if key not in holders and isinstance(each, torch.nn.Module)]


def name_of(parameter: Any) -> str:
    named = (pair for each in models_that_hold(parameter) for pair in torch.nn.Module.named_parameters(each))
    name = max((name for name, each in named if each is parameter), key=len, default="")
    return (
        text.printable(name.replace("module.", "", name.startswith("module."))) or f"of shape {list(parameter.shape)}"
    )
