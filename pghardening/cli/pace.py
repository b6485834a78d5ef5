"""Draws how each rank's step time divides up."""

from __future__ import annotations

from itertools import accumulate
from statistics import fmean

from ..core import text
from ..peers.analysis.places import MOST_SETS, Place

_BAR = 20  # characters
_SHARES = {
    "work_share": ("#", "own work"),
    "loader_share": ("L", "loader"),
    "gc_share": ("G", "garbage collection"),
    "peers_share": (".", "waiting for peers"),
}


def pace(places: list[Place]) -> list[str]:
    """Returns lines that show how each rank's step time divides up. Ranks with similar shares get one line.

    The ranks that wait least hold the others up, so they come first.
    """
    measured = sorted((each for each in places if each.metrics), key=lambda each: each.metrics["peers_share"])
    sets: list[list[Place]] = []
    for place in measured:
        like = (each for each in sets if all(abs(each[0].metrics[s] - place.metrics[s]) < 0.07 for s in _SHARES))
        same = next(like, None)
        if same is None:
            sets.append([place])
        else:
            same.append(place)
    lines = []
    for same in sets:
        mean = {name: fmean(each.metrics[name] for each in same) for name in ("step_seconds", *_SHARES)}
        ends = [round(_BAR * each) for each in accumulate(mean[name] for name in _SHARES)]
        bar = "".join(sign * (end - start) for (sign, _), start, end in zip(_SHARES.values(), [0, *ends], ends))
        shares = ", ".join(f"{word} {mean[name]:.0%}" for name, (_, word) in _SHARES.items() if mean[name] >= 0.005)
        named = text.ranks_on_hosts([each.rank for each in same], [each.host for each in same if each.host])
        lines.append(text.printable(f"{mean['step_seconds'] * 1000:.0f} ms [{bar}] {named}: {shares}", 600))
    key = ", ".join(f"{sign} {word}" for sign, word in _SHARES.values())
    return ["", f"A step ({key}):", *text.capped([f"  {each}" for each in lines], MOST_SETS, "sets")] if lines else []
