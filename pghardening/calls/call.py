"""One distinct call to torch.distributed, as metadata: calls that differ only in contents share one."""

from __future__ import annotations

from operator import index
from typing import Any, NamedTuple

from .. import callsite
from ..guards import Launch, Step
from ..upstream import torch
from .groups import Group
from .table import Spec
from .views import View, packed_strides


class Operand(NamedTuple):
    """An argument that holds a tensor, or a list of them."""

    name: str
    views: list[View]
    is_list: bool

    def label(self, index: int) -> str:
        return f"{self.name}[{index}]" if self.is_list else self.name


class Outer(NamedTuple):
    """The call that the user made, for the calls that upstream makes inside it."""

    name: str
    stage: int  # in an object call, 0 is the exchange of sizes


class Splits(NamedTuple):
    """The sizes of one all_to_all_single, which a Call leaves out."""

    input_rows: int
    sent: tuple[int, ...]
    output_rows: int
    expected: tuple[int, ...]


def read_splits(
    output: Any = None,
    input: Any = None,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
    *_: Any,
    **__: Any,
) -> Splits | None:
    """Takes upstream's arguments. None for those that upstream will reject by itself."""
    try:
        sent = () if input_split_sizes is None else tuple(map(index, input_split_sizes))
        expected = () if output_split_sizes is None else tuple(map(index, output_split_sizes))
        return tuple.__new__(Splits, (input.shape[0], sent, output.shape[0], expected))
    except (TypeError, IndexError, AttributeError):
        return None


def _operand(name: str, described: Any) -> Operand:
    if not described:
        return Operand(name, [], False)
    if described[0] is list:
        return Operand(name, [view for each in described[1:] for view in _operand(name, each).views], True)
    dtype, shape, strides, device = described
    device = torch.device("cpu") if device is True else device
    if strides is ...:
        shape = type(shape)((2, *shape))  # any number of rows above one has the same layout
    return Operand(
        name,
        [View(dtype, shape, packed_strides(shape) if strides in (True, ...) else strides, device)],
        False,
    )


def tensors_in(argument: Any) -> list[Any]:
    """The tensors of an argument, in the order of its operand's views."""
    if isinstance(argument, (list, tuple)):
        return [tensor for each in argument for tensor in tensors_in(each)]
    return [] if argument is None else [argument]


class Call:
    def __init__(self, spec: Spec, group: Group, key: tuple[Any, ...], outer: Outer | None) -> None:
        _, is_async, op, peer, group_peer, tag, source, target = key
        target = source if spec.reads == spec.writes else target
        self.spec, self.kind, self.group, self.outer = spec, spec.kind, group, outer
        self.name = outer.name if outer else spec.name
        self.is_async = bool(is_async) or spec.always_async
        self.op = "" if "op" not in spec.parameters else "SUM" if op is None else _op_name(op)
        self.tag = tag or 0
        self.steps: list[Step] = []
        self.launch: Launch | None = None  # calls upstream, after the steps; set by the cross-rank patches

        # As the caller gave them. Calls that have a root take rank 0 if it is left out.
        self.given_peer, self.given_group_peer = peer, group_peer
        if peer is None and group_peer is None and spec.peer and not spec.is_p2p:
            self.given_peer = peer = 0
        # As a global rank; None for any source, and for a rank that is not in the group.
        self.peer: int | None = None
        if peer is None and group_peer in range(group.size):
            self.peer = group.members[group_peer]
        elif peer is not None and peer in group.members:
            self.peer = peer
        self.is_root = self.peer == group.rank and not spec.is_p2p

        # What this rank reads and writes: a root's list means nothing elsewhere.
        reads = spec.peer != "src" or self.is_root
        writes = self.is_root if spec.peer == "dst" else not (self.is_root and spec.reads == spec.writes)
        self.input = _operand(spec.reads, source if reads else None)
        self.output = _operand(spec.writes, target if writes else None)
        self.views = self.input.views + self.output.views
        if self.views:
            self.backend = group.backends.get(self.views[0].device.type, "")
        else:
            names = set(group.backends.values())
            self.backend = names.pop() if len(names) == 1 else ""

    def shares(self, splits: Splits | None) -> tuple[list[int], list[int]]:
        """For an all-to-all: the elements sent to each member, and expected from each. Empty if malformed."""
        size = self.group.size
        if not splits:
            sent, expected = ([view.numel for view in each.views] for each in (self.input, self.output))
        else:
            sent_row, expected_row = (view.shape[1:].numel() for view in self.views)
            sent = [rows * sent_row for rows in splits.sent] or [splits.input_rows * sent_row // size] * size
            expected = [rows * expected_row for rows in splits.expected] or [
                splits.output_rows * expected_row // size
            ] * size
        return (sent, expected) if len(sent) == len(expected) == size else ([], [])

    @property
    def where(self) -> str:
        return f"{self.name} on rank {self.group.rank} ({callsite.user_line()})"


def _op_name(op: Any) -> str:
    """'SUM', from ReduceOp.SUM or from an instance of ReduceOp."""
    return str(getattr(op, "op", op)).rpartition(".")[2].partition(":")[0]
