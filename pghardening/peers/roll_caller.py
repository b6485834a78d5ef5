"""Runs the roll call in the background while `init_process_group` waits."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any, Iterator
from urllib.parse import parse_qsl, urlparse

from ..core import text
from ..core.finding import Finding
from ..core.guards import Invocation
from ..core.limits import LIMITS
from ..core.patch import Patch, Unsupported, fault
from ..core.upstream import torch_release
from . import beginning
from .io import rendezvous
from .io.runner import Runner
from .io.tcp import Address, TcpStore
from .protocol.actions import Procedure, Sleep, StoreDown
from .protocol.roll import ROLL


class RollCaller:
    def __init__(self, patch: Patch, address: Address, rank: int, world: int, is_host_silent: bool) -> None:
        startup = beginning.startup_of(rank, world)
        store = TcpStore(ROLL, address, torch_release())
        store.keeps_connection = False
        self.roll_call = startup.meeting.roll_call
        self._patch = patch
        self._address = address
        self._rank = rank
        self._is_host_silent = is_host_silent
        self._runner = Runner(startup.meeting.resume, store, startup.lock)
        self._runner.start([self._attend, self._watch], lambda error: fault([patch], error))

    def _attend(self) -> Procedure[None]:
        yield Sleep(LIMITS.roll_delay)
        yield from self.roll_call.attend(self._is_host_silent)

    def _watch(self) -> Procedure[None]:
        started = time.monotonic()
        has_logged = False
        while True:
            yield Sleep(LIMITS.roll_delay)
            waited = time.monotonic() - started
            if not has_logged and waited > self._limit() and self._is_this_ranks_to_tell():
                has_logged = True
                self._patch.log(self.describe(f"has waited {waited:.0f} s", "stall"))

    def _limit(self) -> float:
        """Ranks that are missing may only be late. Those that contradict each other will never meet."""
        stall_seconds = self._patch.settings.stall_seconds
        if self.roll_call.roll and self.roll_call.roll.is_certain:
            return min(stall_seconds, LIMITS.contradiction)
        return stall_seconds

    def _is_this_ranks_to_tell(self) -> bool:
        if self.roll_call.is_start_over:
            return False
        if self._runner.store.down:
            return self._rank == 1
        return self.roll_call.absentees is not None and (self.roll_call.is_calling or self._rank == 0)

    @property
    def has_a_cause(self) -> bool:
        if self.roll_call.absentees:
            return bool(self.roll_call.absentees.suspects)
        return bool(self._runner.store.down)

    def describe(self, what: str, kind: str) -> Finding:
        found = self.roll_call.absentees
        if not found:
            cause = f"no store answers at {text.printable(self._address.host)}:{self._address.port}"
            fix = "see that rank 0 or the launcher has started, and that MASTER_ADDR and MASTER_PORT name it."
            found = Finding(cause, fix, identity=cause, suspects=[0])
        return replace(found, kind=kind, problem=f"init_process_group {what} on rank {self._rank}: {found.problem}")

    def note_success(self) -> None:
        with self._runner.lock:
            self.roll_call.note_the_end_of_the_start()

    def stop(self) -> None:
        self._runner.stop(wait=False)


def require_brief_connections(module: Any) -> None:
    if not rendezvous.is_hanging_up_safe():
        raise Unsupported("needs the store of torch 1.11 or later")


def start(patch: Patch, init: Invocation) -> RollCaller | None:
    """Returns None if the call does not show a TCPStore that we can speak to, or has no peers."""
    store = init["store"]
    method = init["init_method"] or "env://"
    address = rendezvous.tcp_address(store, method)
    rank = _number("rank", init, method)
    world = _number("world_size", init, method)
    if not address or rank is None or world in (None, 1) or rendezvous.is_tls_configured():
        return None
    try:
        rendezvous.refuse_unknown_protocol(store)
    except (StoreDown, RuntimeError):
        return None
    # An old TCPStore keeps the interpreter lock on its host until every rank has connected.
    is_on_rank_0 = store is None and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return RollCaller(patch, address, rank, world or 0, is_on_rank_0 and torch_release() < (2, 4))


def _number(name: str, init: Invocation, method: str) -> int | None:
    typed = next(filter(None, _sources(name, init, method)), "").strip()
    return int(typed) if typed.isdecimal() else None


def _sources(name: str, init: Invocation, method: str) -> Iterator[str | None]:
    """Yields what torch looks at for that argument, in its order."""
    if init[name] not in (None, -1):
        yield str(init[name])
    yield dict(parse_qsl(urlparse(method).query)).get(name)
    yield os.environ.get(name.upper())
