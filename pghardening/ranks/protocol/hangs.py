"""Notices a call that waits too long, and gets one report for the whole job."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...core import text
from ...core.finding import Finding
from . import questions, report
from .actions import Log, Observe, Procedure, Sleep, StoreDown
from .channel import COLLECTIVES, MESSAGES, UNNUMBERED, Channel, Entry
from .records import HANG, AskSnapshot, HangReport, Observation, OpenCall, Progress, Snapshot
from .state import RankState

_REUSE_SECONDS = 30
_MOST_CHANNELS = 16  # in a snapshot


def _expects_peers(state: RankState, channel: Channel) -> bool:
    """Whether a peer that is behind holds this rank up. On Gloo a message may stay open for any time."""
    is_pending = channel.kind == COLLECTIVES or (channel.kind == MESSAGES and channel.backend == "nccl")
    return (
        is_pending and channel.is_compared and state.checks.sees_every_launch and channel.completed < channel.position
    )


def _unjoined(state: RankState) -> list[Entry]:
    """Of each channel, the first open call that a neighbour has not made. No thread need wait for it, as on NCCL."""
    found = []
    for channel in state.channels.values():
        behind = state.behind(channel) if channel.log and _expects_peers(state, channel) else {}
        if behind:
            slowest = max(min(behind.values()), channel.completed)
            if not channel.unjoined or channel.unjoined[0] != slowest:  # it may leave the log meanwhile
                channel.unjoined = slowest, channel.log.get(slowest) or next(iter(channel.log.values()))
            found.append(channel.unjoined[1])
    return found


def _latest_report(state: RankState) -> HangReport | None:
    latest = state.outcomes.get(HangReport)
    return latest if isinstance(latest, HangReport) else None


def _waits(state: RankState, is_fresh: bool) -> dict[Entry, float]:
    """Each with its beginning. Unless their statuses are fresh, nothing is known of how far the neighbours are."""
    waits = {entry: entry.time for entry in _unjoined(state) if is_fresh or entry in state.reported_stalls}
    return {**waits, **dict(state.blocked.values())}


def check_for_stalls(state: RankState, is_fresh: bool) -> Procedure[None]:
    waits = _waits(state, is_fresh)
    yield from note_ended(state, waits)
    state.reported_stalls &= set(waits)
    for entry, since in waits.items():
        # A watchdog ends the process at the timeout. A neighbour's status may be two rounds old.
        limit = max(min(state.checks.stall_seconds or 0, entry.channel.timeout / 2), 2.5 * state.period)
        if state.now - since >= limit and entry not in state.reported_stalls and not _is_covered(state, entry):
            state.reported_stalls.add(entry)
            waited, outcome = state.now - since, (yield from _inquire(state, ""))
            if outcome.leader == state.rank and outcome.finding:
                state.logged_stalls[entry] = since
                problem = f"{entry.describe()} has waited {waited:.0f} s{outcome.finding.problem}"
                fix = f"{outcome.finding.fix} The job goes on; if this wait is normal, raise PGHARDENING_STALL_SECONDS."
                yield Log(replace(outcome.finding, problem=problem, fix=fix))
            return


def note_ended(state: RankState, waits: dict[Entry, float]) -> Procedure[None]:
    for entry in [each for each in state.logged_stalls if each not in waits]:
        since = state.logged_stalls.pop(entry, state.failed_at)
        if state.failed_at < since:
            problem = f"{entry.describe()} completed after about {state.now - since:.0f} s"
            yield Log(Finding(problem, "", "recovery", HANG, identity=problem))


def _is_covered(state: RankState, entry: Entry) -> bool:
    latest = _latest_report(state)
    return bool(latest and entry.channel.name and [entry.channel.name, entry.position] in latest.covered)


def explain(state: RankState, entry: Entry | None, failure: str) -> Procedure[HangReport]:
    """The report for a wait that has "timed out" or "lost a connection". Ranks that fail together share one."""
    yield Sleep(0.1)  # for those ranks to get here too
    latest = _latest_report(state)
    is_recent = latest and latest.failure and state.now - latest.heard_at < _REUSE_SECONDS
    if latest and is_recent and (failure == report.LOST or not entry or _is_covered(state, entry)):
        return latest
    return (yield from _inquire(state, failure))


def _inquire(state: RankState, failure: str) -> Procedure[HangReport]:
    before = _latest_report(state)
    with suppress(StoreDown):
        yield from questions.inquire(state, HangReport, "hang", lambda: _investigate(state, failure), on_report)
    latest = _latest_report(state)
    if latest and latest is not before:
        return latest
    alone = report.without_store(state.rank, (yield from snapshot(state)), state.peers, failure)
    return replace(alone, leader=state.rank)


def _investigate(state: RankState, failure: str) -> questions.Investigation[HangReport]:
    peers = yield from state.present(range(state.world), fresh=True)
    snapshots = yield from questions.ask(state, peers, AskSnapshot(), state.answer_seconds)
    audience = list(snapshots)
    yield from state.read_peers([rank for rank in peers if rank not in snapshots])  # they may have just left
    snapshots[state.rank] = yield from snapshot(state)
    return report.lay_out(snapshots, state.peers, state.world, failure), audience


def on_report(state: RankState, heard: HangReport) -> Procedure[None]:
    yield from ()
    state.outcomes[HangReport] = replace(heard, heard_at=state.now)
    state.reported_stalls |= {entry for entry, since in _waits(state, True).items() if since < state.now - 1}
    state.failed_at = state.now if heard.failure else state.failed_at


def snapshot(state: RankState, question: AskSnapshot | None = None) -> Procedure[Snapshot]:
    observed: Observation = yield Observe()
    channels = [each for each in state.channels.values() if each.log and _expects_peers(state, each)]
    latest = sorted((each.log[each.position - 1] for each in channels), key=lambda entry: -entry.time)
    blocked = dict(state.blocked.values())
    calls = [
        OpenCall(
            entry.channel.name,
            None if entry.channel.kind == UNNUMBERED else entry.position,
            text.runs(entry.channel.members),
            entry.describe(),
            [entry.signature.what.text, entry.site, entry.channel.note],
            seconds=state.now - blocked.get(entry, entry.time),
            is_blocked=entry in blocked,
            is_last=entry is state.last,
            holds_up=entry in blocked or entry.channel.backend != "gloo",  # NCCL's kernels hold up their stream
        )
        for entry in dict.fromkeys([*blocked, *_unjoined(state)[:_MOST_CHANNELS], *latest[:_MOST_CHANNELS]])
    ]
    refusal = state.unmended and state.unmended.is_stopped and state.unmended.finding
    notes = [f"(it was stopped, because {refusal.problem.splitlines()[0]})"] if refusal else []
    observed.notes[:0] = notes or [each.note for each in state.channels.values() if each.note][:1]
    status = state.status({each.name: Progress(each.position) for each in state.channels.values()})
    idle = state.now - (state.last.time if state.last else state.started_at)
    is_busy = bool(state.last) and idle < report.STILL_SECONDS / 2
    return Snapshot(status, observed, calls, idle, is_busy, state.now - state.failed_at < state.answer_seconds)
