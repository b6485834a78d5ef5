"""The job's rendezvous store, as a board on which ranks leave text for each other."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from typing import Any, Sequence, Tuple, Union

from ..core import callsite

Operation = Tuple[str, str, Tuple[Union[str, int], ...]]  # its name, its key without the prefix, and its arguments
_ABSENT = "-"


class StoreDown(Exception):
    """The store is slow, lost or spoilt. Checks go without it."""


def put(key: str, value: str) -> Operation:
    return "set", key, (value,)


def swap(key: str, expected: str, desired: str) -> Operation:
    """Answers with what the key holds afterwards. An empty `expected` also matches a key that is absent."""
    return "compare_set", key, (expected, desired)


def read(key: str) -> Operation:
    """Answers with "" for a key that is absent, where `get` would wait for it."""
    return "compare_set", key, (_ABSENT, _ABSENT)


def add(key: str, amount: int) -> Operation:
    return "add", key, (amount,)


def delete(key: str) -> Operation:
    return "delete_key", key, ()


class Board(ABC):
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.down = ""  # why, while it is
        self.requests = 0
        self.closed = threading.Event()
        self._lock = threading.Lock()

    def request(self, *operations: Operation, retry: bool = False) -> list[Any]:
        """One answer an operation. After a failure only `retry` tries again, so a call pays for it once."""
        if self.down and not retry:
            raise StoreDown(self.down)
        if not self._lock.acquire(timeout=2):
            self.down = "the store is slow"
            raise StoreDown(self.down)
        try:
            if self.closed.is_set():
                raise StoreDown("the store is closed")
            self.requests += len(operations)
            answers = self._perform(operations)
        except (OSError, RuntimeError, ValueError, IndexError) as error:  # the last two: `add` on garbage
            if callsite.is_from_a_signal_handler(error):
                raise
            self.down = f"the store does not answer ({str(error).partition(chr(10))[0] or type(error).__name__})"
            raise StoreDown(self.down) from None
        finally:
            self._lock.release()
        self.down = ""
        return ["" if each == _ABSENT else each for each in answers]

    @abstractmethod
    def _perform(self, operations: Sequence[Operation]) -> list[Any]: ...

    @abstractmethod
    def wait(self, key: str, seconds: float) -> bool:
        """Sleeps, with no further request to the store, until the key exists. For one thread only."""

    @abstractmethod
    def close(self) -> None:
        """Also ends a `wait`."""

    @abstractmethod
    def abandon(self) -> None:
        """Lets go in a forked child, without disturbing the parent."""
