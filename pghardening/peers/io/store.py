"""The interface of a store, as the runner uses it."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from ...core.limits import LIMITS
from ..protocol.actions import Request, StoreDown

PREFIX = "pghardening/4/"
LATEST_RUN = "/job"  # a key that starts with a slash belongs to no run
FORWARD = "/forward"  # on the store of torchrun's rendezvous: the address of the ranks' own store


class Store:
    grows = False  # whether the store gets larger with every write

    def __init__(self, run: str) -> None:
        self.run = run
        self.down = ""  # why the store is down; empty while it is up
        self.requests = 0
        self.seconds = 0.0  # how long the last batch of requests took
        self.is_closing = False  # it takes no more requests that may `retry`, which are the background's
        self.is_closed = False
        self.keeps_connection = True
        self.on_wake: Callable[[], None] = lambda: None  # called when another thread hears of the key in a `wait`
        self._lock = threading.Lock()

    def request(self, requests: Sequence[Request], retry: bool = False) -> list[Any]:
        """Returns one answer per request. After a failure only a `retry` asks again, so the job waits only once."""
        if self.is_closed or (self.down and not retry):
            raise StoreDown(self.down or "the store is closed")
        if not self._lock.acquire(timeout=LIMITS.store):
            self.down = "the store is slow"
            raise StoreDown(self.down)
        try:
            if self.is_closing and retry:
                raise StoreDown("the store is closed")
            started = time.monotonic()
            computed = time.process_time()
            answers = self._perform(requests)
            # Time in which other threads held the interpreter lock is not the store's.
            self.seconds = time.monotonic() - started - min(time.process_time() - computed, LIMITS.contention)
            self.requests = self.requests + len(requests)
            self.down = ""
            return answers
        except (OSError, RuntimeError) as error:
            self.down = f"the store does not answer ({str(error).partition(chr(10))[0] or type(error).__name__})"
            raise StoreDown(self.down) from None
        finally:
            self._lock.release()

    def _perform(self, requests: Sequence[Request]) -> list[Any]:
        raise NotImplementedError

    def wait(self, key: str, seconds: float, interrupt: Any) -> bool:
        """Waits for the key, and returns whether it may exist by now. Only one thread may call this.

        It returns early once the socket `interrupt` is readable.
        """
        raise NotImplementedError

    def rest_after(self, seconds: float) -> float:
        """Returns how long a background procedure is to sleep when it has asked for `seconds`."""
        return seconds

    def change_run(self, run: str) -> None:
        self.run = run

    def close(self) -> None:
        self.is_closed = True

    def abandon(self) -> None:
        """Lets go of the store in a forked child, without disturbing the parent."""


class Counters(Store):
    """The job's own store object, which the meeting uses for its counters."""

    def __init__(self, store: Any) -> None:
        super().__init__("")
        self._store = store

    def _perform(self, requests: Sequence[Request]) -> list[Any]:
        return [self._answer(*each) for each in requests]

    def _answer(self, name: str, key: str, arguments: Sequence[str]) -> Any:
        if name == "add":
            return self._store.add(PREFIX + key, int(arguments[0]))
        with suppress(RuntimeError):  # an old FileStore can't delete
            return self._store.delete_key(PREFIX + key)

    def close(self) -> None:
        self.is_closed = True
        self._store = None
