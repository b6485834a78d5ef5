"""Has rank 0 repeat what another rank says about the whole job, since many jobs keep only rank 0's log."""

from __future__ import annotations

from contextlib import suppress

from ...core.finding import Finding
from ...core.limits import LIMITS
from ..records.letters import Echo
from .actions import Log, Procedure, StoreDown
from .directory import Directory
from .mail import Mail


class Echoes:
    def __init__(self, directory: Directory, mail: Mail) -> None:
        self._directory = directory
        self._mail = mail
        mail.handle(Echo, _repeat)

    def log(self, finding: Finding) -> Procedure[None]:
        """For a finding that no other rank logs."""
        logs = yield Log(finding)
        yield from self.send(Echo(finding, logs or []))

    def send(self, echo: Echo) -> Procedure[None]:
        """It hardly waits, since the letter stays in the inbox of a rank 0 that is slow."""
        with suppress(StoreDown):
            rank_0 = yield from self._directory.present([0])
            yield from self._mail.ask(rank_0, echo, LIMITS.async_answer)


def _repeat(echo: Echo) -> Procedure[None]:
    yield Log(echo.finding, unless_in=echo.logs)
