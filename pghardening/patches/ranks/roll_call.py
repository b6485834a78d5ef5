from __future__ import annotations

import os
import socket
import time
from typing import Any, Iterator
from urllib.parse import parse_qsl, urlparse

from ...calls.table import DESTROY, INIT
from ...core import text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, fault
from ...core.upstream import dist, torch_release
from ...ranks import lifetime, session
from ...ranks.io import rendezvous
from ...ranks.io.driver import Driver
from ...ranks.io.tcp import TcpStore
from ...ranks.protocol import roll
from ...ranks.protocol.actions import Procedure, Sleep, StoreDown
from ...ranks.protocol.node import Node

PATCH = Patch(
    __name__,
    harm=Harm.HANG,
    symptom="`init_process_group` hangs, and at last says how many clients have joined, but not which.",
    cause="The store counts its clients, and knows neither their ranks nor their world sizes.",
    remedy="When the call stalls or fails, names the ranks that have not come, two processes with one rank, and "
    "world sizes that differ. The roll is called in the background, so a healthy start waits for nothing.",
    affected="Every torch release, with a TCPStore. The patch needs torch 1.10 or later.",
    link="https://docs.pytorch.org/docs/stable/distributed.html#initialization",
)
PATCH.probe(lifetime.require_store)

_DELAY_SECONDS, _CERTAIN_SECONDS = 0.5, 5
_calls: list[_RollCall] = []


class _RollCall:
    def __init__(self, address: tuple[str, int], rank: int, world: int) -> None:
        node = Node(roll.RUN, rank, world)
        node.about = {"host": text.printable(socket.gethostname()), "pid": os.getpid()}
        self.address, self.started = address, time.monotonic()
        self.attendance = roll.Attendance(node, os.urandom(6).hex())
        self.driver = Driver(node, TcpStore(roll.RUN, address, torch_release()))
        self.driver.start([self._attend, self._watch], lambda error: fault([PATCH], error), "pghardening-roll")

    def _attend(self) -> Procedure[None]:
        yield Sleep(_DELAY_SECONDS)
        yield from self.attendance.attend()

    def _watch(self) -> Procedure[None]:
        attendance, has_logged = self.attendance, False
        while True:
            yield Sleep(_DELAY_SECONDS)
            session.remarks[:] = attendance.summary["lines"] if attendance.summary else []
            waited = time.monotonic() - self.started
            # Ranks that are missing may only be late. Those that contradict each other will never meet.
            is_certain = attendance.summary and attendance.summary["is_certain"]
            limit = min(PATCH.settings.stall_seconds, _CERTAIN_SECONDS if is_certain else float("inf"))
            speaks = bool(attendance.summary) and (attendance.is_leading or attendance.node.rank == 0)
            if self.driver.store.down:
                speaks = attendance.node.rank == 1
            if speaks and waited > limit and not (attendance.has_joined or has_logged):
                has_logged = True
                PATCH.log(*self.describe(f"has waited {waited:.0f} s", "stall"))

    def describe(self, what: str, kind: str) -> tuple[str, str, dict[str, Any]]:
        summary = self.attendance.summary or {
            "cause": f"no store answers at {text.printable(self.address[0])}:{self.address[1]}",
            "lines": [],
            "fix": "see that rank 0 or the launcher has started, and that MASTER_ADDR and MASTER_PORT name it.",
            "suspects": [0],
        }
        head = f"init_process_group {what} on rank {self.attendance.node.rank}: {summary['cause']}"
        finding = {**summary, "kind": kind, "identity": summary["cause"]}
        return "\n".join([head, *summary["lines"]]), summary["fix"], finding


def _open(invocation: Invocation) -> _RollCall | None:
    store, method = invocation["store"], invocation["init_method"] or "env://"
    address, numbers = rendezvous.tcp_address(store, method), []
    for name in ("rank", "world_size"):
        given = -1 if invocation[name] is None else invocation[name]
        typed = str(given) if given != -1 else dict(parse_qsl(urlparse(method).query)).get(name)
        numbers.append((typed or os.environ.get(name.upper(), "")).strip())
    if not address or not all(map(str.isdecimal, numbers)) or numbers[1] == "1" or rendezvous.is_tls_configured():
        return None
    try:
        rendezvous.refuse_unknown_protocol(store)
    except (StoreDown, RuntimeError):
        return None
    return _RollCall(address, *map(int, numbers))


@PATCH.guard(INIT)
def call_the_roll(invocation: Invocation) -> Iterator[None]:
    if dist.is_initialized() or str(invocation["backend"]).lower() in ("fake", "mpi"):
        return
    _end()
    call = _open(invocation)
    if not call:
        return
    _calls.append(call)
    yield
    if invocation.error is None:
        call.attendance.has_joined = True
        return
    _end()
    is_explained = call.attendance.summary["suspects"] if call.attendance.summary else call.driver.store.down
    if isinstance(invocation.error, (RuntimeError, TimeoutError)) and is_explained:
        problem, fix, finding = call.describe("failed", "start")
        PATCH.replace(invocation.error, problem, fix, finding)


def _end(invocation: Invocation | None = None) -> None:
    if not invocation or invocation["group"] in (None, dist.group.WORLD):
        session.remarks.clear()
        while _calls:
            _calls.pop().driver.stop(wait=False)


PATCH.guard(DESTROY)(_end)
PATCH.tear_downs.append(_end)
