"""Tells from one run's last states how it has ended, and who went first."""

from __future__ import annotations

from typing import Mapping, Sequence

from ...core import text
from ...core.finding import Finding
from ...core.limits import LIMITS
from ..records.last_states import LastState, Stored
from . import hang_wording, memory_growth, places
from .causes import Role, analyze

SILENCE = "silence"  # the kind of finding for ranks that have ended without a word
RUNNING = "running"
_MOST_SUSPECTS = 64
_HANGS = Role.ABSENT, Role.DEADLOCKED, Role.DEVICE_BEHIND, Role.ALL_STARTED
_NO_WORD_FIX = (
    "read the logs of the scheduler and of that host. A process ends without a word when it is killed, most often "
    "for memory, when native code crashes, or when its host goes down."
)


class Run:
    """Sorts the ranks by how their files end. `alive` is by rank, for those whose process can be looked up."""

    def __init__(self, files: Sequence[Stored], alive: Mapping[int, bool], now: float) -> None:
        self.states = [each.state for each in files]
        self.torn = [each.state.rank for each in files if each.is_torn]
        self.stopped = [each.state for each in files if each.has_had_sigterm]
        self.failed = [each.state for each in files if each.state.ending and not each.has_had_sigterm]
        rest = [each.state for each in files if not each.state.ending and not each.has_had_sigterm]
        self.running = [each for each in rest if alive.get(each.rank)]
        is_ending = self.stopped or self.failed
        fresh = [each for each in rest if now - each.time < each.period + LIMITS.unflushed]
        self.recent = [] if is_ending else [each for each in fresh if each.rank not in alive]
        living = set(_ranks([*self.running, *self.recent]))
        self.silent = [each for each in rest if each.rank not in living]
        world = self.states[0].snapshot.status.process.world
        self.missing = sorted(set(range(world)) - set(_ranks(self.states)))

    def first(self) -> list[LastState]:
        """Returns the silent ranks that are known to have gone before the others."""
        if not self.silent or any(not each.is_consequence for each in self.failed):
            return []
        earliest = min(each.time for each in self.silent)
        margin = 2 * self.silent[0].period + LIMITS.clock_skew
        if any(each.time < earliest - margin for each in [*self.stopped, *self.failed]):
            return []
        together = [each for each in self.silent if each.time <= earliest + margin]
        if self.running or (self.failed and all(each.has_lost_a_peer for each in self.failed)):
            return together
        marking = [each for each in together if each.would_mark_sigterm]
        if self.stopped and marking and not self.failed:  # a launcher kills the rank that a timeout has found stuck
            return marking
        if any(each.time > earliest + margin for each in self.states):
            # Compiled code may keep a living rank from writing.
            return [each for each in together if not each.snapshot.status.is_compiled]
        return []


def explain(run: Run, has_findings: bool = False) -> Finding | None:
    """Returns None if the files add nothing to the findings that the ranks have left."""
    first = run.first()
    growth = memory_growth.lines(run.states)
    if first and _has_long_waited(first[0]):
        finding = _of_a_waiter(run, first, growth)
    elif first:
        finding = _of_the_first(run, first, growth)
    elif growth or not has_findings or len(run.failed) < len(run.states):
        finding = _of_the_whole(run, growth)
    else:
        return None
    finding.ranks = text.runs(sorted(_ranks(run.states)))
    return finding


def _ranks(states: Sequence[LastState]) -> list[int]:
    return [each.rank for each in states]


def _host(state: LastState) -> str:
    return state.snapshot.status.process.host


def _steps(states: Sequence[LastState]) -> str:
    steps = max(each.snapshot.status.counts.steps for each in states)
    return f", after step {steps}" if steps else ""


def _is_long(seconds: float, state: LastState) -> bool:
    """The states are of different moments, so only a wait that has outlasted those counts as a hang."""
    return seconds > 2 * state.period + LIMITS.still


def _has_long_waited(state: LastState) -> bool:
    return any(each.is_blocked and _is_long(each.seconds, state) for each in state.snapshot.calls)


def _fell_silent(first: list[LastState]) -> str:
    return f"{text.ranks_on_hosts(_ranks(first), map(_host, first))} fell silent first, without a word{_steps(first)}"


