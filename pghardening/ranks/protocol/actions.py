"""What a procedure can ask of whoever runs it."""

from __future__ import annotations

from typing import Any, Generator, List, Mapping, NamedTuple, Sequence, TypeVar, Union

from ...core.finding import Finding
from .records import Process


class StoreDown(Exception):
    """Thrown into a procedure when the store is slow or lost. Checks go without it."""


class Request(NamedTuple):
    """One operation of the store. A procedure yields a list of them, and is sent one answer for each."""

    name: str
    key: str
    arguments: Sequence[str] = ()


def put(key: str, value: str) -> Request:
    return Request("put", key, (value,))


def swap(key: str, expected: str, desired: str) -> Request:
    """Answers with what the key holds afterwards. An empty `expected` matches a key that is absent."""
    return Request("swap", key, (expected, desired))


def read(key: str) -> Request:
    """Answers with "" for a key that is absent."""
    return Request("read", key)


def read_many(keys: Sequence[str]) -> Request:
    """Answers with a list. The keys must exist: old servers hang up on one that doesn't."""
    return Request("read_many", "", keys)


def add(key: str, amount: int = 1) -> Request:
    """The job's own store answers with the sum, as a number. From ours the sum has to be `read`."""
    return Request("add", key, (str(int(amount)),))


def delete(key: str) -> Request:
    return Request("delete", key)


class Sleep(NamedTuple):
    seconds: float


class AwaitKey(NamedTuple):
    """Sleeps, at no cost to the store, until the key exists."""

    key: str


class Observe(NamedTuple):
    """Is sent an Observation of the process, and of these others if they are on its host."""

    others: Mapping[str, Process]


class Log(NamedTuple):
    """Tells the operator at once, since the rank may never come back to raise."""

    finding: Finding


Action = Union[List[Request], Sleep, AwaitKey, Observe, Log]
Result = TypeVar("Result")
Procedure = Generator[Action, Any, Result]


class Clocked:
    """State whose procedures know the time of their latest step."""

    now = 0.0

    def resume(self, procedure: Procedure[Any], answer: Any, now: float) -> Action:
        """Gives a procedure the result of its last action, and returns its next."""
        self.now = now
        return procedure.throw(answer) if isinstance(answer, StoreDown) else procedure.send(answer)
