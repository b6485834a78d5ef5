"""Reads a call's arguments, above all to a hashable key of metadata.

The readers are lambdas with upstream's parameters, since Signature.bind alone would cost more than all the rest.
Their source is made of the names in the table, and of nothing else.
"""

from __future__ import annotations

import sys
from operator import index
from typing import Any, Callable, Hashable, Tuple

from ..upstream import C10D, torch
from . import groups
from .table import Spec

Reader = Callable[..., Tuple[Any, ...]]
_ANY_MORE = ", *_, **__"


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


def key_reader(spec: Spec, takes_more: bool) -> Reader:
    """The group comes first in the key. Taking arguments that the table doesn't list makes a reader slower."""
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
    names = {"describe": _describer(), "index": index, "Tensor": torch.Tensor, "c10d": sys.modules[C10D]}
    return _reader(spec, _ANY_MORE if takes_more else "", key, names)


def operand_reader(spec: Spec) -> Reader:
    """Returns what the call reads, what it writes, and its Splits if it has any."""
    # len() rejects an iterator, which we must not use up. index() copies a size out of a tensor that may change.
    side = "{0}.shape[0], () if {1} is None or not len({1}) else tuple(map(index, {1}))"
    sides = ", ".join(side.format(name, f"{name}_split_sizes") for name in ("input", "output"))
    result = f"({spec.reads or None}, {spec.writes or None}, {f'({sides})' if spec.has_splits else None})"
    return _reader(spec, _ANY_MORE, result, {"index": index})


def _reader(spec: Spec, more: str, result: str, names: dict[str, Any]) -> Reader:
    parameters = ", ".join(f"{name}=None" for name in spec.parameters)
    reader: Reader = eval(f"lambda {parameters}{more}: {result}", names)
    return reader
