"""What the driver needs of a store."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from typing import Any, Sequence

from ...core import callsite
from ..protocol.actions import Request, StoreDown

PREFIX = "pghardening/2/"
TIMEOUT = 2.0
_CONTENTION_SECONDS = 0.03


class Store(ABC):
    grows = False  # with every write

    def __init__(self, run: str) -> None:
        self.run = run
        self.down = ""  # why, while it is
        self.requests = 0
        self.seconds = 0.0  # that the last requests took
        self.is_closed = False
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
            if callsite.is_from_a_signal_handler(error):
                raise
            self.down = f"the store does not answer ({str(error).partition(chr(10))[0] or type(error).__name__})"
            raise StoreDown(self.down) from None
        finally:
            self._lock.release()

    @abstractmethod
    def _perform(self, requests: Sequence[Request]) -> list[Any]: ...

    @abstractmethod
    def wait(self, key: str, seconds: float, interrupt: Any) -> bool:
        """Whether the key may exist by now. Returns early once the socket `interrupt` is readable. For one thread."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """Lets go in a forked child, without disturbing the parent."""
