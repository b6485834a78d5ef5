"""Notices a call that waits too long, and gets one report for the whole job."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...core import text
from ...core.finding import Finding
from . import questions, report, waiting
from .actions import Log, Observe, Procedure, Sleep, StoreDown
from .channel import COLLECTIVES, MESSAGES, UNNUMBERED, Channel, Entry
from .records import HANG, AskSnapshot, AskToPublish, HangReport, Observation, OpenCall, Progress, Snapshot
from .state import RankState

_REUSE_SECONDS = 30
_MOST_CHANNELS = 16  # in a snapshot
_MOST_LOOKED_FOR = 64  # of the ranks that give no answer


def _expects_peers(state: RankState, channel: Channel) -> bool:
    """Whether a peer that is behind holds this rank up. On Gloo a message may stay open for any time."""
    is_pending = channel.kind == COLLECTIVES or (channel.kind == MESSAGES and channel.backend == "nccl")
    return (
        is_pending and channel.is_compared and state.checks.sees_every_launch and channel.completed < channel.position
    )


def _unjoined(state: RankState) -> dict[Entry, float]:
    """Of each channel, the first open call that a neighbour has not made. No thread need wait for it, as on NCCL."""
    found = {}
    for channel in state.channels.values():
        behind = state.behind(channel) if channel.log and _expects_peers(state, channel) else {}
        if behind:
            slowest = max(min(behind.values()), channel.completed)
            if not channel.unjoined or channel.unjoined[0] != slowest:  # it may leave the log meanwhile
                entry = channel.log.get(slowest) or next(iter(channel.log.values()))
                moved_at = state.now - state.period if channel.unjoined else 0  # a neighbour that gets on is no stall
                channel.unjoined = slowest, entry, max(entry.time, moved_at)
            found[channel.unjoined[1]] = channel.unjoined[2]
    return found


def _blocked(state: RankState) -> dict[Entry, float]:
    """The calls that a thread or a stream waits in, each with its beginning."""
    on_streams = {entry: since for (entry, is_end, _), since in state.heads.values() if entry and is_end}
    return _once_reached(state, dict(state.blocked.values()), on_streams)


def _once_reached(state: RankState, on_host: dict[Entry, float], on_streams: dict[Entry, float]) -> dict[Entry, float]:
    """A host that waits behind a long queue is not stalled, as long as the device works through that."""
    waits = {
        entry: since if entry.channel.backend == "gloo" else max(since, state.device_moved_at)
        for entry, since in on_host.items()
    }
    return {entry: since for entry, since in {**waits, **on_streams}.items() if state.has_reached(entry)}


def _latest_report(state: RankState) -> HangReport | None:
    latest = state.outcomes.get(HangReport)
    return latest if isinstance(latest, HangReport) else None


def _waits(state: RankState, is_fresh: bool) -> dict[Entry, float]:
    """Each with its beginning. Unless their statuses are fresh, nothing is known of how far the neighbours are."""
    unjoined = {entry: since for entry, since in _unjoined(state).items() if is_fresh or entry in state.reported_stalls}
    return {**_once_reached(state, unjoined, {}), **_blocked(state)}


def _limit(state: RankState, channel: Channel) -> float:
    """A watchdog ends the process at the timeout. A neighbour's status may be two rounds old."""
    timeout = state.channels.get(channel.group, channel).timeout
    return max(min(state.checks.stall_seconds or 0, timeout / 2), 2.5 * state.period)


def check_for_stalls(state: RankState, is_fresh: bool) -> Procedure[None]:
    waits = _waits(state, is_fresh)
    yield from note_ended(state, waits)
    state.reported_stalls &= set(waits)
    for entry, since in waits.items():
        is_new = entry not in state.reported_stalls and not _is_covered(state, entry)
        if state.now - since >= _limit(state, entry.channel) and is_new:
            state.reported_stalls.add(entry)
            waited, outcome = state.now - since, (yield from _inquire(state, ""))
            if outcome.leader == state.rank and outcome.finding:
                state.logged_stalls[entry] = since
                yield _stall(outcome.finding, f"{entry.describe()} has waited {waited:.0f} s")
            return
    if is_fresh and state.last and not waits:
        with suppress(StoreDown):
            yield from _look_for_silent_waiters(state, state.last)


