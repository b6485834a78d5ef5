"""Decides from a group's scores whether some ranks hold the others up, and why."""

from __future__ import annotations

import math

from ...core import text
from ...core.finding import Finding
from ...ranks.protocol.channel import Moment
from ...ranks.protocol.records import Score, Standing
from ._pace import TOP_LINES

_SHARE, _LEAST_SECONDS = 0.1, 0.005  # how much of a step the job must lose
_LASTING_SECONDS = 2.0  # for which a change in the scores must hold, though each score covers many steps
_FEWEST_COLLECTIONS = 6
_SIGMAS = 5  # by which two ranks' sampled lines must differ. A long job tests them many thousand times.

_COLLECTING_FIX = "call `gc.disable()` on every rank, and `gc.collect()` on all of them at the same steps."


class Judge:
    def __init__(self) -> None:
        self._open: Finding | None = None  # the slowdown that has been reported, and has not ended
        self._changed_at: float | None = None
        self._since = 0  # the step at which the slowdown began
        self._told: set[int | None] = set()  # the ranks that have been reported; None stands for garbage collection

    def __call__(self, standing: Standing, moment: Moment) -> Finding | None:
        if standing.count < 2:
            self._changed_at = None
            return None
        typical = standing.typical
        alike = [each for each in standing.top if each.details["stage"] == typical.details["stage"]]
        first, last = typical.details["steps"]
        if self._changed_at is None:
            self._since = (3 * first + last) // 4
        # A reported slowdown lasts until half of it is gone, so that it does not come and go.
        share = _SHARE / 2 if self._open else _SHARE
        found = _slow_ranks(alike, typical, share, self._since) or _scattered_collections(alike, share)
        subjects: set[int | None] = {*found.suspects} or {None} if found else set()
        has_changed = not found if self._open else bool(subjects - self._told)
        self._changed_at = (moment.now if self._changed_at is None else self._changed_at) if has_changed else None
        is_urgent = moment.is_last and not self._open
        if self._changed_at is None or (moment.now - self._changed_at < _LASTING_SECONDS and not is_urgent):
            return None
        ended, self._open, self._changed_at = self._open, found, None
        self._told |= subjects
        if not ended:
            return found
        who = f"{text.ranks(ended.suspects)} no longer hold{'s' * (len(ended.suspects) == 1)}"
        problem = f"by step {last}, {who if ended.suspects else 'garbage collection no longer holds'} the others up"
        return Finding(problem, "", "caught up", identity=problem, ranks=text.runs(ended.suspects))


def _slow_ranks(scores: list[Score], typical: Score, share: float, since: int) -> Finding | None:
    slow = [
        each
        for each in scores
        if each.details["at_least"] - typical.value >= max(share * each.details["total"], _LEAST_SECONDS)
        # One that spends most of its step waiting is held up by something else.
        if each.value >= each.details["total"] / 2 and not _may_only_be_behind(each, typical)
    ]
    if not slow:
        return None
    worst, ranks = slow[0], sorted(each.rank for each in slow)
    lost, (cause, fix) = worst.value - typical.value, _cause(worst, typical)
    named = text.ranks_on_hosts(ranks, [each.host for each in slow])
    lines = [
        f"{named} {'is' if len(slow) == 1 else 'are'} slow, and the job loses {lost / worst.details['total']:.0%} of "
        f"each step to that, since about step {since}",
        f"  A step takes {_time(worst.details['total'])}. Rank {worst.rank} needs {_time(worst.value)} of it, where a "
        f"typical peer needs {_time(typical.value)} and then waits.",
        f"  {cause}",
    ]
    finding = Finding("\n".join(lines), fix, "straggler", identity=ranks, ranks=text.runs(ranks), suspects=ranks)
    finding.hosts = {str(each.rank): each.host for each in slow}
    finding.gpus = {str(each.rank): each.details["gpu"] for each in slow if each.details["is_device_busy"]}
    return finding


