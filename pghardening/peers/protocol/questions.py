"""Asks ranks about their processes, after something has gone wrong."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Sequence

from ...core.finding import Finding
from ...core.limits import LIMITS
from ..analysis import differences
from ..records.letters import AskProcess
from ..records.profiles import PROFILE
from .actions import Examine, Procedure, StoreDown
from .directory import Directory
from .mail import Mail
from .member import Member

_WITNESSES = 3


class Questions:
    def __init__(self, me: Member, directory: Directory, mail: Mail) -> None:
        self._me = me
        self._directory = directory
        self._mail = mail
        mail.handle(AskProcess, _answer)

    def ask(self, ranks: Sequence[int], question: AskProcess) -> Procedure[dict[int, Any]]:
        """Returns the answers that come in time, by rank. This rank may be among those that are asked."""
        answers: dict[int, Any] = {}
        with suppress(StoreDown):
            present = yield from self._directory.present(ranks)
            seconds = LIMITS.telling + self._me.store_pace.allowance
            answers = yield from self._mail.ask(self._directory.not_silent(present), question, seconds)
        if self._me.rank in ranks:
            answers[self._me.rank] = yield from _answer(question)
        return {rank: answer for rank, answer in sorted(answers.items()) if answer is not None}

    def differences(self, suspects: Sequence[int], others: Sequence[int]) -> Procedure[list[str]]:
        """Returns lines on how the first suspect differs from a few of the others."""
        excluded = set(suspects)
        witnesses = spread([rank for rank in others if rank not in excluded], _WITNESSES)
        if not self._me.checks.compares_profiles or not suspects or not witnesses:
            return []
        rank = suspects[0]
        profile = (yield from self.ask([rank], AskProcess(PROFILE))).get(rank)
        if not profile:
            return []
        profiles = yield from self.ask(witnesses, AskProcess(PROFILE, list(profile.sources)))
        return differences.lines(rank, profile, profiles) if profiles else []

    def add_the_differences(self, finding: Finding, parties: Sequence[Sequence[int]]) -> Procedure[None]:
        """`parties` are sets of ranks that are alike, the largest first. Without suspects, two are compared."""
        suspects = finding.suspects or (parties[1] if len(parties) > 1 else [])
        others = next((each for each in parties if not set(each) <= set(suspects)), [])
        finding.problem = "\n".join([finding.problem, *(yield from self.differences(suspects, others))])


def spread(ranks: Sequence[int], most: int) -> list[int]:
    """Picks ranks that lie far apart, and so are likely to be on different hosts."""
    if len(ranks) <= most:
        return list(ranks)
    return [ranks[at * (len(ranks) - 1) // (most - 1)] for at in range(most)]


def _answer(question: AskProcess) -> Procedure[Any]:
    return (yield Examine(question))
