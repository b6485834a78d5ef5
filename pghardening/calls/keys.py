"""Reduces a call's arguments to a hashable key of metadata. This runs on every call, so it is terse."""

from __future__ import annotations

import sys
from operator import index
from typing import Any, Callable, Hashable, Tuple

from ..upstream import C10D, torch
from . import groups
from .table import Spec

Reader = Callable[..., Tuple[Hashable, ...]]  # the group comes first


def _describer() -> Callable[[Any], Hashable]:
    tensor_class, strided = torch.Tensor, torch.strided
    plain, has_is_cpu = {tensor_class}, hasattr(tensor_class, "is_cpu")

    def describe(value: Any) -> Hashable:
        """Raises for what has no memory of its own to speak of: fx proxies, FakeTensors, DTensors."""
        kind = type(value)
        if kind in plain:
            strides = value.is_contiguous() or (value.layout is strided and value.stride())
            return value.dtype, value.shape, strides, (has_is_cpu and value.is_cpu) or value.device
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


def readers(spec: Spec) -> tuple[Reader, Reader]:
    """Two lambdas with upstream's parameters, since Signature.bind alone would cost more than all the rest.

    The first is quicker, and the second also takes arguments that the table doesn't list. Their source is made of
    the names in the table, and of nothing else.
    """
    options = [f"c10d.{groups.default_path()} if group is None else group"]
    options += [name for name in ("async_op", "op", "tag") if name in spec.parameters]
    peers = [name for name in (spec.peer, f"group_{spec.peer}") if name in spec.parameters]
    options += [f"{name} if {name} is None else index({name})" for name in peers]
    tensors = [] if spec.carries_objects else [name for name in dict.fromkeys((spec.reads, spec.writes)) if name]
    key = f"({', '.join([*options, *(f'describe({name})' for name in tensors)])},)"
    if tensors:  # spelled out for the usual case
        # Splits can be new on every call. Leaving the rows out keeps such calls from looking distinct.
        shape = "{0}.shape[1:]" if spec.has_splits else "{0}.shape"
        device = "{0}.is_cpu or {0}.device" if hasattr(torch.Tensor, "is_cpu") else "{0}.device"
        facts = map(f"{{0}}.dtype, {shape}, {device}".format, tensors)
        tests = map("type({0}) is Tensor and {0}.is_contiguous()".format, tensors)
        key = f"({', '.join([*options, *facts])}) if {' and '.join(tests)} else {key}"
    parameters = ", ".join(f"{name}=None" for name in spec.parameters)
    names = {"describe": _describer(), "index": index, "Tensor": torch.Tensor, "c10d": sys.modules[C10D]}
    exact, tolerant = (eval(f"lambda {parameters}{rest}: {key}", names) for rest in ("", ", *_, **__"))
    return exact, tolerant
