"""Puts a difference between calls into words."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from ...core import text
from ...core.finding import Finding
from ...core.parties import minority
from ..records.calls import CallRecord
from ..records.outcomes import MISMATCH
from . import fork_causes
from .fork_causes import SAME_PASSES, Cause
from .forks import Fork
from .mismatches import SAME_CALLS, Difference, differ, identity

_MOST_ROWS = 6
_MOST_SUSPECTS = 64


class _Row(NamedTuple):
    call: str
    arguments: str
    note: str


def names_of_the_calls(records: Sequence[CallRecord]) -> str:
    names = [each.what.call for each in sorted(records, key=lambda each: each.rank)]
    return " and ".join(dict.fromkeys(names))


def finding(title: str, difference: Difference, records: Sequence[CallRecord], fork: Fork) -> Finding:
    cause = fork_causes.of_calls(fork) if _may_paths_tell(difference, records) else None
    headline = cause.headline if cause else difference.what
    paths = [] if difference.is_the_cause else fork.lines()
    fix = _fix_of(cause, difference) if cause else _fix(difference, records, fork)
    if _may_paths_tell(difference, records):
        fix = fork_causes.with_advice(fix, fork)
    suspects = cause.suspects if cause else minority({each.rank: each.what.text for each in records})
    return Finding(
        problem="\n".join([f"ranks disagree on {title}: {headline}", *_table(records), *paths]),
        fix=fix,
        kind="mismatch",
        topic=MISMATCH,
        identity=identity(difference, records),
        ranks=text.runs(sorted(each.rank for each in records)),
        suspects=suspects[:_MOST_SUSPECTS],
    )


def _may_paths_tell(difference: Difference, records: Sequence[CallRecord]) -> bool:
    """A sender's path rightly differs from a receiver's, and so may those of calls that can work together."""
    if difference.is_the_cause or not difference.is_certain:
        return False
    if all(each.what.label for each in records):
        return False
    if any(each.what.label_fix and not each.what.module for each in records):
        return False
    return records[0].what.family not in ("message", "new_group")


def without_details(ranks: list[int], calls: int, label: str, channel: str) -> Finding:
    return Finding(
        problem=f"{text.ranks(ranks)} seem to disagree on one of the first {calls} calls of {label}, of which the "
        "details are no longer known",
        fix="rerun with PGHARDENING=strict, which stops that call and names its line.",
        kind="mismatch",
        topic=MISMATCH,
        identity=channel,
        ranks=text.runs(ranks),
    )


def _fix_of(cause: Cause, difference: Difference) -> str:
    if cause.may_belong_together and difference.fix != SAME_CALLS:
        return f"{cause.fix} If these calls do belong together, {difference.fix}"
    return cause.fix


def _fix(difference: Difference, records: Sequence[CallRecord], fork: Fork) -> str:
    if difference.is_the_cause:
        return difference.fix
    fullest_advice = max((each.what.label_fix for each in records), key=len)
    if fullest_advice:
        return fullest_advice
    # These calls don't carry the batch's tensors, so the usual advice would mislead.
    if any(each.site.endswith("in backward()") for each in records):
        return SAME_PASSES
    if difference.fix == SAME_CALLS or _do_paths_belong_together(records, fork):
        return difference.fix
    return f"{SAME_CALLS} If these calls do belong together, {difference.fix}"


def _do_paths_belong_together(records: Sequence[CallRecord], fork: Fork) -> bool:
    what = records[0].what
    if what.family in ("message", "new_group"):
        return True
    if len(fork.sides) < 2:
        return len({each.site for each in records}) == 1
    return fork.are_paths_equal or (what.root is not None and fork.is_only_in_spelling())


def _table(records: Sequence[CallRecord]) -> list[str]:
    """Returns one line for each set of ranks that describe their call alike."""
    shows_the_call = differ(records, "call")
    rows: dict[_Row, list[CallRecord]] = {}
    for record in sorted(records, key=lambda each: each.rank):
        row = _Row(record.what.call if shows_the_call else "", record.what.text, record.note)
        rows.setdefault(row, []).append(record)
    ordered = sorted(rows, key=lambda row: -len(rows[row]))
    labels = [text.ranks(each.rank for each in rows[row]) for row in ordered]
    width = max(map(len, labels[:_MOST_ROWS]))
    lines = []
    for label, row in zip(labels, ordered):
        sites = sorted({each.site for each in rows[row] if each.site})
        call = f"{row.call} {row.arguments}".strip()
        lines.append("  " + text.columns(label.ljust(width), call, " ".join(sites[:2]), row.note))
    return text.capped(lines, _MOST_ROWS, "variants")
