"""Decides whether the calls of several ranks at one position match, and words the difference if they don't."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ...core import text
from .channel import Channel
from .records import CallRecord


class Difference(NamedTuple):
    what: str
    fix: str
    is_certain: bool = True


_SAME_SHAPE = "give every rank the same shape, for example by padding or dropping the last batch."
_SAME_DTYPE = "give the tensor the same dtype on every rank."
_SAME_CALLS = (
    "make every rank of the group make the same calls in the same order. Look for a call under `if rank == ...`, "
    "or for a loop that is longer on some ranks."
)


def _differ(records: Sequence[CallRecord], field: str) -> bool:
    """Returns whether the field differs among the records in which it is not None."""
    return len({repr(getattr(record.what, field)) for record in records} - {"None"}) > 1


def judge(records: Sequence[CallRecord], channel: Channel) -> Difference | None:
    members, backend = channel.members, channel.backend
    if _differ(records, "label"):
        return Difference("the calls are for different things", _SAME_CALLS)
    if _differ(records, "family"):
        return Difference("they are in different calls", _SAME_CALLS)
    family = records[0].what.family
    if family == "new_group":
        return _judge_groups(records)
    if _differ(records, "root"):
        return Difference("they name different roots", "pass the same `src` or `dst`, a global rank, on every rank.")
    if _differ(records, "op"):
        return Difference("they use different reduce ops", "pass the same `op` on every rank.")
    sized = [record for record in records if record.what.bytes is not None]
    if len(sized) < 2:
        return None
    is_mixed = len({record.what.objects is None for record in sized}) > 1
    if is_mixed and (_differ(sized, "dtype") or _differ(sized, "bytes")):
        return Difference("they are in different calls", _SAME_CALLS)
    if _differ(sized, "objects"):
        return _judge_object_counts(sized)
    if _differ(sized, "sparse"):
        return Difference("some tensors are sparse and some dense", "use one layout on every rank.")
    dtypes = None
    if _differ(sized, "dtype"):
        # A call that only moves data may read the same bytes as another dtype on purpose.
        is_same_size = not (_judge_splits(sized, members) if family == "all_to_all" else _differ(sized, "bytes"))
        dtypes = Difference("their dtypes differ", _SAME_DTYPE, sized[0].what.is_reduction or not is_same_size)
    sizes = _judge_splits(sized, members) if family == "all_to_all" else _judge_sizes(sized, members, backend)
    if dtypes and sizes and not sizes.is_certain:  # for example, raw bytes received into a larger buffer
        dtypes = dtypes._replace(is_certain=False)
    differences = [each for each in (dtypes, sizes, _judge_order(sized)) if each]
    return max(differences, key=lambda difference: difference.is_certain, default=None)


def may_be_different_groups(first: CallRecord, second: CallRecord) -> bool:
    return bool(first.what.members != second.what.members) and any(
        len(text.unpack(each.what.members)) > 1 for each in (first, second)
    )


def _is_source(record: CallRecord) -> bool:
    return record.what.sends or record.what.root == record.rank


def _judge_object_counts(records: Sequence[CallRecord]) -> Difference:
    source = next((record for record in records if _is_source(record)), records[0])
    other = next(record for record in records if record.what.objects != source.what.objects)
    given, wanted = source.what.objects or 0, other.what.objects or 0
    first = f"sends {text.count(given, 'object')}" if _is_source(source) else f"has {text.count(given, 'slot')}"
    return Difference(
        f"rank {source.rank} {first}, rank {other.rank} has {text.count(wanted, 'slot')}",
        "give every rank a list of the same length.",
    )


def _judge_sizes(records: Sequence[CallRecord], members: Sequence[int], backend: str) -> Difference | None:
    if not _differ(records, "bytes") and not _differ(records, "parts"):
        return None
    family = records[0].what.family
    # NCCL needs the sender's exact count. Gloo and MPI leave the rest of a buffer alone.
    may_have_room = (family == "message" and backend != "nccl") or (
        backend == "gloo" and family in ("broadcast", "scatter")
    )
    if may_have_room and not _overflows(records, members):
        return Difference("a receiver's buffer is larger than the data, so its end is not written", _SAME_SHAPE, False)
    if family == "message":
        return Difference("the recv buffer does not fit what is sent", "receive into a tensor of the sender's size.")
    return Difference("their sizes differ", _SAME_SHAPE)


def _overflows(records: Sequence[CallRecord], members: Sequence[int]) -> bool:
    """Returns whether a buffer is too small for what arrives, on which Gloo aborts. A larger one is partly filled."""
    sent, root = max((each.what.bytes or 0 for each in records if _is_source(each)), default=0), records[0].what.root
    if any((record.what.bytes or 0) < sent for record in records):
        return True
    if records[0].what.family != "broadcast" or root is None:
        return False
    # Gloo's broadcast runs down a binomial tree, in which each rank passes on its whole buffer.
    indices = {rank: index for index, rank in enumerate(members)}
    sizes = {(indices[each.rank] - indices[root]) % len(members): each.what.bytes or 0 for each in records}
    return any(size < sizes.get(node - (1 << node.bit_length() - 1), 0) for node, size in sizes.items() if node)


def _judge_splits(records: Sequence[CallRecord], members: Sequence[int]) -> Difference | None:
    indices = {rank: index for index, rank in enumerate(members)}
    complete = [record for record in records if record.what.sent and record.what.expected]
    for sender in complete:
        for receiver in complete:
            sent, expected = (sender.what.sent[indices[receiver.rank]], receiver.what.expected[indices[sender.rank]])
            if sent * sender.what.width != expected * receiver.what.width:
                return Difference(
                    f"rank {sender.rank} sends {text.count(sent, 'element')} to rank {receiver.rank}, "
                    f"which expects {expected}",
                    "exchange the split sizes first, so that each rank expects what the others send to it.",
                )
    return None


def _judge_order(records: Sequence[CallRecord]) -> Difference | None:
    if not _differ(records, "order"):
        return None
    return Difference(
        "their memory layouts differ, so elements would be paired wrongly",
        "call .contiguous() on every rank, or give all the same memory format.",
        is_certain=not _differ(records, "shape"),
    )


def _judge_groups(records: Sequence[CallRecord]) -> Difference | None:
    callers: dict[Any, set[int]] = {}
    for record in records:
        callers.setdefault(tuple(map(tuple, record.what.members)), set()).add(record.rank)
    fix = "call new_group on every rank for every group, members or not, with the same ranks and in the same order."
    heard, joined = {record.rank for record in records}, 0
    for packed, ranks in callers.items():
        listed = set(text.unpack(packed))
        if listed & ranks:  # what a rank passes for a group that it is not in has no effect
            if (listed & heard) - ranks:
                return Difference("they list different members, or make their groups in another order", fix)
            joined += len(listed) > 1
    return (
        Difference("they make different groups under one name, which can connect the wrong ranks", fix, False)
        if joined > 1
        else None
    )


def fix(difference: Difference, records: Sequence[CallRecord]) -> str:
    own = next((each.what.label_fix for each in records if each.what.label_fix), "")
    if own:
        return own
    # These calls don't carry the batch's tensors, so the usual advice would mislead.
    if any(each.site.endswith("in backward()") for each in records):
        return (
            "let every rank run the same backward passes, through the same parameters. Look for a batch or a backward "
            "pass that only some ranks skip."
        )
    # Calls that come from different lines may never have been meant for each other.
    is_symmetric = records[0].what.family not in ("message", "new_group") and records[0].what.root is None
    if difference.fix != _SAME_CALLS and is_symmetric and len({each.site for each in records} - {""}) > 1:
        return f"{_SAME_CALLS} If these lines do belong together, {difference.fix}"
    return difference.fix


def doubt(difference: Difference, records: Sequence[CallRecord]) -> str:
    """Returns an identity that is equal for repeats of a difference, so that they draw only one warning."""
    return f"{difference.what} {sorted({record.site for record in records})}"


def parties(values: Mapping[int, object]) -> dict[str, list[int]]:
    """Returns the ranks that have each value, the largest set first."""
    found: dict[str, list[int]] = {}
    for rank, value in sorted(values.items()):
        found.setdefault(str(value), []).append(rank)
    return dict(sorted(found.items(), key=lambda party: -len(party[1])))


def minority(values: Mapping[int, object], most: int = 64) -> list[int]:
    """Returns the ranks whose value differs from the majority's, or no ranks if there is no majority."""
    usual, *others = parties(values).values()
    return sorted(rank for party in others for rank in party)[:most] if 2 * len(usual) > len(values) else []


def table(records: Sequence[CallRecord]) -> list[str]:
    """Returns one line for each set of ranks that describe their call alike."""
    show_call = _differ(records, "call")
    rows: dict[tuple[str, ...], list[CallRecord]] = {}
    for record in sorted(records, key=lambda each: each.rank):
        rows.setdefault((record.what.call if show_call else "", record.what.text, record.note), []).append(record)
    shown = sorted(rows.items(), key=lambda row: -len(row[1]))
    labels = [text.ranks(record.rank for record in same) for _, same in shown]
    lines = []
    for label, ((call, facts, note), same) in zip(labels, shown):
        sites = " ".join(sorted({record.site for record in same if record.site})[:2])
        parts = label.ljust(max(map(len, labels[:6]))), f"{call} {facts}".strip(), sites, note
        lines.append("  " + "  ".join(filter(None, parts)))
    return text.capped(lines, 6, "variants")
