"""A rank's part in the protocol, from the default group's creation to its end."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any, Callable
from weakref import WeakKeyDictionary

from ..calls import groups, known, operators
from ..core import callsite, machine, reports, text
from ..core.patch import Patch, fault
from ..core.upstream import C10D, c10d
from .io.driver import Driver
from .io.rendezvous import open_store
from .io.store import Store
from .protocol import audit, hangs, life, mail
from .protocol.actions import Message, Procedure, Result, StoreDown, put
from .protocol.channel import CREATIONS, Channel, Entry
from .protocol.node import Node
from .routes import Route, Routes

_FEW_RANKS = 256
_FAILING_SECONDS = 10
_FILE_AUDIT_SECONDS = 5.0  # a FileStore's file grows with every write

users: dict[str, Patch] = {}  # the patches that need a session
observers: list[Callable[[], list[str]]] = []  # add notes to this rank's stack in a report
remarks: list[str] = []  # for a report that finds ranks missing from the session
current: Session | None = None
_why_none = ""


def active_users() -> list[Patch]:
    return [patch for patch in users.values() if patch.is_active(C10D)]


def is_on(name: str) -> bool:
    return name in users and users[name].is_active(C10D)


class Session:
    def __init__(self, store: Store, rank: int, world: int) -> None:
        settings = active_users()[0].settings
        mode = users["rank_agreement"].mode if is_on("rank_agreement") else "off"
        node = self.node = Node(store.run, rank, world, mode, settings.stall_seconds if is_on("hang_report") else None)
        node.about = {"host": text.printable(socket.gethostname()), "pid": os.getpid()}
        node.about["patches"] = [patch.name for patch in active_users()]
        node.about["last"] = f"init_process_group at {callsite.user_line()}"
        node.sees_every_launch, node.started_at = operators.is_possible(), time.monotonic()
        if store.grows:
            node.audit_seconds = _FILE_AUDIT_SECONDS
        self.driver, self.routes, self._stalls = Driver(node, store), Routes(node), hangs.Stalls(node)
        self.driver.observe, self.driver.log, self.lock = self._observe, self.log, self.driver.lock
        self.creations = Route(Channel("new_group", CREATIONS, "the job", range(world), rank))
        self.creations.channel.offset = getattr(getattr(c10d, "_world", None), "group_count", 0)  # of a late enable
        node.channels["new_group"] = self.creations.channel
        self.handles: WeakKeyDictionary[Any, Entry] = WeakKeyDictionary()  # of async calls
        self.lines: set[str] = set()  # that have launched a call
        self.backward_site = ""  # while one runs: autograd's threads have no line of their own
        self._oom_kills = machine.oom_kills()
        self._job_store = c10d._get_default_store()  # if this process hosts it, it lasts until we have left
        for handle in list(groups.registry("pg_map")):
            # After a late enable: torch numbers or hashes the names of the groups that it makes for the job.
            if set(str(groups.registry("pg_names").get(handle))) <= set("0123456789abcdef"):
                self.routes.adopt(handle)

    def start(self) -> None:
        node = self.node
        self.attempt(audit.publish(node))
        if node.rank == 0:
            with suppress(StoreDown):  # for `pghardening inspect`
                self.driver.store.request([put("/job", node.encode({"world": node.world}))])
        procedures = [partial(life.serve, node), partial(life.watch, node, self._stalls)]
        self.driver.start(procedures, lambda error: fault(active_users(), error), "pghardening")

    def attempt(self, procedure: Procedure[Result]) -> Result | None:
        """None if the store is down."""
        try:
            return self.driver.run(procedure)
        except StoreDown:
            return None

    def hurry(self) -> None:
        """Brings the next audit forward, where the store can bear that."""
        if self.node.world <= _FEW_RANKS:
            self.driver.wake()

    def _observe(self) -> Message:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return {
            "stack": callsite.stack(frame) if frame else [],
            "place": callsite.user_place(frame) if frame else "",
            "remarks": list(remarks),
            "notes": [note for observer in observers for note in observer()],
            "oom_kills": machine.oom_kills() - self._oom_kills,
        }

    @staticmethod
    def log(finding: Message) -> None:
        if is_on(finding["patch"]):
            users[finding["patch"]].log(finding["problem"], finding["fix"], finding)

    def settle(self) -> None:
        """Raises or warns, on the job's own thread, of the verdicts that are due."""
        with suppress(IndexError):
            while True:
                self.pronounce(self.node.due.pop(0))

    def pronounce(self, verdict: Message) -> None:
        patch = users[verdict["patch"]]
        if verdict["is_error"] and patch.mode != "warn":
            self.attempt(mail.linger(self.node))
            patch.refuse(verdict["problem"], verdict["fix"], finding=verdict)
        patch.warn(verdict["problem"], verdict["fix"], verdict["doubt"], verdict)

    @property
    def is_failing(self) -> bool:
        """Then peers may be gone, and are not waited for."""
        return time.monotonic() - self.node.failed_at < _FAILING_SECONDS

    def finish_audit(self, group: groups.Group) -> None:
        """For a group that is about to be destroyed."""
        names = {each.name for each in self.routes.of_group(group)}
        channels = [each for each in list(self.node.channels.values()) if each.group in names and each.position]
        # On Gloo the gate has compared every call, unless it has stood aside.
        if not self.is_failing and any(each.backend != "gloo" or self.node.unchecked for each in channels):
            self.attempt(audit.finish(self.node, channels))

    def close(self, how: str, is_clean: bool) -> None:
        try:
            self.attempt(life.leave(self.node, self._stalls, how, is_clean and not self.is_failing))
        finally:
            self.driver.stop()
            self.routes.drop(everything=True)
            self._job_store = None


def unchecked() -> str:
    if not current:
        group = groups.look_up(groups.default()) if active_users() else None
        is_shrunk = group and group.size > 1 and group.is_known
        return (_why_none or "the default group was not made by init_process_group") if is_shrunk else ""
    reasons = [current.driver.store.down, *list(current.node.unchecked.values())[:3]]
    if not current.node.sees_every_launch:
        reasons.append("this release shows only the calls of torch.distributed's functions, and allows no audit")
    return "; ".join(filter(None, reasons))


def start(given_store: Any = None) -> None:
    """Does nothing without a default group of several ranks, or if the session has started already."""
    global current, _why_none
    group = None if current else groups.look_up(groups.default())
    if not group or group.size == 1 or group.handle in groups.inherited or set(group.backends.values()) == {"fake"}:
        return
    try:
        if group.is_reconfigurable:
            raise StoreDown("the members of the default group can change in place")
        session = Session(open_store(group.rank, group.size, given_store), group.rank, group.size)
    except StoreDown as reason:
        _why_none = str(reason)
        return
    reports.run, reports.rank = session.node.run, group.rank
    known.calls.clear()
    session.start()
    current, _why_none = session, ""


def stop(how: str = "has disabled pghardening", is_clean: bool = False) -> Session | None:
    global current
    session = current
    if session:
        try:
            session.close(how, is_clean)
        finally:
            current = None
    return session


def _after_fork() -> None:
    global current
    if current:
        current.driver.store.abandon()
        groups.inherited.append(current)  # freeing it would free groups, whose threads are not here to join
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
