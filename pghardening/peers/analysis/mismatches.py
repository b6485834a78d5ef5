"""Decides whether the calls of several ranks at one position match."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ...core import text
from ..records.calls import CallRecord
from . import skipped_modules

SAME_CALLS = (
    "make every rank of the group make the same calls in the same order. Look for a call under `if rank == ...`, "
    "or for a loop that is longer on some ranks."
)
_SAME_SHAPE = "give every rank the same shape, for example by padding or dropping the last batch."
_SAME_LENGTH = "give every rank the same shape: pad the dimension that differs to the greatest length on any rank."
_SAME_DTYPE = "give the tensor the same dtype on every rank."
_SAME_GROUPS = (
    "call new_group on every rank for every group, members or not, with the same ranks and in the same order."
)


class Difference(NamedTuple):
    what: str
    fix: str
    is_certain: bool = True
    is_the_cause: bool = False  # so the ranks' paths have nothing to add


_OTHER_CALLS = Difference("they are in different calls", SAME_CALLS)


def differ(records: Sequence[CallRecord], field: str) -> bool:
    """Returns whether that field of their descriptions differs, among the records in which it is not None."""
    values = [getattr(record.what, field) for record in records]
    return len({repr(value) for value in values if value is not None}) > 1


def judge(records: Sequence[CallRecord], members: Sequence[int], backend: str) -> Difference | None:
    if len(records) < 2:
        return None
    return _judge_the_labels(records) or _judge_the_calls(records, members, backend)


def _judge_the_labels(records: Sequence[CallRecord]) -> Difference | None:
    """Ranks may name a module differently, or shard their modules in another order. Both at once is no accident."""
    modules = {each.rank: each.what.module for each in records if each.what.module}
    names = {each.name for each in modules.values()}
    numbers = {each.number for each in modules.values()}
    if len(names) > 1 and len(numbers) > 1:
        return Difference(*skipped_modules.explain(modules), is_the_cause=True)
    if differ(records, "label"):
        return Difference("the calls are for different things", SAME_CALLS)
    return None


def _judge_the_calls(records: Sequence[CallRecord], members: Sequence[int], backend: str) -> Difference | None:
    if differ(records, "family"):
        return _OTHER_CALLS
    if records[0].what.family == "new_group":
        return _judge_the_groups(records)
    if differ(records, "root"):
        return Difference("they name different roots", "pass the same `src` or `dst`, a global rank, on every rank.")
    if differ(records, "op"):
        return Difference("they use different reduce ops", "pass the same `op` on every rank.")
    with_tensors = [record for record in records if record.what.bytes is not None]
    if len(with_tensors) < 2:
        return None
    return _judge_the_objects(with_tensors) or _judge_the_tensors(with_tensors, members, backend)


def identity(difference: Difference, records: Sequence[CallRecord]) -> str:
    """Returns a value that is equal for repeats of a difference, so that they draw only one warning."""
    return f"{difference.what} {sorted({record.site for record in records})}"


def _is_source(record: CallRecord) -> bool:
    return record.what.sends or record.what.root == record.rank


def _judge_the_objects(records: Sequence[CallRecord]) -> Difference | None:
    meets_a_tensor = len({record.what.objects is None for record in records}) > 1
    if meets_a_tensor and (differ(records, "dtype") or differ(records, "bytes")):
        return _OTHER_CALLS
    if not differ(records, "objects"):
        return None
    source = next(filter(_is_source, records), records[0])
    other = next(record for record in records if record.what.objects != source.what.objects)
    given = source.what.objects or 0
    first = f"sends {text.count(given, 'object')}" if _is_source(source) else f"has {text.count(given, 'slot')}"
    second = f"has {text.count(other.what.objects or 0, 'slot')}"
    what = f"rank {source.rank} {first}, rank {other.rank} {second}"
    return Difference(what, "give every rank a list of the same length.")


def _judge_the_tensors(records: Sequence[CallRecord], members: Sequence[int], backend: str) -> Difference | None:
    if differ(records, "sparse"):
        return Difference("some tensors are sparse and some dense", "use one layout on every rank.")
    if records[0].what.family == "all_to_all":
        sizes = _judge_the_splits(records, members)
        is_same_size = sizes is None
    else:
        sizes = _judge_the_sizes(records, members, backend)
        is_same_size = not differ(records, "bytes")
    dtypes = None
    if differ(records, "dtype"):
        # A call that only moves data may read the same bytes as another dtype on purpose, even in a larger buffer.
        is_certain = records[0].what.is_reduction or not is_same_size
        if sizes and not sizes.is_certain:
            is_certain = False
        dtypes = Difference("their dtypes differ", _SAME_DTYPE, is_certain)
    differences = [each for each in (dtypes, sizes, _judge_the_layouts(records)) if each]
    return max(differences, key=lambda difference: difference.is_certain, default=None)


def _judge_the_sizes(records: Sequence[CallRecord], members: Sequence[int], backend: str) -> Difference | None:
    if not differ(records, "bytes") and not differ(records, "parts"):
        return None
    family = records[0].what.family
    if _may_have_room(family, backend) and not _overflows(records, members):
        return Difference("a receiver's buffer is larger than the data, so its end is not written", _SAME_SHAPE, False)
    if family == "message":
        return Difference("the recv buffer does not fit what is sent", "receive into a tensor of the sender's size.")
    if _is_only_a_later_dimension(records):
        return Difference("their sizes differ, and not in the first dimension", _SAME_LENGTH)
    return Difference("their sizes differ", _SAME_SHAPE)


def _is_only_a_later_dimension(records: Sequence[CallRecord]) -> bool:
    shapes = [each.what.shape or [] for each in records]
    if any(len(shape) < 2 or len(shape) != len(shapes[0]) for shape in shapes):
        return False
    return differ(records, "shape") and len({shape[0] for shape in shapes}) == 1


def _may_have_room(family: str, backend: str) -> bool:
    """NCCL needs the sender's exact count. Gloo and MPI leave the rest of a buffer alone."""
    if family == "message":
        return backend != "nccl"
    return backend == "gloo" and family in ("broadcast", "scatter")


