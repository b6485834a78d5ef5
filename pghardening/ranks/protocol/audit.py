"""The *audit* compares calls after their launch: each rank publishes its digests, and reads those of its neighbours."""

from __future__ import annotations

from typing import Sequence

from . import differences, questions, rankings
from .actions import Procedure, Sleep, put
from .channel import VALUES, Channel
from .records import AskToPublish, LastCalls, Progress
from .state import RankState

_MOST_LAST_CALLS = 256  # the most calls of one channel that a departing rank leaves in the store
_FEW_MEMBERS = 32


def publish(state: RankState, question: AskToPublish | None = None) -> Procedure[None]:
    text = state.encode(state.status({each.name: _progress(state, each) for each in state.channels.values()}))
    if text != state.published:
        yield [put(f"status/{state.rank}", text)]
        state.published = text


def _progress(state: RankState, channel: Channel) -> Progress:
    progress = Progress(channel.position, channel.offset if channel.is_compared else None)
    progress.unreached = state.unreached.get(channel)
    if channel.judges:
        progress.standings = rankings.standings(state, channel)
    if _is_audited(state, channel):
        progress.digests = [[count, digest] for count, (digest, _) in channel.marks().items()]
        progress.sums = list(map(list, state.sums(channel).items())) if channel.has_splits else []
    return progress


def _is_audited(state: RankState, channel: Channel) -> bool:
    return (
        channel.is_audited and state.checks.sees_every_launch and (state.checks.mode != "off" or channel.kind == VALUES)
    )


def audit(state: RankState) -> Procedure[None]:
    active = [
        each for each in state.channels.values() if each.position and each.is_compared and not each.is_gloo_stream
    ]
    neighbours = {rank for each in active for rank in each.neighbours}
    children = {rank for each in state.channels.values() if each.judges for rank in each.children}
    # Read rank 0's status early: it may host the store, and once the store is gone nobody can say where it was.
    yield from state.read_peers(sorted(neighbours | children | ({0} - set(state.peers)) - {state.rank}))
    yield from publish(state)
    # Just after the start, neighbours without a status may still be joining.
    if neighbours <= set(state.peers) or state.now - state.started_at < state.answer_seconds:
        state.unchecked.pop("absent", None)
    else:
        state.unchecked["absent"] = "some ranks run without pghardening"
    for channel in active:
        suspects = _suspects(state, channel) if _is_audited(state, channel) else []
        moment = suspects and _moment(state, channel)
        if suspects and state.suspected_at.get(channel.name) != moment:
            state.open_inquiries += 1
            try:
                yield from differences.trace(state, channel, suspects)
            finally:
                state.open_inquiries -= 1
            state.suspected_at[channel.name] = moment
    yield from rankings.judge(state, is_last=False)


def _moment(state: RankState, channel: Channel) -> object:
    """Returns a value that must change before a suspicion that came to nothing is looked into again."""
    peers = [state.progress_of(channel, rank) for rank in channel.neighbours]
    return channel.position, peers, state.is_leaving, state.now // state.answer_seconds, len(channel.harmless)


def _suspects(state: RankState, channel: Channel) -> Sequence[int]:
    differing = next((rank for rank in channel.neighbours if state.difference_to(channel, rank)), None)
    if differing is not None:
        return [differing]
    return [rank for rank in channel.members if rank != state.rank] if state.is_unbalanced(channel) else []


def finish(state: RankState, channels: Sequence[Channel]) -> Procedure[None]:
    """Audits channels that are about to close until the neighbours have made the last calls too, or time runs out."""
    deadline, pause = state.now + state.answer_seconds, 0.0005
    while True:
        yield from audit(state)
        behind = {rank for each in channels if _is_audited(state, each) for rank in state.not_compared_yet(each)}
        behind |= {rank for each in channels for rank in rankings.awaited(state, each)}
        awaited = sorted(rank for rank in behind if not (state.peers[rank].left or state.peers[rank].is_leaving))
        has_error = any(each.is_error for each in state.undelivered)
        if not (awaited or state.open_inquiries) or has_error or state.now > deadline:
            return
        # The wait is short, since a neighbour may be leaving and never answer.
        yield from questions.ask(state, awaited, AskToPublish(), state.answer_seconds / 30)
        yield Sleep(pause)
        pause = min(2 * pause, 0.1)


def leave_last_calls(state: RankState) -> Procedure[None]:
    """Leaves this rank's last calls in the store, for neighbours that will compare them after it has gone."""
    last = LastCalls({}, {})
    for channel in (each for each in state.channels.values() if _is_audited(state, each) and each.kind != VALUES):
        # Only the group's first member can tell whether the splits balance.
        may_be_unbalanced = channel.has_splits and len(channel.members) <= _FEW_MEMBERS
        if may_be_unbalanced or state.not_compared_yet(channel) or _suspects(state, channel):
            log = last.logs[channel.name] = channel.latest_calls(0, _MOST_LAST_CALLS)
            last.records[channel.name] = [channel.log[log.start + at].record(state.rank) for at in range(len(log.keys))]
    if last.logs:
        yield [put(f"last_calls/{state.rank}", state.encode(last))]
