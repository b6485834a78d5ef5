"""Says where each rank is, for someone who has asked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterable, Sequence

from ...core import text
from ..records.snapshot import ALIVE, DEAD, STOPPED, Snapshot
from . import hang_wording
from .causes import Analysis
from .waits import Wait

MOST_SETS = 12
STATES = "waiting", "moving", "outside any call", "no answer", "left", "unknown"
_FATES = {
    DEAD: "the process is gone",
    STOPPED: "the process is stopped by a signal",
    ALIVE: "the process is alive, and may be in native code that holds its interpreter",
}


@dataclass
class Place:
    """`inspect --json` prints these fields."""

    rank: int
    host: str | None = None
    pid: int | None = None
    last_call: str | None = None
    state: str = "unknown"
    call: str | None = None
    stack: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    idle_seconds: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    findings: dict[str, int] = field(default_factory=dict)


def of(analysis: Analysis, ranks: Iterable[int]) -> list[Place]:
    waits = {rank: wait for wait in reversed(analysis.waits) for rank in wait.ranks}
    return [_place(rank, analysis.snapshots.get(rank), waits.get(rank)) for rank in ranks]


def _place(rank: int, snapshot: Snapshot | None, wait: Wait | None) -> Place:
    if not snapshot:
        return Place(rank)
    status = snapshot.status
    place = Place(rank, status.process.host, status.process.pid, status.last, "no answer")
    if not snapshot.has_answered:
        if status.left:
            place.state = "left"
            place.notes = [status.left]
        elif snapshot.fate in _FATES:
            place.notes = [_FATES[snapshot.fate]]
        return place
    observed = snapshot.observed
    place.state = "moving" if snapshot.is_busy else "outside any call"
    if wait:
        place.state = "waiting"
        place.call = hang_wording.describe(wait)
    place.stack = [observed.place] if snapshot.is_busy else observed.stack
    place.notes = observed.notes
    place.idle_seconds = round(snapshot.idle_seconds, 1)
    place.metrics = observed.metrics
    place.findings = observed.findings
    return place


def _in_words(place: Place) -> tuple[str, ...]:
    if place.state == "waiting":
        return (f"waiting in {place.call}", *place.notes)
    if place.state == "no answer":
        why = place.notes[0] if place.notes else "dead, or waiting in compiled code"
        return (f"no answer ({why}); last known to reach {place.last_call}",)
    if place.state == "unknown":
        return ("not known: not started, already finished, or without pghardening",)
    return (place.state, *place.stack, *place.notes)


def fold(places: Sequence[Place]) -> list[str]:
    """Returns the places as text. Ranks that are alike share their lines, and the smallest set comes first."""
    alike: dict[tuple[str, ...], list[Place]] = {}
    for place in places:
        alike.setdefault(_in_words(place), []).append(place)
    shown = sorted(alike, key=lambda words: len(alike[words]))
    left_out = len(shown) - MOST_SETS
    if left_out > 0:
        shown = [*shown[: MOST_SETS - 1], shown[-1]]
    lines = []
    for words in shown:
        lines.append(_headline(alike[words], words[0]))
        lines += [f"    {text.printable(each, 400)}" for each in words[1:]]
    if left_out > 0:
        lines.append(f"... and {left_out} more kinds, which --json has")
    return lines


def _headline(same: Sequence[Place], state: str) -> str:
    named = text.ranks_on_hosts([each.rank for each in same], [each.host for each in same if each.host])
    idle = [each.idle_seconds for each in same if each.idle_seconds is not None]
    if idle:
        state += f"; last moved {min(idle):.0f} s ago"
    return text.printable(f"{named}: {state}", 600)