def _overflows(records: Sequence[CallRecord], members: Sequence[int]) -> bool:
    """Returns whether a buffer is too small for what arrives, on which Gloo aborts."""
    sizes = {each.rank: each.what.bytes or 0 for each in records}
    sent = max((sizes[each.rank] for each in records if _is_source(each)), default=0)
    if min(sizes.values()) < sent:
        return True
    root = records[0].what.root
    if records[0].what.family != "broadcast" or root is None:
        return False
    # Gloo's broadcast runs down a binomial tree, in which each rank passes on its whole buffer.
    indices = {rank: index for index, rank in enumerate(members)}
    by_node = {(indices[rank] - indices[root]) % len(members): size for rank, size in sizes.items()}
    return any(size < by_node.get(_parent(node), 0) for node, size in by_node.items() if node)


def _parent(node: int) -> int:
    return node - (1 << (node.bit_length() - 1))


def _judge_the_splits(records: Sequence[CallRecord], members: Sequence[int]) -> Difference | None:
    indices = {rank: index for index, rank in enumerate(members)}
    complete = [record for record in records if record.sent and record.expected]
    for sender in complete:
        for receiver in complete:
            sent = sender.sent[indices[receiver.rank]]
            expected = receiver.expected[indices[sender.rank]]
            if sent * sender.what.width != expected * receiver.what.width:
                return Difference(
                    f"rank {sender.rank} sends {text.count(sent, 'element')} to rank {receiver.rank}, "
                    f"which expects {expected}",
                    "exchange the split sizes first, so that each rank expects what the others send to it.",
                )
    return None


def _judge_the_layouts(records: Sequence[CallRecord]) -> Difference | None:
    if not differ(records, "order"):
        return None
    return Difference(
        "their memory layouts differ, so elements would be paired wrongly",
        "call .contiguous() on every rank, or give all the same memory format.",
        is_certain=not differ(records, "shape"),
    )


def may_be_different_groups(first: CallRecord, second: CallRecord) -> bool:
    if first.what.members == second.what.members:
        return False
    return any(len(text.unpack(each.what.members)) > 1 for each in (first, second))


def _judge_the_groups(records: Sequence[CallRecord]) -> Difference | None:
    callers: dict[tuple[tuple[int, ...], ...], set[int]] = {}  # by the members that they list
    for record in records:
        packed = tuple(map(tuple, record.what.members))
        callers.setdefault(packed, set()).add(record.rank)
    heard = {record.rank for record in records}
    real_groups = 0
    for packed, ranks in callers.items():
        listed = set(text.unpack(packed))
        if listed.isdisjoint(ranks):  # what a rank passes for a group that it is not in has no effect
            continue
        if (listed & heard) - ranks:
            return Difference("they list different members, or make their groups in another order", _SAME_GROUPS)
        if len(listed) > 1:
            real_groups += 1
    if real_groups < 2:
        return None
    what = "they make different groups under one name, which can connect the wrong ranks"
    return Difference(what, _SAME_GROUPS, is_certain=False)
