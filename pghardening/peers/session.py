"""The life of the cross-rank checks: from the default group's creation to its end, with one daemon thread."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from ..calls import groups, plans
from ..core.patch import Patch, load_patches, logger
from . import recorder, snapshot
from .agreement import Agreement
from .board import Board, StoreDown, read
from .hangs import Hangs, Wait
from .ledger import Draft, Entry, Ledger, waits
from .post import Message, Post
from .rendezvous import open_board

_RETRY_SECONDS = 10
_JOIN_SECONDS = 0.25

current: Session | None = None


def patches() -> tuple[Patch, Patch]:
    return load_patches()["rank_agreement"], load_patches()["hang_report"]


class Session:
    def __init__(self, board: Board, rank: int, world: int) -> None:
        agreement_patch, hang_patch = self.patches = patches()
        self.rank = rank
        self.post = Post(board, rank, world)
        self.ledger = Ledger(world)
        self.agreement = Agreement(agreement_patch, self.post, self.ledger)
        self.hangs = Hangs(hang_patch, self.post, self._snapshot)
        self.compares, self.reports = agreement_patch.mode != "off", hang_patch.mode != "off"
        self.patch = agreement_patch if self.compares else hang_patch  # which owns our faults
        self.handles: WeakKeyDictionary[Any, Draft] = WeakKeyDictionary()  # of async calls
        self.unseen_failures = 0  # threads whose wait has just failed, for an operation that no wrapper saw
        self.stall_seconds = hang_patch.settings.stall_seconds
        self.backends: set[str] = set()
        self.follow_groups()
        self._card = {"strict": agreement_patch.mode == "strict"}
        with suppress(StoreDown):
            self.post.publish(self._card)
            self._await_company()
        self.post.watcher = threading.Thread(target=self._watch, name="pghardening", daemon=True)
        self.post.watcher.start()

    def _await_company(self) -> None:
        """A rank that exits at once, above all the store's host, would cut off those that are still joining."""
        everyone, deadline, pause = range(self.post.world), time.monotonic() + _JOIN_SECONDS, 0.001
        if self.rank == 0 or len(everyone) <= 8:
            while self.post.present(everyone) and len(self.post.cards) < len(everyone) and time.monotonic() < deadline:
                time.sleep(pause)
                pause *= 1.5

    def _snapshot(self) -> Message:
        return snapshot.take(self.ledger, self.rank, self.unseen_failures > 0, self.agreement.disputes.refusals())

    def remember(self, handle: Any, draft: Draft) -> None:
        with suppress(TypeError):  # another library's handle may not take a weak reference
            self.handles[handle] = draft

    def follow_groups(self) -> None:
        self.ledger.follow_groups()
        self.backends = {channel.backend for channel in self.ledger.channels.values() if channel.backend}
        for group in groups.every():
            if "nccl" in group.backends.values():
                # NCCL's watchdog ends the process at the timeout, so the report must be out before.
                timeout = getattr(getattr(group.backend_object("nccl"), "options", None), "_timeout", None)
                self.stall_seconds = min(self.stall_seconds, timeout.total_seconds() / 2 if timeout else float("inf"))

    def _watch(self) -> None:
        board, next_tick, retry_at = self.post.board, 0.0, 0.0
        while not board.closed.is_set():
            try:
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + min(2.0, max(0.02, self.stall_seconds / 8))
                    self._tick()
                if not board.down:
                    self.post.serve(next_tick - time.monotonic())
                    self.agreement.look_into_suspects()
                elif time.monotonic() < retry_at:
                    board.closed.wait(next_tick - time.monotonic())
                else:
                    retry_at = time.monotonic() + _RETRY_SECONDS
                    board.request(read(f"card/{self.rank}"), retry=True)
                    self.post.publish(self._card)
            except StoreDown as reason:
                if not board.closed.is_set():
                    for patch in self.patches:
                        patch.unchecked = str(reason)
            except Exception as fault:
                if not board.closed.is_set():
                    self.patches[self.reports].fault(fault)
                    board.closed.wait(1)

    def _tick(self) -> None:
        if self.reports:
            watched: list[Wait] = list(waits().items())
            watched += [mark for backend in self.backends for mark in recorder.unfinished(backend)]
            self.hangs.watch(watched, self.stall_seconds, self._describe)

    def _describe(self, wait: Wait) -> Message | None:
        if isinstance(wait[1], Entry):
            return snapshot.wait_of(wait[1], wait[0], self.rank)
        # Operations can finish out of order, so the mark of an idle group can look pending.
        return next(iter(snapshot.pending(self.ledger, only=wait[:2])), None)

    def close(self, how: str) -> None:
        if not waits():
            self.hangs.note_ended()
        with suppress(StoreDown):
            self.post.publish({"left": how})
        self.post.board.close()
        if self.post.watcher and self.post.watcher is not threading.current_thread():
            self.post.watcher.join(2)
        self.ledger.clear()
        self.handles.clear()


def start(given_store: Any = None) -> None:
    """Does nothing without a default group of several ranks, or if the session has started already."""
    global current
    group = None if current else groups.find(None)
    if group and group.size > 1 and group.handle not in groups.inherited:
        for patch in patches():
            patch.unchecked = ""
        try:
            current = Session(open_board(group.rank, given_store), group.rank, group.size)
        except StoreDown as reason:
            for patch in patches():
                patch.unchecked = str(reason)
        plans.forget_calls_and_destroyed_groups()


def stop(how: str = "can't be asked: pghardening was disabled there") -> None:
    global current
    session, current = current, None
    if session:
        plans.forget_calls_and_destroyed_groups()
        session.close(how)


@atexit.register
def _at_exit() -> None:
    if current:
        for unsaid in current.agreement.disputes.unsaid():
            logger.warning("%s", unsaid)
        error = getattr(sys, "last_value", None)
        stop(f"has exited{f' with {type(error).__name__}' if error else ''}")


def _after_fork() -> None:
    global current
    if current:
        current.post.board.abandon()
        groups.inherited.append(current)  # freeing it would free groups, whose threads are not here to join
        current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
