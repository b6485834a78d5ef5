"""Reaches a job's store from outside the job, without torch."""

from __future__ import annotations

import os
from typing import Any, Sequence

from ..core import host
from ..core.finding import Finding
from ..core.upstream import installed_release
from .analysis import places
from .analysis.causes import analyze
from .io.rendezvous import TLS, is_tls_configured
from .io.runner import Runner
from .io.store import FORWARD, LATEST_RUN, PREFIX
from .io.tcp import Address, TcpStore
from .protocol.actions import StoreDown, delete, read
from .protocol.directory import Directory
from .protocol.gathering import gather
from .protocol.mail import Mail
from .protocol.member import Checks, Member
from .protocol.roll import CALL_KEY, ROLL
from .records.calls import RECENT_CALLS, RecentCall
from .records.encoding import decode
from .records.letters import AskProcess, Roll
from .records.status import LatestRun, Process, Status

__all__ = ["Address", "StoreDown", "places"]


class Visit:
    """Questions a run. Each method may raise StoreDown."""

    def __init__(self, store: TcpStore, latest: LatestRun) -> None:
        self.run = latest.name
        self.world = latest.world
        store.change_run(self.run)
        me = Member(self.run, -1, Process("", os.getpid(), self.world, host.pid_space()), Checks())
        self._directory = Directory(me)
        self._mail = Mail(me, self._directory, f"outside{os.urandom(2).hex()}")
        self._runner = Runner(me.resume, store)

    def __enter__(self) -> Visit:
        return self

    def __exit__(self, *error: object) -> None:
        self._runner.stop()

    def ask_where(self, ranks: Sequence[int], seconds: float) -> list[places.Place]:
        snapshots = self._runner.run(gather(self._directory, self._mail, ranks, seconds))
        self._runner.store.request(list(map(delete, self._mail.used_keys)))
        return places.of(analyze(snapshots), ranks)

    def ask_for_calls(self, most: int, seconds: float) -> dict[int, list[RecentCall]]:
        """Returns the latest calls of each rank that answers."""
        present = self._runner.run(self._directory.present(range(self.world)))
        answers = self._runner.run(self._mail.ask(present, AskProcess(RECENT_CALLS, most), seconds))
        self._runner.store.request(list(map(delete, self._mail.used_keys)))
        return {rank: calls for rank, calls in answers.items() if calls}

    def status_of(self, rank: int) -> Status | None:
        self._runner.run(self._directory.read([rank]))
        return self._directory.statuses.get(rank)


def _connect(address: Address, run: str) -> TcpStore:
    """Assumes that the job runs the torch that is installed here."""
    if is_tls_configured():
        raise StoreDown(TLS)
    return TcpStore(run, address, installed_release("torch"))


def visit(address: Address) -> Visit | None:
    """Returns a visit to the store's latest run, or None if no rank 0 has announced one."""
    store = _connect(address, "")
    latest = None
    try:
        (text,) = store.request([read(LATEST_RUN)])
        latest = decode("", text, LatestRun)
    finally:
        if not latest:
            store.close()
    return Visit(store, latest) if latest else None


def forward(store: Any, address: Address) -> None:
    """Notes the address of the ranks' store in torch's client of another one, for `followed` to find."""
    store.set(f"{PREFIX}{FORWARD[1:]}", str(address))


def followed(address: Address) -> Address:
    """Returns the address of the ranks' store, given that or the endpoint of torchrun's rendezvous."""
    store = _connect(address, "")
    try:
        (text,) = store.request([read(FORWARD)])
    finally:
        store.close()
    return Address.parse(text) or address


def absentees(address: Address) -> Finding | None:
    """Returns what the roll call of a job that has not got through its start has found."""
    store = _connect(address, ROLL)
    try:
        (text,) = store.request([read(CALL_KEY)])
    finally:
        store.close()
    roll = decode(ROLL, text, Roll)
    return roll.absentees if roll else None
