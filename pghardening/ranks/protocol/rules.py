"""Judges the records of several ranks for one position."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple, Sequence

from ...core import text
from .actions import Message


class Finding(NamedTuple):
    what: str
    fix: str
    is_certain: bool = True


_SAME_SHAPE = "give every rank the same shape, for example by padding or dropping the last batch."
_SAME_DTYPE = "give the tensor the same dtype on every rank."
_SAME_CALLS = (
    "make every rank of the group make the same calls in the same order. Look for a call under `if rank == ...`, "
    "or for a loop that is longer on some ranks."
)


def _differ(records: Sequence[Message], field: str) -> bool:
    return len({repr(record[field]) for record in records if field in record}) > 1


def judge(records: Sequence[Message], members: Sequence[int], backend: str) -> Finding | None:
    if _differ(records, "label"):
        return Finding("the calls are for different things", _SAME_CALLS)
    if _differ(records, "family"):
        return Finding("they are in different calls", _SAME_CALLS)
    family = records[0]["family"]
    if family == "new_group":
        return _judge_groups(records)
    if _differ(records, "root"):
        return Finding("they name different roots", "pass the same `src` or `dst`, a global rank, on every rank.")
    if _differ(records, "known_op"):
        return Finding("they use different reduce ops", "pass the same `op` on every rank.")
    sized = [record for record in records if "bytes" in record]
    if len(sized) < 2:
        return None
    is_mixed = len({"objects" in record for record in sized}) > 1
    if is_mixed and (_differ(sized, "dtype") or _differ(sized, "bytes")):
        return Finding("they are in different calls", _SAME_CALLS)
    if _differ(sized, "objects"):
        return _judge_object_counts(sized)
    if _differ(sized, "sparse"):
        return Finding("some tensors are sparse and some dense", "use one layout on every rank.")
    dtypes = None
    if _differ(sized, "dtype"):
        # Where data only moves, reading the same bytes as another dtype can be meant.
        is_same_size = not (_judge_splits(sized, members) if family == "all_to_all" else _differ(sized, "bytes"))
        dtypes = Finding("their dtypes differ", _SAME_DTYPE, "op" in sized[0] or not is_same_size)
    sizes = _judge_splits(sized, members) if family == "all_to_all" else _judge_sizes(sized, members, backend)
    if dtypes and sizes and not sizes.is_certain:  # such as bytes received into a roomy buffer
        dtypes = dtypes._replace(is_certain=False)
    findings = [each for each in (dtypes, sizes, _judge_order(sized)) if each]
    return max(findings, key=lambda finding: finding.is_certain, default=None)


def may_be_different_groups(first: Message, second: Message) -> bool:
    return bool(first["members"] != second["members"]) and any(
        len(text.unpack(each["members"])) > 1 for each in (first, second)
    )


def _is_source(record: Message) -> bool:
    return bool(record.get("sends") or record.get("root") == record["rank"])


def _judge_object_counts(records: Sequence[Message]) -> Finding:
    source = next((record for record in records if _is_source(record)), records[0])
    other = next(record for record in records if record["objects"] != source["objects"])
    first = (
        f"sends {text.count(source['objects'], 'object')}"
        if _is_source(source)
        else f"has {text.count(source['objects'], 'slot')}"
    )
    return Finding(
        f"rank {source['rank']} {first}, rank {other['rank']} has {text.count(other['objects'], 'slot')}",
        "give every rank a list of the same length.",
    )


def _judge_sizes(records: Sequence[Message], members: Sequence[int], backend: str) -> Finding | None:
    if not _differ(records, "bytes") and not _differ(records, "parts"):
        return None
    family = records[0]["family"]
    may_have_room = family == "message" or (backend == "gloo" and family in ("broadcast", "scatter"))
    if may_have_room and not _overflows(records, members):
        return Finding("a receiver's buffer is larger than the data, so its end is not written", _SAME_SHAPE, False)
    if family == "message":
        return Finding("the recv buffer does not fit what is sent", "receive into a tensor of the sender's size.")
    return Finding("their sizes differ", _SAME_SHAPE)


def _overflows(records: Sequence[Message], members: Sequence[int]) -> bool:
    """Gloo aborts where a buffer is smaller than what arrives, and leaves the rest of a larger one alone."""
    sent = max((record["bytes"] for record in records if _is_source(record)), default=0)
    if any(record["bytes"] < sent for record in records):
        return True
    if records[0]["family"] != "broadcast":
        return False
    # It runs down a binomial tree, in which each rank passes on its whole buffer.
    indices = {rank: index for index, rank in enumerate(members)}
    sizes = {(indices[each["rank"]] - indices[each["root"]]) % len(members): each["bytes"] for each in records}
    return any(size < sizes.get(node - (1 << node.bit_length() - 1), 0) for node, size in sizes.items() if node)


def _judge_splits(records: Sequence[Message], members: Sequence[int]) -> Finding | None:
    indices = {rank: index for index, rank in enumerate(members)}
    complete = [record for record in records if record["sent"] and record["expected"]]
    for sender in complete:
        for receiver in complete:
            sent, expected = (
                sender["sent"][indices[receiver["rank"]]],
                receiver["expected"][indices[sender["rank"]]],
            )
            if sent * sender["width"] != expected * receiver["width"]:
                return Finding(
                    f"rank {sender['rank']} sends {text.count(sent, 'element')} to rank {receiver['rank']}, "
                    f"which expects {expected}",
                    "exchange the split sizes first, so that each rank expects what the others send to it.",
                )
    return None


def _judge_order(records: Sequence[Message]) -> Finding | None:
    if not _differ(records, "order"):
        return None
    return Finding(
        "their memory layouts differ, so elements would be paired wrongly",
        "call .contiguous() on every rank, or give all the same memory format.",
        is_certain=not _differ(records, "shape"),
    )


def _judge_groups(records: Sequence[Message]) -> Finding | None:
    callers: dict[Any, set[int]] = {}
    for record in records:
        callers.setdefault(tuple(map(tuple, record["members"])), set()).add(record["rank"])
    fix = "call new_group on every rank for every group, members or not, with the same ranks and in the same order."
    heard, joined = {record["rank"] for record in records}, 0
    for packed, ranks in callers.items():
        listed = set(text.unpack(packed))
        if listed & ranks:  # what a rank passes for a group that it is not in has no effect
            if (listed & heard) - ranks:
                return Finding("they list different members, or make their groups in another order", fix)
            joined += len(listed) > 1
    return (
        Finding("they make different groups under one name, which can connect the wrong ranks", fix, False)
        if joined > 1
        else None
    )


def fix(finding: Finding, records: Sequence[Message]) -> str:
    own = next((each["label_fix"] for each in records if "label_fix" in each), None)
    if own:
        return str(own)
    # Calls that come from different lines may never have been meant for each other.
    is_symmetric = records[0]["family"] not in ("message", "new_group") and "root" not in records[0]
    if finding.fix != _SAME_CALLS and is_symmetric and len({each["site"] for each in records} - {""}) > 1:
        return f"{_SAME_CALLS} If these lines do belong together, {finding.fix}"
    return finding.fix


def doubt(finding: Finding, records: Sequence[Message]) -> str:
    """The same for a repeat of the finding, so that it draws one warning."""
    return f"{finding.what} {sorted({record['site'] for record in records})}"


def minority(records: Sequence[Message], field: str = "text", most: int = 64) -> list[int]:
    """The ranks that differ from most. Nobody, where no majority says which side is wrong."""
    usual, count = Counter(repr(each[field]) for each in records).most_common(1)[0]
    odd = sorted(each["rank"] for each in records if repr(each[field]) != usual)
    return odd[:most] if 2 * count > len(records) else []


def table(records: Sequence[Message]) -> list[str]:
    """One line for each set of ranks that say the same."""
    show_call = _differ(records, "call")
    rows: dict[tuple[str, ...], list[Message]] = {}
    for record in sorted(records, key=lambda each: each["rank"]):
        rows.setdefault((record["call"] if show_call else "", record["text"], record["note"]), []).append(record)
    shown = sorted(rows.items(), key=lambda row: -len(row[1]))
    labels = [text.ranks(record["rank"] for record in same) for _, same in shown]
    lines = []
    for label, ((call, facts, note), same) in zip(labels, shown):
        sites = " ".join(sorted({record["site"] for record in same if record["site"]})[:2])
        parts = label.ljust(max(map(len, labels[:6]))), f"{call} {facts}".strip(), sites, note
        lines.append("  " + "  ".join(filter(None, parts)))
    return text.capped(lines, 6, "variants")
