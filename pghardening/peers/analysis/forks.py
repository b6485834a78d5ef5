"""Finds the *fork*: the last function that some ranks' paths share, and where each went from there."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

from ...core import text
from ...core.paths import Frame
from ..records.trails import Trail

COLLECTIVES_FILE = "distributed_c10d.py"
_MOST_NAMES = 5


class Side(NamedTuple):
    """Ranks whose trails are alike."""

    ranks: list[int]
    trail: Trail


class Fork:
    def __init__(self, sides: Sequence[Side]) -> None:
        self.sides = _from_a_common_start(sides)
        paths = [side.trail.frames for side in self.sides]
        self.are_paths_equal = all(_lines(each) == _lines(paths[0]) for each in paths)
        self.shared: list[Frame] = []
        for frames in zip(*paths):
            if len({(each.function, each.file) for each in frames}) > 1:
                break
            self.shared.append(frames[0])
            if len({each.line for each in frames}) > 1:
                break

    def branch(self, side: Side) -> list[Frame]:
        return side.trail.frames[len(self.shared) :]

    def is_only_in_spelling(self) -> bool:
        """Whether each side calls torch straight from the shared function, as a sender and a receiver may."""
        branches = [frame for side in self.sides for frame in self.branch(side)]
        is_in_backward = any(side.trail.is_in_backward for side in self.sides)
        return not is_in_backward and all(each.file == COLLECTIVES_FILE for each in branches)

    def lines(self) -> list[str]:
        """Returns the fork in words, unless it adds nothing to the calls' own lines."""
        counts = [_counts(side.trail) for side in self.sides]
        if len(self.sides) < 2:
            return []
        if self.are_paths_equal or self.is_only_in_spelling():
            return self._table("Their counts differ:", counts) if len(set(counts)) > 1 else []
        rows = [text.columns(self._way_of(side), words) for side, words in zip(self.sides, counts)]
        title = f"Their paths part in {self._shared_way()}:" if self.shared else "Their paths differ:"
        return self._table(title, rows)

    def _shared_way(self) -> str:
        """Begins at the last line of the user's own."""
        *outer, last = self.shared
        names = _shortened(outer[max(0, _last_of_the_users(outer)) :])
        return " > ".join([*names, last.file if last.function == "<module>" else last.function])

    def _way_of(self, side: Side) -> str:
        names = _shortened(self.branch(side))
        if self.shared:
            names.insert(0, side.trail.frames[len(self.shared) - 1].site)
        return " > ".join(names)

    def _table(self, title: str, rows: Sequence[str]) -> list[str]:
        labels = [text.ranks(side.ranks) for side in self.sides]
        width = max(map(len, labels))
        return [f"  {title}", *(f"    {label.ljust(width)}  {row}" for label, row in zip(labels, rows))]


def _lines(frames: Sequence[Frame]) -> list[tuple[str, int]]:
    return [(each.function, each.line) for each in frames]


def _name(frame: Frame) -> str:
    if frame.package:
        return frame.function
    return frame.site if frame.function.startswith("<") else f"{frame.function} ({frame.site})"


def _last_of_the_users(frames: Sequence[Frame]) -> int:
    return max((at for at, frame in enumerate(frames) if not frame.package), default=-1)


def _shortened(frames: Sequence[Frame]) -> list[str]:
    """Names the frames. Of many, it keeps both ends, the user's last line, and the first names that a user knows."""
    if len(frames) <= _MOST_NAMES:
        return list(map(_name, frames))
    users = _last_of_the_users(frames)
    public = [at for at in range(users + 1, len(frames)) if frames[at].is_public]
    kept = {0, 1, users, users + 1, *public[:2], len(frames) - 1}
    names = []
    for at, frame in enumerate(frames):
        if at in kept:
            names.append(_name(frame))
        elif at - 1 in kept:
            names.append("...")
    return names


def _counts(trail: Trail) -> str:
    counts = trail.counts
    words = []
    if trail.is_in_backward:
        words.append(f"in a backward pass of step {counts.steps + 1}")
    elif counts.steps:
        words.append(f"after step {counts.steps}")
    if counts.batches:
        words.append(f"at batch {counts.batches}")
    if counts.ran_out_after is not None:
        words.append(f"its last epoch had {batches(counts.ran_out_after)}")
    return ", ".join(words)


def batches(count: int) -> str:
    return "1 batch" if count == 1 else f"{count} batches"


def _from_a_common_start(sides: Sequence[Side]) -> list[Side]:
    """Ranks may always have trained by different ways, as under `if rank == 0: train(log=True)`. That is no fork."""
    trainings = [side.trail.training for side in sides]
    if not all(trainings) or all(_lines(each) == _lines(trainings[0]) for each in trainings):
        return list(sides)
    start = ""
    for depth, frames in enumerate(zip(*map(reversed, trainings))):
        if len({each.function for each in frames}) > 1 or (depth and len({each.line for each in frames}) > 1):
            break
        start = frames[0].function
    if not all(any(each.function == start for each in side.trail.frames) for side in sides):
        return list(sides)
    return [Side(side.ranks, _cut(side.trail, start)) for side in sides]


def _cut(trail: Trail, start: str) -> Trail:
    return replace(trail, frames=_from(start, trail.frames), training=_from(start, trail.training))


def _from(function: str, frames: list[Frame]) -> list[Frame]:
    return frames[[each.function for each in frames].index(function) :]
