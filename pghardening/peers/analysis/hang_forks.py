"""Compares the paths of the ranks that have a part in a hang."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from ..records.trails import Trail
from . import fork_causes
from .causes import Analysis, Role
from .fork_causes import Cause
from .forks import Fork, Side

_MOST_SIDES = 4


class Comparison(NamedTuple):
    fork: Fork
    cause: Cause | None = None


def compare(analysis: Analysis) -> Comparison:
    if analysis.cause is Role.DEADLOCKED:
        return _of_a_deadlock(analysis)
    if analysis.cause is Role.ABSENT and analysis.waits:
        return _of_an_absence(analysis)
    if analysis.cause is Role.LEFT and analysis.waits:
        return _of_a_departure(analysis)
    return Comparison(Fork([]))


def _of_a_deadlock(analysis: Analysis) -> Comparison:
    """Messages that cross have their own fix, and their two ends rightly differ."""
    deadlocked = set(analysis.roles[Role.DEADLOCKED])
    waits = [wait for wait in analysis.waits if wait.missing and not deadlocked.isdisjoint(wait.ranks)]
    fork = Fork([Side(wait.ranks, wait.call.trail) for wait in waits if wait.call.trail][:_MOST_SIDES])
    has_messages = any(wait.call.is_a_message for wait in waits)
    return Comparison(fork, None if has_messages else fork_causes.of_calls(fork))


def _of_an_absence(analysis: Analysis) -> Comparison:
    wait = analysis.waits[0]
    absent = {rank: analysis.snapshots[rank] for rank in analysis.roles[Role.ABSENT]}
    others = _sides((rank, each.observed.trail) for rank, each in absent.items())
    if not wait.call.trail or not others:
        return Comparison(Fork([]))
    fork = Fork([Side(wait.ranks, wait.call.trail), *others][:_MOST_SIDES])
    is_moving_on = all(each.is_busy for each in absent.values()) and not wait.call.is_a_message
    has_just_run_out = absent[others[0].ranks[0]].observed.has_just_run_out
    return Comparison(fork, fork_causes.of_an_absence(fork, is_moving_on, has_just_run_out))


def _of_a_departure(analysis: Analysis) -> Comparison:
    wait = analysis.waits[0]
    ranks = analysis.roles[Role.LEFT]
    if not wait.call.trail:
        return Comparison(Fork([]))
    gone = Side(ranks, Trail([], counts=analysis.snapshots[ranks[0]].status.counts))
    return Comparison(Fork([]), fork_causes.of_loaders(gone, Side(wait.ranks, wait.call.trail)))


def _sides(trails: Iterable[tuple[int, Trail | None]]) -> list[Side]:
    """Returns the sets of ranks that are at one place, the largest first."""
    alike: dict[str, Side] = {}
    for rank, trail in trails:
        if trail:
            alike.setdefault(repr((trail.frames, trail.counts.steps)), Side([], trail)).ranks.append(rank)
    return sorted(alike.values(), key=lambda side: -len(side.ranks))
