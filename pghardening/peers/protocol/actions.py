"""The actions that a procedure can yield to the runner that runs it."""

from __future__ import annotations

from typing import Any, Generator, List, Mapping, NamedTuple, Sequence, TypeVar, Union

from ...core.finding import Finding
from ..records.letters import AskProcess
from ..records.status import Process


class StoreDown(Exception):
    """Thrown into a procedure when the store is slow or lost. The checks then go on without the store."""


class Request(NamedTuple):
    """One operation of the store. A procedure yields a list of them, and is sent one answer for each."""

    name: str
    key: str
    arguments: Sequence[str] = ()


def put(key: str, value: str) -> Request:
    return Request("put", key, (value,))


def swap(key: str, expected: str, desired: str) -> Request:
    """Compares and sets, and answers with what the key then holds. An empty `expected` matches an absent key."""
    return Request("swap", key, (expected, desired))


def read(key: str) -> Request:
    """Answers with "" for a key that is absent."""
    return Request("read", key)


def read_many(keys: Sequence[str]) -> Request:
    """Answers with a list of values. The keys must exist, because old servers hang up on an absent key."""
    return Request("read_many", "", keys)


def add(key: str, amount: int = 1) -> Request:
    """Adds to a counter. The job's own store object answers with the sum; with our client, `read` the key for it."""
    return Request("add", key, (str(int(amount)),))


def delete(key: str) -> Request:
    return Request("delete", key)


class Sleep(NamedTuple):
    seconds: float


class AwaitKey(NamedTuple):
    """Sleeps, at no cost to the store, until the key exists."""

    key: str


class Observe(NamedTuple):
    """Asks for an Observation of this process."""

    is_brief: bool = False  # only what is cheap enough for a healthy job


class Examine(NamedTuple):
    """Asks for this process's answer to the question, or None."""

    question: AskProcess


class LookUp(NamedTuple):
    """Asks for the fate of each process, by rank. Only those on this host get an answer."""

    processes: Mapping[int, Process]


class Log(NamedTuple):
    """Logs a finding at once, since the job's thread may never get the chance to raise it.

    Answers with the logs that it went to.
    """

    finding: Finding
    unless_in: Sequence[str] = ()  # logs that have it already


class End(NamedTuple):
    """Ends the process at once, as NCCL's watchdog would. The job's own code must not run on with unfinished data."""


Action = Union[List[Request], Sleep, AwaitKey, Observe, Examine, LookUp, Log, End]
Result = TypeVar("Result")
Procedure = Generator[Action, Any, Result]


class Clocked:
    """A base for state whose `now` is the time at which one of its procedures was last resumed."""

    now = 0.0

    def resume(self, procedure: Procedure[Any], answer: Any, now: float) -> Action:
        """Gives a procedure the result of its last action, and returns its next."""
        self.now = now
        if isinstance(answer, StoreDown):
            # Throw a copy that no variable holds. Its traceback would else form a cycle with the callers' frames.
            return procedure.throw(StoreDown(*answer.args))
        return procedure.send(answer)
