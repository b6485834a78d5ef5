"""Asks the ranks where they are, and formats the answers. A process outside the job can do this too."""

from __future__ import annotations

from typing import Any, Sequence

from ...core import text
from . import questions, records, waiting
from .actions import Procedure, delete
from .state import RankState

MOST_SETS = 12


def ask(job: RankState, ranks: Sequence[int], seconds: float) -> Procedure[list[dict[str, Any]]]:
    present = yield from job.present(ranks)
    snapshots = yield from questions.ask(job, present, records.AskSnapshot(), seconds)
    yield list(map(delete, job.own_keys))
    waits = {rank: wait for wait in reversed(waiting.find_waits(snapshots, job.peers)) for rank in wait.ranks}
    return [_place(rank, snapshots.get(rank), job, waits.get(rank)) for rank in ranks]


def _place(rank: int, snapshot: records.Snapshot | None, job: RankState, wait: waiting.Wait | None) -> dict[str, Any]:
    status = snapshot.status if snapshot else job.peers.get(rank)
    place: dict[str, Any] = {
        "rank": rank,
        "host": None,
        "pid": None,
        "last_call": None,
        "state": "unknown",
        "call": None,
    }
    place.update(stack=[], notes=[], idle_seconds=None, metrics={})
    if status:
        place.update(host=status.process.host, pid=status.process.pid, last_call=status.last)
        place.update(state="left" if status.left else "no answer", notes=[status.left] * bool(status.left))
    if snapshot:
        place.update(
            state="waiting" if wait else "moving" if snapshot.is_busy else "outside any call",
            call="  ".join(filter(None, [wait.call.title, *wait.details])) if wait else None,
            stack=[snapshot.observed.place] if snapshot.is_busy else snapshot.observed.stack,
            notes=snapshot.observed.notes,
            idle_seconds=round(snapshot.idle_seconds, 1),
            metrics=snapshot.observed.metrics,
        )
    return place


def fold(places: list[dict[str, Any]]) -> list[str]:
    """Returns the places as text. Ranks that are alike share their lines, and the smallest set comes first."""
    alike: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for place in places:
        words = {
            "waiting": f"waiting in {place['call']}",
            "no answer": f"no answer (dead, or waiting in compiled code); last known to reach {place['last_call']}",
            "unknown": "not known: not started, already finished, or without pghardening",
        }.get(place["state"], place["state"])
        stack = place["stack"] if place["state"] != "waiting" else []
        alike.setdefault((words, *stack, *place["notes"]), []).append(place)
    lines = []
    groups = sorted(alike.items(), key=lambda each: len(each[1]))
    for (words, *details), same in groups[: MOST_SETS - 1] + groups[MOST_SETS - 1 :][-1:]:
        idle = [each["idle_seconds"] for each in same if each["idle_seconds"] is not None]
        named = text.ranks_on_hosts([each["rank"] for each in same], [each["host"] for each in same if each["host"]])
        lines.append(text.printable(f"{named}: {words}{f'; last moved {min(idle):.0f} s ago' if idle else ''}", 600))
        lines += [f"    {text.printable(each, 400)}" for each in details]
    return lines + [f"... and {len(groups) - MOST_SETS} more kinds, which --json has"] * (len(groups) > MOST_SETS)