def _stall(finding: Finding, what: str) -> Log:
    fix = f"{finding.fix} The job goes on; if this wait is normal, raise PGHARDENING_STALL_SECONDS."
    return Log(replace(finding, problem=what + finding.problem, fix=fix))


def _look_for_silent_waiters(state: RankState, last: Entry) -> Procedure[None]:
    """Ranks that wait in compiled code can't report, so a rank that has long made no call asks after its neighbours."""
    _, count, silent = state.probes if state.probes[0] is last else (last, 0, [])
    idle, heard = state.now - last.time, _latest_report(state)
    if count == 2 or idle < _limit(state, last.channel) * (count + 1) / 2 or (heard and heard.heard_at > last.time):
        return
    if not count:
        queued = [each for each in state.channels.values() if each.position and each.backend not in ("gloo", "")]
        peers = {rank: state.peers[rank] for each in queued for rank in each.neighbours if rank in state.peers}
        silent = [rank for rank, status in peers.items() if status.is_compiled and not status.left]
    replies = yield from questions.ask(state, silent, AskToPublish(), state.answer_seconds)
    state.probes = last, count + 1, [rank for rank in silent if rank not in replies]
    if count and state.probes[2] and state.last is last:
        outcome = yield from _inquire(state, "")
        if outcome.leader == state.rank and outcome.finding:
            yield _stall(outcome.finding, f"rank {state.rank} has made no call for {idle:.0f} s")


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
    unheard = yield from state.present([rank for rank in peers if rank not in snapshots], fresh=True)  # or just left
    question = AskSnapshot({str(rank): state.peers[rank].process for rank in unheard[:_MOST_LOOKED_FOR]})
    spaces = {each.pid_space for each in question.silent.values()} - {state.process.pid_space}
    witnesses = {each.status.process.pid_space: rank for rank, each in snapshots.items()}
    asked = [rank for space, rank in witnesses.items() if space in spaces]
    snapshots.update((yield from questions.ask(state, asked, question, state.answer_seconds)))
    snapshots[state.rank] = yield from snapshot(state, question)
    outcome, first = report.lay_out(snapshots, state.peers, state.world, failure), state.failures.get(False)
    if outcome.finding and first:  # its rank may be stuck in destroy_process_group, with the error yet to be printed
        outcome.finding.problem += f"\n  Before that, {first.finding.problem}"
    return outcome, audience


def on_report(state: RankState, heard: HangReport) -> Procedure[None]:
    yield from ()
    state.outcomes[HangReport] = replace(heard, heard_at=state.now)
    state.reported_stalls |= {entry for entry, since in _waits(state, True).items() if since < state.now - 1}
    state.failed_at = state.now if heard.failure else state.failed_at


def snapshot(state: RankState, question: AskSnapshot | None = None) -> Procedure[Snapshot]:
    observed: Observation = yield Observe(question.silent if question else {})
    channels = [each for each in state.channels.values() if _expects_peers(state, each)]
    reached = (each.log.get(state.unreached.get(each, each.position) - 1) for each in channels)
    latest = sorted(filter(None, reached), key=lambda entry: -entry.time)
    blocked, unjoined = _blocked(state), list(filter(state.has_reached, _unjoined(state)))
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
        for entry in dict.fromkeys([*blocked, *unjoined[:_MOST_CHANNELS], *latest[:_MOST_CHANNELS]])
    ]
    refusal = state.unmended and state.unmended.is_stopped and state.unmended.finding
    notes = [f"(it was stopped, because {refusal.problem.splitlines()[0]})"] if refusal else []
    observed.notes[:0] = notes or [each.note for each in state.channels.values() if each.note][:1]
    every = state.channels.values()
    status = state.status({each.name: Progress(each.position, unreached=state.unreached.get(each)) for each in every})
    idle = state.now - (state.last.time if state.last else state.started_at)
    is_busy = bool(state.last) and idle < waiting.STILL_SECONDS / 2
    return Snapshot(status, observed, calls, idle, is_busy, state.now - state.failed_at < state.answer_seconds)
