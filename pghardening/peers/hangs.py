"""Notices a call that waits too long, and gets one report for the whole job."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterable, Sequence, Tuple

from ..core.errors import message
from ..core.patch import Patch, logger
from . import report
from .board import StoreDown
from .post import Message, Post

# A thread and its entry, or a mark of the recorder. A fourth item only restarts the clock when it changes.
Wait = Tuple[Any, ...]

_REUSE_SECONDS = 30
_MOST_COVERED = 64


class Hangs:
    def __init__(self, patch: Patch, post: Post, snapshot: Callable[[], Message]) -> None:
        self.patch, self.post, self.snapshot = patch, post, snapshot
        self._since: dict[Wait, float] = {}  # when the watcher first saw each current wait
        self._reported: set[Wait] = set()
        self._logged: dict[Wait, tuple[str, float]] = {}  # the waits that this rank has logged a report on
        self._last: Message | None = None
        post.handlers["snapshot"] = lambda question: self.snapshot()
        post.listeners["hang"] = self._on_outcome

    def watch(self, waits: Iterable[Wait], limit: float, describe: Callable[[Wait], Message | None]) -> None:
        """On the watcher, at each tick. `describe` is asked only about a wait that has lasted `limit` seconds."""
        now = time.monotonic()
        self._since = {wait: self._since.get(wait, now) for wait in waits}
        self._reported &= set(self._since)
        going_on = {wait[:3] for wait in self._since}
        self.note_ended([wait for wait in list(self._logged) if wait[:3] not in going_on])
        for wait, since in self._since.items():
            if now - since >= limit and wait not in self._reported:
                self._reported.add(wait)
                described = describe(wait)
                if described and not self._covers(described):
                    self._log_stall(wait, described, since)

    def _log_stall(self, wait: Wait, described: Message, since: float) -> None:
        waited, name = time.monotonic() - since, report.describe(described)
        outcome = self._inquire(False, self._last)
        if outcome["leader"] == self.post.rank and outcome["lines"]:
            self.patch.fired += 1
            self._logged[wait] = name, since
            problem = "\n".join([f"{name} has waited {waited:.0f} s. The job goes on.", *outcome["lines"]])
            fix = f"{report.FIX} If this wait is normal, raise PGHARDENING_STALL_SECONDS."
            logger.warning("%s", message(self.patch.name, problem, fix))

    def note_ended(self, waits: Iterable[Wait] | None = None) -> None:
        for wait in list(self._logged) if waits is None else waits:
            name, since = self._logged.pop(wait, ("", 0))
            if name:
                logger.warning(
                    "pghardening[%s]: %s completed after about %.0f s",
                    self.patch.name,
                    name,
                    time.monotonic() - since,
                )

    def note_failed(self) -> None:
        """So that no line will say that the wait has completed."""
        self._logged.clear()

    def explain(self, wait: Message | None, is_lost_connection: bool) -> list[str]:
        """The report for a wait that has failed. Ranks that fail together share one."""
        time.sleep(0.1)  # for those ranks to get here too
        last = self._last
        is_recent = last and last["has_failed"] and time.monotonic() - last["at"] < _REUSE_SECONDS
        if last and is_recent and (is_lost_connection or (wait and self._covers(wait))):
            return list(last["lines"])
        return list(self._inquire(True, last)["lines"])

    def _covers(self, wait: Message) -> bool:
        return bool(self._last and wait["position"] is not None and report.call_key(wait) in self._last["covered"])

    def _inquire(self, has_failed: bool, before: Message | None) -> Message:
        def investigate() -> tuple[Message, Sequence[int]]:
            # One that came in meanwhile is better than ours, for which some ranks would have left already.
            return (self._last, []) if self._last and self._last is not before else self._investigate(has_failed)

        try:
            outcome = self.post.inquire("hang", "hang", investigate)
        except StoreDown:
            outcome = None
        if outcome or self._last is not before:
            return outcome or self._last or {}
        lines = report.lay_out({self.post.rank: self.snapshot()}, {}, 0)
        if self.post.board.down:
            lines.append(
                "  No other rank can be asked, because the store does not answer. Its host, which is rank 0 or the "
                "launcher unless you chose another, may be dead or frozen."
            )
        return {"lines": lines, "leader": self.post.rank}

    def _investigate(self, has_failed: bool) -> tuple[Message, Sequence[int]]:
        everyone = range(self.post.world)
        snapshots = self.post.ask(self.post.present(everyone, fresh=True), {"kind": "snapshot"}, self.post.patience)
        if self.post.board.down:
            raise StoreDown(self.post.board.down)
        snapshots = {rank: snapshot for rank, snapshot in snapshots.items() if snapshot}
        self.post.present([rank for rank in everyone if rank not in snapshots], fresh=True)  # they may have just left
        covered = list({report.call_key(wait) for snapshot in snapshots.values() for wait in snapshot["waits"]})
        lines = report.lay_out(snapshots, self.post.cards, self.post.world) if covered else []
        return {"lines": lines, "covered": covered[:_MOST_COVERED], "has_failed": has_failed}, list(snapshots)

    def _on_outcome(self, outcome: Message) -> None:
        self._last = {**outcome, "at": time.monotonic()}
        self._reported |= set(self._since)
        if outcome["has_failed"]:
            self.note_failed()
