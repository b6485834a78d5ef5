"""Finds the highest and the typical of a group's scores.

Each rank merges its score with its children's standings (see `Standing`) and publishes the result in its status, so the
standings climb the audit's tree with no further requests.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import accumulate

from . import disputes, questions
from .actions import Log, Procedure
from .channel import Channel, Moment
from .records import Standing, Verdict
from .state import RankState

_MOST_SHOWN = 8


def _of_children(state: RankState, channel: Channel) -> dict[int, dict[str, Standing]]:
    every = {rank: state.peers[rank].channels.get(channel.name) for rank in channel.children if rank in state.peers}
    return {rank: progress.standings for rank, progress in every.items() if progress}


def standings(state: RankState, channel: Channel) -> dict[str, Standing]:
    """Returns the standing of this rank and its descendants on each topic."""
    parts = {topic: [Standing(1, score, [score])] for topic, score in channel.scores.items()}
    for theirs in _of_children(state, channel).values():
        for topic, standing in theirs.items():
            parts.setdefault(topic, []).append(standing)
    return {topic: _joined(each) for topic, each in parts.items()}


def _joined(parts: list[Standing]) -> Standing:
    """Merges standings. The typical score is the lower median of their typical scores, weighted by their counts."""
    parts = sorted(parts, key=lambda part: part.typical.value)
    counts = list(accumulate(part.count for part in parts))
    middle = next(part for part, count in zip(parts, counts) if 2 * count >= counts[-1])
    top = sorted((score for part in parts for score in part.top), key=lambda score: (-score.value, score.rank))
    return Standing(counts[-1], middle.typical, top[:_MOST_SHOWN])


def awaited(state: RankState, channel: Channel) -> set[int]:
    """Returns the children that have no score yet on a topic whose judge waits for every score."""
    topics = {topic for topic in channel.scores if channel.judges[topic].is_awaited}
    return {rank for rank, theirs in _of_children(state, channel).items() if topics - set(theirs)} if topics else set()


def judge(state: RankState, is_last: bool) -> Procedure[None]:
    """Judges the standings of the groups whose first member is this rank, and reports any findings."""
    for channel in [each for each in state.channels.values() if each.judges and not each.index]:
        for topic, standing in standings(state, channel).items():
            own = None if topic in channel.judged else channel.judges.get(topic)
            finding = own and own.decide(standing, Moment(state.now, state.period, len(channel.members), is_last))
            if not (own and finding):
                continue
            finding = replace(finding, topic=topic.partition("/")[0])
            channel.judged |= {topic} if own.is_once else set()
            if own.is_error or (own.is_once and not own.is_awaited):
                verdict = Verdict(channel=channel.name, finding=finding, is_error=own.is_error)
                yield from disputes.inquire(state, topic, partial(_tell_all, state, channel, verdict))
            else:
                yield Log(finding)


def _tell_all(state: RankState, channel: Channel, verdict: Verdict) -> questions.Investigation[Verdict]:
    return verdict, (yield from state.present(channel.members))