def _may_only_be_behind(slow: Score, typical: Score) -> bool:
    """Whether the rank may be as fast as its peers, and merely run a little later than they do.

    Where GPUs wait for their hosts, and the hosts never wait for the GPUs, a host that was held up once stays behind.
    The peers' devices then wait for it in every step, at no cost. A host that is really slow spends its time otherwise.
    """
    own, lost = slow.details, slow.value - typical.value
    waits = (own[name] - typical.details[name] for name in ("loading", "collecting"))
    if not own["gpu"] or own["is_device_busy"] or max(waits) >= lost / 2:
        return False
    excesses = [*_excesses(slow, typical).values(), *_excesses(typical, slow).values()]
    return not any(share >= lost / own["total"] / 2 and sigmas >= _SIGMAS for share, sigmas in excesses)


def _excesses(one: Score, other: Score) -> dict[str, tuple[float, float]]:
    """By line, how much more of its time one rank spends there than the other: as a share, and in standard errors."""
    (lines, total), (theirs, their_total) = ((each.details["lines"], each.details["samples"]) for each in (one, other))
    unlisted = min(theirs.values()) if len(theirs) == TOP_LINES else 0  # at most
    found = {}
    for line, count in lines.items() if their_total else ():
        their_count = theirs.get(line, unlisted)
        share, pooled = count / total - their_count / their_total, (count + their_count) / (total + their_total)
        if share > 0:
            found[line] = share, share / math.sqrt(pooled * (1 - pooled) * (1 / total + 1 / their_total))
    return found


def _cause(slow: Score, typical: Score) -> tuple[str, str]:
    own, lost = slow.details, slow.value - typical.value
    loading, collecting = (own[name] - typical.details[name] for name in ("loading", "collecting"))
    if own["is_device_busy"]:
        return (
            f"The time goes on its device, {own['gpu']}.",
            "see whether that rank gets longer samples than the others. If not, look at its GPU's clocks, "
            "temperature and other processes with `nvidia-smi`.",
        )
    if loading >= max(lost / 2, collecting):
        return (
            f"It waits {_time(own['loading'])} in each step for its DataLoader.",
            "look at that rank's disk and its share of the data, or give its loader more workers.",
        )
    if collecting >= lost / 2:
        return f"It collects garbage for {_time(own['collecting'])} in each step.", _COLLECTING_FIX
    excesses = _excesses(slow, typical)
    place = f", most of all at {max(excesses, key=excesses.__getitem__)}" if excesses else ""
    return f"The time goes on its host{place}.", "look for work that only this rank does there, or for larger batches."


def _scattered_collections(scores: list[Score], share: float) -> Finding | None:
    """A step in which only some ranks collect is as long as their collection, for all."""
    if len(scores) < 2:
        return None
    first, last = max(each.details["steps"][0] for each in scores), min(each.details["steps"][1] for each in scores)
    by_step: dict[int, dict[int, float]] = {}
    for each in scores:
        for step, seconds in each.details["collections"]:
            if first <= step <= last:
                by_step.setdefault(step, {})[each.rank] = seconds
    partial = [each for each in by_step.values() if len(each) < len(scores)]
    lost = sum(max(each.values()) - sum(each.values()) / len(scores) for each in partial)
    span = (last - first + 1) * scores[0].details["mean"]
    if len(partial) < _FEWEST_COLLECTIONS or lost < share * span:
        return None
    ranks = sorted({rank for each in partial for rank in each})
    longest = max(seconds for each in partial for seconds in each.values())
    problem = (
        f"ranks collect garbage at different steps, and the job loses {lost / span:.0%} of its time to that\n"
        f"  In {len(partial)} of the steps {first} to {last}, the others waited up to {_time(longest)} for a "
        f"collection on {text.ranks(ranks)}. No host is to blame."
    )
    return Finding(problem, _COLLECTING_FIX, "straggler", identity="collections", ranks=text.runs(ranks))


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 10 else f"{seconds:.0f} s"
