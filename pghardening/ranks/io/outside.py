"""Reaches a job's store from outside the job, without torch."""

from __future__ import annotations

import os

from ...core.upstream import installed_release
from ..protocol import records
from ..protocol.actions import StoreDown, read
from ..protocol.state import Checks, RankState
from .driver import Driver
from .rendezvous import TLS, is_tls_configured
from .store import LATEST_RUN
from .tcp import TcpStore


def connect(address: tuple[str, int], run: str = "") -> TcpStore:
    """Returns a client for the store at that address, assuming that the job runs the torch that is installed here."""
    if is_tls_configured():
        raise StoreDown(TLS)
    return TcpStore(run, address, installed_release("torch"))


def find_job(address: tuple[str, int]) -> tuple[RankState, Driver] | None:
    """Returns a state and a driver for questioning the store's latest run, or None if no rank 0 has announced one.

    The state has the rank -1, since this process is not a member of the job.
    """
    store, latest = connect(address), None
    try:
        latest = records.decode("", store.request([read(LATEST_RUN)])[0], records.LatestRun)
    finally:
        if not latest:
            store.close()
    if not latest:
        return None
    store.change_run(latest.name)
    state = RankState(latest.name, -1, records.Process("", os.getpid(), latest.world), Checks())
    state.address = f"outside{os.urandom(2).hex()}"
    return state, Driver(state.resume, store)
