"""Reads a call's arguments, above all to a hashable key of metadata.

The readers are lambdas with upstream's parameters, since Signature.bind alone would cost more than all the rest.
Their source is made of the names in the table, and of nothing else.
"""

from __future__ import annotations

import sys
from operator import index
from typing import Any, Callable, Hashable, Tuple

from ..core.upstream import C10D, torch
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


def key_reader(spec: Spec) -> Reader:
    return _reader(spec, _ANY_MORE, _key(spec))


def operand_reader(spec: Spec) -> Reader:
    return _reader(spec, _ANY_MORE, _operands(spec))


def quick_reader(spec: Spec) -> Reader:
    """The key, and for a call with parts its operands too. Taking only the table's arguments makes it quicker."""
    return _reader(spec, "", f"({_key(spec)}), {_operands(spec)}" if spec.has_parts else _key(spec))


def _key(spec: Spec) -> str:
    """The group comes first."""
    options = [f"c10d.{groups.default_path()} if group is None else group"]
    options += [name for name in ("async_op", "op", "tag") if name in spec.parameters]
    peers = [name for name in (spec.peer, f"group_{spec.peer}") if name in spec.parameters]
    options += [f"{name} if {name} is None else index({name})" for name in peers]
    tensors = [] if spec.carries_objects else [name for name in dict.fromkeys((spec.reads, spec.writes)) if name]
    key = f"({', '.join([*options, *(f'describe({name})' for name in tensors)])},)"
    if not tensors:
        return key
    # Spelled out for the usual case. Splits can be new on every call, so their rows are left out.
    shape = "{0}.shape[1:]" if spec.has_splits else "{0}.shape"
    device = "{0}.is_cpu or {0}.device" if hasattr(torch.Tensor, "is_cpu") else "{0}.device"
    facts = map(f"{{0}}.dtype, {shape}, {device}".format, tensors)
    tests = map("type({0}) is Tensor and {0}.is_contiguous()".format, tensors)
    return f"({', '.join([*options, *facts])}) if {' and '.join(tests)} else {key}"


def _operands(spec: Spec) -> str:
    """What the call reads, what it writes, and its Splits if it has any."""
    # len() rejects an iterator, which we must not use up. index() copies a size out of a tensor that may change.
    sizes = "(*{1},) if type({1}) is list and type(sum({1})) is int else tuple(map(index, {1})) if len({1}) else ()"
    side = "{0}.shape[0], () if {1} is None else " + sizes
    sides = ", ".join(side.format(name, f"{name}_split_sizes") for name in ("input", "output"))
    return f"{spec.reads or None}, {spec.writes or None}, {f'({sides})' if spec.has_splits else None}"


def _reader(spec: Spec, more: str, result: str) -> Reader:
    parameters = ", ".join(f"{name}=None" for name in spec.parameters)
    names = {"describe": _describer(), "index": index, "Tensor": torch.Tensor, "c10d": sys.modules[C10D]}
    reader: Reader = eval(f"lambda {parameters}{more}: ({result})", names)
    return reader
