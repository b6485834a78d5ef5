"""What the driver needs of a store."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from typing import Any, Callable, Sequence

from ..protocol.actions import Request, StoreDown

PREFIX = "pghardening/3/"
LATEST_RUN = "/job"  # a key that starts with a slash belongs to no run
TIMEOUT = 2.0
_CONTENTION_SECONDS = 0.03


class Store:
    grows = False  # with every write

    def __init__(self, run: str) -> None:
        self.run = run
        self.down = ""  # why, while it is
        self.requests = 0
        self.seconds = 0.0  # that the last requests took
        self.is_closed = False
        self.keeps_connection = True
        self.on_wake: Callable[[], None] = lambda: None  # for a `wait` whose key another thread has heard of
        self._lock = threading.Lock()

    def request(self, requests: Sequence[Request], retry: bool = False) -> list[Any]:
        """One answer a request. After a failure only `retry` tries again, so the job pays for it once."""
        if self.is_closed or (self.down and not retry):
            raise StoreDown(self.down or "the store is closed")
        if not self._lock.acquire(timeout=TIMEOUT):
            self.down = "the store is slow"
            raise StoreDown(self.down)
        try:
            started, computed = time.monotonic(), time.process_time()
            answers = self._perform(requests)
            # Time in which other threads held the interpreter lock is not the store's.
            self.seconds = time.monotonic() - started - min(time.process_time() - computed, _CONTENTION_SECONDS)
            self.requests, self.down = self.requests + len(requests), ""
            return answers
        except (OSError, RuntimeError) as error:
            self.down = f"the store does not answer ({str(error).partition(chr(10))[0] or type(error).__name__})"
            raise StoreDown(self.down) from None
        finally:
            self._lock.release()

    def _perform(self, requests: Sequence[Request]) -> list[Any]:
        raise NotImplementedError

    def wait(self, key: str, seconds: float, interrupt: Any) -> bool:
        """Whether the key may exist by now. Returns early once the socket `interrupt` is readable. For one thread."""
        raise NotImplementedError

    def rest_after(self, seconds: float) -> float:
        """For how long a background procedure that wants to sleep that long is to sleep."""
        return seconds

    def change_run(self, run: str) -> None:
        self.run = run

    def close(self) -> None:
        self.is_closed = True

    def abandon(self) -> None:
        """Lets go in a forked child, without disturbing the parent."""


class Counters(Store):
    """The job's own store object, for the meeting."""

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
        self.is_closed, self._store = True, None
