"""One distinct call to torch.distributed, as metadata: calls that differ only in contents share one."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from .. import callsite
from ..guards import Step
from .groups import Group
from .table import Spec
from .views import View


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


def _operand(name: str, described: Any) -> Operand:
    if not described:
        return Operand(name, [], False)
    if described[0] is not list:
        return Operand(name, [View._make(described)], False)
    return Operand(name, [view for each in described[1:] for view in _operand(name, each).views], True)


def tensors_in(argument: Any) -> list[Any]:
    """The tensors of an argument, in the order of its operand's views."""
    if isinstance(argument, (list, tuple)):
        return [tensor for each in argument for tensor in tensors_in(each)]
    return [] if argument is None else [argument]


class Call:
    def __init__(self, spec: Spec, group: Group, key: tuple[Any, ...], outer: Outer | None) -> None:
        _, is_async, op, peer, group_peer, tag, source, target, self.send_splits, self.receive_splits = key
        self.spec, self.kind, self.group, self.outer = spec, spec.kind, group, outer
        self.name = outer.name if outer else spec.name
        self.is_async = bool(is_async) or spec.always_async
        self.op = "" if "op" not in spec.parameters else "SUM" if op is None else _op_name(op)
        self.tag = tag or 0
        self.steps: list[Step] = []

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

    def shares(self, only: int | None = None) -> tuple[list[int], list[int]]:
        """For an all-to-all: the elements sent to each member, and expected from each; or for `only` one."""
        indices = range(self.group.size) if only is None else [only]
        sent, expected = (
            _shares(operand, splits, self.group.size, indices)
            for operand, splits in ((self.input, self.send_splits), (self.output, self.receive_splits))
        )
        return sent, expected

    @property
    def where(self) -> str:
        return f"{self.name} on rank {self.group.rank} ({callsite.user_line()})"


def _shares(operand: Operand, splits: Sequence[int] | None, size: int, indices: Sequence[int]) -> list[int]:
    """Empty where the arguments don't hold a share for each rank."""
    views = operand.views
    if operand.is_list:
        return [views[each].numel for each in indices] if len(views) == size else []
    if not views or not views[0].shape or (splits and len(splits) != size):
        return []
    row = views[0].shape[1:].numel()
    return [splits[each] * row if splits else views[0].numel // size for each in indices]


def _op_name(op: Any) -> str:
    """'SUM', from ReduceOp.SUM or from an instance of ReduceOp."""
    return str(getattr(op, "op", op)).rpartition(".")[2].partition(":")[0]
