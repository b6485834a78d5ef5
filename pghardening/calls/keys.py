"""Reduces a call's arguments to a hashable key of metadata. This runs on every call, so it is terse."""

from __future__ import annotations

import sys
from operator import index
from typing import Any, Callable, Tuple

from ..upstream import C10D, torch
from . import groups
from .table import Spec

# The group, async_op, op, the peer, the group peer, the tag, the input and the output. A tensor is its dtype,
# shape, strides and device. The strides are True if it is contiguous, and `...` if it also leaves out its rows.
# The device may be True for the CPU.
Key = Tuple[Any, ...]


def _describer() -> Callable[[Any], Any]:
    tensor_class, strided = torch.Tensor, torch.strided
    plain = {tensor_class}

    def describe(value: Any) -> Any:
        """Raises for what has no memory of its own to speak of: fx proxies, FakeTensors, DTensors."""
        kind = type(value)
        if kind in plain:
            strides = value.is_contiguous() or (value.stride() if value.layout is strided else None)
            return value.dtype, value.shape, strides, value.device
        if kind is list or kind is tuple:
            return (list, *map(describe, value))
        if value is None:
            return None
        if not issubclass(kind, tensor_class) or not _only_holds_data(kind):
            raise TypeError(kind)
        plain.add(kind)
        return describe(value)

    return describe


def _only_holds_data(kind: Any) -> bool:
    """Whether a tensor subclass leaves every operator as it is, as Parameter does."""
    hooks, known = {"__torch_function__", "__torch_dispatch__"}, torch.nn.Parameter.__mro__
    return not any(hooks & set(vars(base)) for base in kind.__mro__ if base not in known)


def reader(spec: Spec) -> Callable[..., Key]:
    """A lambda with upstream's parameters, since Signature.bind alone would cost more than all the rest.

    Its source is made of the names in the table, and of nothing else.
    """

    def field(name: str, form: str = "{0}") -> str:
        return form.format(name) if name in spec.parameters else "None"

    number = "{0} if {0} is None else index({0})"
    # Splits can be new on every call. Leaving the rows out keeps such calls from looking distinct.
    shape = "{0}.shape[1:], ..." if spec.has_splits else "{0}.shape, True"
    device = "{0}.is_cpu or {0}.device" if hasattr(torch.Tensor, "is_cpu") else "{0}.device"
    usual = f"({{0}}.dtype, {shape}, {device})"
    tensors = f"{usual} if type({{0}}) is Tensor and {{0}}.is_contiguous() else describe({{0}})"
    fields = [
        f"c10d.{groups.default_path()} if group is None else group",
        field("async_op"),
        field("op"),
        field(spec.peer, number),
        field(f"group_{spec.peer}", number),
        field("tag"),
        "None" if spec.carries_objects else field(spec.reads, tensors),
        "None" if spec.carries_objects or spec.reads == spec.writes else field(spec.writes, tensors),
    ]
    parameters = ", ".join(f"{name}=None" for name in spec.parameters)
    names = {"describe": _describer(), "index": index, "Tensor": torch.Tensor, "c10d": sys.modules[C10D]}
    read: Callable[..., Key] = eval(f"lambda {parameters}, *_, **__: ({', '.join(fields)})", names)
    return read