def _of_a_waiter(run: Run, first: list[LastState], growth: list[str]) -> Finding:
    """NCCL's watchdog aborts a rank that waits, which is then not the one to blame."""
    lines = [f"{_fell_silent(first)}, while it waited in a call", *growth, *_endings(run, first), *_whereabouts(run)]
    fix = "read that rank's log. If NCCL's watchdog has aborted it, the cause is what it was waiting for."
    return Finding("\n".join(lines), fix, SILENCE)


def _of_the_first(run: Run, first: list[LastState], growth: list[str]) -> Finding:
    shown = first[0]
    observed = shown.snapshot.observed
    lines = [_fell_silent(first), *growth, *_endings(run, first)]
    if observed.small_shared_memory:
        lines.append(f"  Its {observed.small_shared_memory}. So small a one can cause a SIGBUS")
    lines.append(f"  The last state of rank {shown.rank} has it at:")
    lines += [f"    {frame}" for frame in observed.stack]
    if shown.calls:
        lines.append("  Its last calls:")
    lines += [f"    {text.columns(each.title, each.arguments, each.site)}" for each in shown.calls[-3:]]
    suspects = [each for each in first if each.would_mark_sigterm][:_MOST_SUSPECTS]
    if not suspects:
        lines.insert(1, "  It could not mark a SIGTERM, as with a handler of its own, so that signal may have ended it")
    hosts = {str(each.rank): _host(each) for each in suspects}
    return Finding("\n".join(lines), _NO_WORD_FIX, SILENCE, suspects=_ranks(suspects), hosts=hosts)


def _of_the_whole(run: Run, growth: list[str]) -> Finding:
    finding = _headline(run)
    lines = [finding.problem + _steps(run.states), *growth, *_endings(run, []), *_whereabouts(run)]
    finding.problem = "\n".join(lines)
    return finding


def _headline(run: Run) -> Finding:
    if run.running:
        return Finding("the job is still running", "", RUNNING)
    if run.recent:
        return Finding("the job may still be running, since its files are new", "", RUNNING)
    if any(not each.has_lost_a_peer for each in run.failed) or not (run.silent or run.stopped):
        earliest = min(run.failed, key=lambda each: (each.has_lost_a_peer, each.is_consequence, each.time))
        return Finding("the job has not ended well", f"begin with the end of rank {earliest.rank}'s log.", "stop")
    if not run.silent:
        return Finding(f"{'the remaining ranks were' if run.missing else 'the job was'} stopped by SIGTERM", "", "stop")
    if len(run.states) == 1:
        return Finding(f"rank {run.states[0].rank} fell silent, without a word", _NO_WORD_FIX, SILENCE)
    return Finding("ranks fell silent, and we can't tell which went first", _NO_WORD_FIX, SILENCE)


def _endings(run: Run, first: Sequence[LastState]) -> list[str]:
    first_ranks = set(_ranks(first))
    groups = {
        "Stopped by SIGTERM": _ranks(run.stopped),
        "Ended without a word": [rank for rank in _ranks(run.silent) if rank not in first_ranks],
        "Still running": _ranks(run.running),
        "Without a file, so gone of their own accord or writing elsewhere": run.missing,
        "With a torn last write, so one write older": run.torn,
    }
    for state in run.failed[:_MOST_SUSPECTS]:
        groups.setdefault(state.ending, []).append(state.rank)
    return [f"  {title}: {text.ranks(ranks)}" for title, ranks in list(groups.items())[:8] if ranks]


def _whereabouts(run: Run) -> list[str]:
    analysis = analyze({each.rank: each.snapshot for each in run.states})
    longest = max((wait.call.seconds for wait in analysis.waits), default=0)
    if analysis.cause in _HANGS and _is_long(longest, run.states[0]):
        hang = hang_wording.finding(analysis, analysis.cause)
        return [f"  In the last states, a call has waited {longest:.0f} s{hang.problem}"]
    folded = places.fold(places.of(analysis, _ranks(run.states)))
    return ["  In the last states:", *(f"    {line}" for line in folded)]
