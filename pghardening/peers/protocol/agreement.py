"""The *agreement* settles, once for a run, which repairs every rank makes. Some are wrong on only a part of the ranks.

A rank that won't make a repair objects to it, before it counts itself in at the meeting. So once all have arrived, each
rank reads the same objections. The only race is between the last arrival and a rank that gives up waiting for it. Each
rank therefore votes on whether all have arrived, and the first vote holds for everyone.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

from ...core.limits import LIMITS
from .actions import Clocked, Procedure, Sleep

# What a vote adds to the one counter, from which both tallies can be read
_YES = 1
_NO = 1 << 32
_LATE = "late"


class Ballot(NamedTuple):
    repairs: Sequence[str] = ()  # all that need an agreement
    refused: Sequence[str] = ()  # those that this rank won't make
    is_late: bool = False  # pghardening was enabled after init_process_group


NO_BALLOT = Ballot()


class Agreement:
    def __init__(
        self,
        ballot: Ballot,
        world: int,
        count: Callable[[str, int], Procedure[int]],
        final_count: Callable[[str], Procedure[int]],
        clock: Clocked,
    ) -> None:
        self.repairs: set[str] | None = None  # the result, once it is known
        self._ballot = ballot
        self._world = world
        self._count = count
        self._final_count = final_count
        self._clock = clock

    @property
    def counters(self) -> list[str]:
        return ["votes", "first vote", "objections", *(f"against/{each}" for each in (_LATE, *self._ballot.repairs))]

    def object(self) -> Procedure[None]:
        self.repairs = None
        objections = list(self._ballot.refused)
        if self._ballot.is_late:
            objections.append(_LATE)
        for name in objections:
            yield from self._count(f"against/{name}", 1)
        if objections:
            yield from self._count("objections", 1)

    def settle_if_known(self, have_all_arrived: bool, has_met_all: bool) -> Procedure[None]:
        """A peer that the backend has connected, and that has not arrived, was started without pghardening."""
        is_known = have_all_arrived or (has_met_all and not self._ballot.is_late)
        if is_known and self.repairs is None:
            yield from self._settle(have_all_arrived)

    def settle_within(self, seconds: float) -> Procedure[None]:
        """Waits for the ranks that have not arrived. They may be late, or may run without pghardening."""
        deadline = self._clock.now + seconds
        pause = 0.002
        while self.repairs is None:
            has_vote_begun = yield from self._count("votes", 0)
            have_all_arrived = (yield from self._count("arrived", 0)) >= self._world
            if have_all_arrived or has_vote_begun or self._clock.now >= deadline:
                yield from self._settle(have_all_arrived)
            else:
                yield Sleep(pause + self._world / 1000)
                pause = min(2 * pause, 0.1)

    def _settle(self, have_all_arrived: bool) -> Procedure[None]:
        if (yield from self._vote(_YES if have_all_arrived else _NO)) == _YES:
            self.repairs = yield from self._unopposed()
        else:
            self.repairs = set()

    def _vote(self, vote: int) -> Procedure[int]:
        """Casts this rank's vote, and returns the run's first."""
        total = yield from self._count("votes", vote)
        if total == vote:
            yield from self._count("first vote", vote)
        against, in_favour = divmod(total, _NO)
        if not (against and in_favour):
            return vote
        deadline = self._clock.now + LIMITS.first_vote
        while self._clock.now < deadline:
            first = yield from self._count("first vote", 0)
            if first:
                return first
            yield Sleep(0.01)
        return _NO

    def _unopposed(self) -> Procedure[set[str]]:
        if not (yield from self._count("objections", 0)):
            return set(self._ballot.repairs)
        # Ranks that were enabled in time don't wait for late ones, so such a mix must not depend on who is faster.
        if 0 < (yield from self._final_count(f"against/{_LATE}")) < self._world:
            return set()
        agreed = set()
        for name in self._ballot.repairs:
            if not (yield from self._final_count(f"against/{name}")):
                agreed.add(name)
        return agreed
