"""A board on a FileStore, whose file only ever grows and so puts all writes in one order.

Ranks append their operations with `set`, and each replays the file for itself. torch's own reads can't serve:
before torch 2.4.0 they make their result without the interpreter lock, which corrupts a process that has two threads.
"""

from __future__ import annotations

import json
import os
import re
import threading
import time
from contextlib import suppress
from typing import Any, Sequence

from .board import Board, Operation, read


class _Replaced(OSError):
    def __str__(self) -> str:
        return "its file has been replaced"


class FileBoard(Board):
    def __init__(self, prefix: str, store: Any, path: str) -> None:
        super().__init__(prefix)
        self._store, self._path = store, path
        self._line = re.compile(re.escape(prefix.encode()) + rb"(\[[ -~]*\])\n")
        self._values: dict[str, str] = {}
        self._offset = self._size = 0  # in the file: where replaying goes on, and how much has been read
        self._ticket = ""  # of the operations that this rank has just appended
        self._answers: list[Any] | None = None
        self._replaying = threading.Lock()
        self._busy_until = 0.0

    def _perform(self, operations: Sequence[Operation]) -> list[Any]:
        self._catch_up()  # first, since `set` would make a removed file anew
        if all(each == read(each[1]) for each in operations):
            return [self._values.get(self.prefix + key, "") for _, key, _ in operations]
        self._ticket, self._answers = os.urandom(8).hex(), None
        entries = [(name, self.prefix + key, *rest) for name, key, rest in operations]
        self._store.set(f"{self.prefix}log", f"{self.prefix}{json.dumps([self._ticket, *entries])}\n")
        with suppress(_Replaced):
            self._catch_up()
        if self._answers is None:
            self._remove_if_ours()
            raise _Replaced
        return self._answers

    def _remove_if_ours(self) -> None:
        """Undoes a `set` that made the file anew. torch would read that from its old position, and spin at its end."""
        with open(self._path, "rb") as file:
            content = file.read()
        # torch writes a key and then a value, each after 4 bytes of length.
        entry = rb".{4}[^\0]*" + re.escape(self.prefix.encode()) + rb"log.{4}" + self._line.pattern
        if re.fullmatch(b"(?:%b)+" % entry, content, re.DOTALL):
            os.remove(self._path)

    def _catch_up(self) -> None:
        """Takes no file lock: waiting for the interpreter with one held could block the job's own use of the store."""
        with self._replaying, open(self._path, "rb") as file:  # opened anew, as NFS needs
            size = file.seek(0, os.SEEK_END)
            if size < self._size:
                raise _Replaced
            if size == self._size:
                return
            file.seek(self._offset)
            tail = file.read()
            self._size, self._busy_until = self._offset + len(tail), time.monotonic() + 0.25
            done = 0
            for line in self._line.finditer(tail):
                done = line.end()
                with suppress(ValueError, TypeError):  # garbage, which every rank skips alike
                    ticket, *operations = json.loads(line[1])
                    answers = [self._apply(*each) for each in operations]
                    if ticket == self._ticket:
                        self._answers = answers
            half_written = tail.find(self.prefix.encode(), done)
            self._offset += half_written if half_written >= 0 else max(done, len(tail) - len(self.prefix))

    def _apply(self, name: str, key: str, argument: Any = None, desired: str = "") -> Any:
        values = self._values
        if name == "delete_key":
            return values.pop(key, None)
        if name == "add":
            total = int(values.get(key, 0)) + argument
            values[key] = str(total)
            return total
        if name == "set" or values.get(key, "") == argument:
            values[key] = argument if name == "set" else desired
        return values.get(key, "")

    def wait(self, key: str, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            with suppress(OSError):  # the next request reports it
                if os.stat(self._path).st_size != self._size:
                    self._catch_up()
            if self.prefix + key in self._values:
                return True
            now = time.monotonic()
            if now >= deadline or self.closed.wait(min(deadline - now, 0.001 if now < self._busy_until else 0.02)):
                return False

    def close(self) -> None:
        self.closed.set()
        self._store = None  # the last rank to let go of a FileStore removes its file

    def abandon(self) -> None:
        """The child keeps the store: letting go of it would count as this rank's leaving."""
