"""Mail between ranks. Each has an inbox in the store, on which its watcher thread sleeps."""

from __future__ import annotations

import itertools
import json
import threading
import time
from contextlib import suppress
from typing import Any, Callable, Dict, Iterable, Optional, Sequence

from .board import Board, StoreDown, add, delete, put, read, swap

Message = Dict[str, Any]
Handler = Callable[[Message], Optional[Message]]  # returns the reply, or None to be called again shortly

_RECOUNT_SECONDS = 15  # a steady job's only request: has a bell been missed?
_GAP_SECONDS = 2
_MOST_AT_ONCE = 4096


class Post:
    def __init__(self, board: Board, rank: int, world: int) -> None:
        self.board, self.rank, self.world = board, rank, world
        self.handlers: dict[str, Handler] = {"outcome": self._on_outcome}
        self.listeners: dict[str, Callable[[Message], None]] = {}  # by subject, for the outcomes of inquiries
        self.watcher: threading.Thread | None = None
        self.patience = 1.5 + world / 400  # how long a live rank may take to answer
        self.silent: set[int] = set()  # ranks that let a question go unanswered, until we hear from them
        self.cards: dict[int, Message] = {}
        self._changed = threading.Condition()
        self._numbers = itertools.count(1)
        self._replies: dict[int, dict[int, Message]] = {}
        self._outcomes: dict[str, list[Message]] = {}
        self._deferred: list[Message] = []
        self._heard: Message | None = None  # the last outcome
        self._next, self._recount_at = 1, time.monotonic() + _RECOUNT_SECONDS
        self._gap: tuple[int, float] | None = None  # mail up to here was announced then, and is not there

    def encode(self, message: Message) -> str:
        return json.dumps({**message, "job": self.board.prefix, "from": self.rank})

    def decode(self, text: str) -> Message | None:
        """None for anything that this run did not write."""
        try:
            message = json.loads(text or "0")
        except (ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) and message.get("job") == self.board.prefix else None

    # Who is there

    def publish(self, card: Message) -> None:
        self.board.request(put(f"card/{self.rank}", self.encode(card)))

    def present(self, ranks: Sequence[int], fresh: bool = False) -> list[int]:
        """Those of the ranks that run pghardening and have not left."""
        unknown = [rank for rank in ranks if fresh or rank not in self.cards]
        if unknown:
            cards = map(self.decode, self.board.request(*(read(f"card/{rank}") for rank in unknown)))
            self.cards.update({rank: card for rank, card in zip(unknown, cards) if card})
        return [rank for rank in ranks if rank in self.cards and "left" not in self.cards[rank]]

    # Sending

    def _send(self, ranks: Sequence[int], message: Message) -> None:
        text, places = self.encode(message), self.board.request(*(add(f"inbox/{rank}", 1) for rank in ranks))
        self.board.request(*(put(f"mail/{rank}/{place}", text) for rank, place in zip(ranks, places)))

    def ask(self, ranks: Iterable[int], question: Message, seconds: float) -> dict[int, Message]:
        """The replies that come in time, by rank."""
        asked, number = list(ranks), next(self._numbers)
        if not asked:
            return {}
        replies = self._replies[number] = {}
        try:
            self._send(asked, {**question, "number": number})
            self.until(lambda: len(replies) == len(asked), seconds)
        finally:
            del self._replies[number]
        return dict(replies)

    def until(self, condition: Callable[[], Any], seconds: float) -> None:
        deadline = time.monotonic() + seconds

        def is_over() -> bool:
            return bool(condition() or self.board.down or self.board.closed.is_set() or time.monotonic() > deadline)

        while not is_over():
            if threading.current_thread() is self.watcher:
                self.serve(deadline - time.monotonic())
            else:
                with self._changed:
                    self._changed.wait_for(is_over, min(0.5, deadline - time.monotonic()))

    def inquire(
        self, subject: str, topic: str, investigate: Callable[[], tuple[Message, Sequence[int]]]
    ) -> Message | None:
        """Of the ranks that ask about one topic at a time, one investigates, and all share its outcome.

        That keeps requests linear in the ranks. `investigate` returns the outcome and whom to tell.
        """
        key, mine = f"lead/{topic}", f"{self.rank}/{next(self._numbers)}"
        outcomes = self._outcomes.setdefault(topic, [])
        started, pause, stale = time.monotonic(), 0.02 + self.world / 1000, ""
        try:
            while not outcomes and time.monotonic() - started < 5 * self.patience:
                (leader,) = self.board.request(swap(key, stale, mine))
                if leader == mine:
                    try:
                        if not outcomes:  # the last leader may have finished while our request was on its way
                            self._lead(subject, topic, investigate)
                    finally:
                        self.board.request(delete(key), swap(key, mine, ""))
                    break
                # Its outcome may have passed us by already, so look again now and then.
                self.until(lambda: outcomes, pause)
                pause = min(2 * pause, self.patience)
                has_died = time.monotonic() - started > 3 * self.patience
                stale = leader if has_died or "/" not in leader else ""  # or the key holds garbage
        finally:
            self._outcomes.pop(topic, None)
        return outcomes[-1] if outcomes else None

    def _lead(self, subject: str, topic: str, investigate: Callable[[], tuple[Message, Sequence[int]]]) -> None:
        outcome, audience = investigate()
        letter = {"leader": self.rank, **outcome, "kind": "outcome", "subject": subject, "topic": topic}
        self._on_outcome(letter)
        # Wait until they have it: this process may host the store, and be about to exit.
        self.ask((rank for rank in audience if rank != self.rank), letter, self.patience)

    def _on_outcome(self, letter: Message) -> Message:
        self._heard = letter
        if letter["subject"] in self.listeners:
            self.listeners[letter["subject"]](letter)
        self._outcomes.get(letter["topic"], []).append(letter)
        return {}

    def linger(self) -> None:
        """Before an error: rank 0 may host the store, so it stays until the others have the last outcome too."""
        letter, deadline = self._heard, time.monotonic() + self.patience
        with suppress(StoreDown):
            while letter and self.rank == 0 and time.monotonic() < deadline:
                if not self.board.request(read(f"lead/{letter['topic']}"))[0]:
                    break
                time.sleep(0.005)

    # Receiving, on the watcher thread

    def serve(self, seconds: float) -> None:
        """Waits up to `seconds` for mail, and handles it."""
        soon = 0.002 if self._deferred else 0.01 if self._gap else seconds
        rang = self.board.wait(f"mail/{self.rank}/{self._next}", min(seconds, soon))
        mail, self._deferred = self._deferred, []
        if rang or time.monotonic() > (self._gap[1] + _GAP_SECONDS if self._gap else self._recount_at):
            mail += self._collect(rang)
        for message in mail:
            self._deliver(message)
        if mail:
            with self._changed:
                self._changed.notify_all()

    def _collect(self, rang: bool) -> list[Message]:
        now = time.monotonic()
        self._recount_at = now + _RECOUNT_SECONDS
        # Not `add(0)`: on a FileStore that is a write, which every rank would have to read.
        (count,) = self.board.request(read(f"inbox/{self.rank}"))
        counted = int(count) if count.isdecimal() else 0
        if rang and counted < self._next:  # no rank of ours wrote it, and every wait for it would end at once
            self.board.request(delete(f"mail/{self.rank}/{self._next}"))
        places = range(self._next, min(counted + 1, self._next + _MOST_AT_ONCE))
        texts = self.board.request(*(read(f"mail/{self.rank}/{place}") for place in places)) if places else []
        # A sender takes a place and then fills it. One that died in between leaves a gap, to be skipped.
        skippable = self._gap[0] if self._gap and now > self._gap[1] + _GAP_SECONDS else 0
        taken = list(itertools.takewhile(lambda each: each[1] or each[0] <= skippable, zip(places, texts)))
        if taken:
            self._next += len(taken)
            self.board.request(*(delete(f"mail/{self.rank}/{place}") for place, _ in taken))
        if self._next > counted:
            self._gap = None
        elif taken or not self._gap:
            self._gap = counted, now
        return [message for _, text in taken for message in [self.decode(text)] if message]

    def _deliver(self, message: Message) -> None:
        sender = message["from"]
        self.silent.discard(sender)
        if message["kind"] == "reply":
            self._replies.get(message["to"], {})[sender] = message["body"]
            return
        message.setdefault("received", time.monotonic())
        reply = self.handlers.get(message["kind"], lambda _: {})(message)
        if reply is None:
            self._deferred.append(message)
        else:
            self._send([sender], {"kind": "reply", "to": message["number"], "body": reply})
