"""A board on a TCPStore, through two connections of our own.

torch's client can't serve here: it waits for ever on a frozen server, it prints a warning each time a wait
runs out or the server goes away, and a wait blocks every other use of it.
"""

from __future__ import annotations

import socket
import struct
from contextlib import suppress
from typing import Any, Sequence

from .board import Board, Operation, StoreDown

_TIMEOUT = 2.0
_BATCH = 256  # operations in flight, so that neither side's buffer fills up
_HELLO = struct.pack("=BI", 0, 0x3C85F7CE)
_NUMBER = struct.Struct("=q")


def _fields(*values: str | int) -> bytes:
    data = b""
    for value in values:
        if isinstance(value, int):
            data += _NUMBER.pack(value)
        else:
            text = value.encode()
            data += _NUMBER.pack(len(text)) + text
    return data


class _Reader:
    """Takes many answers in one system call."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._buffer = connection, bytearray()

    def take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            part = self._connection.recv(1 << 16)
            if not part:
                raise ConnectionResetError("it closed the connection")
            self._buffer += part
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


class WireBoard(Board):
    def __init__(self, prefix: str, address: tuple[str, int], release: tuple[int, ...]) -> None:
        super().__init__(f"/{prefix}")
        self._address = address
        # torch 2.1 dropped the query before delete_key, and 2.2 put a greeting before all of them.
        self._hello = _HELLO if release >= (2, 2) else b""
        numbers = {
            "set": 0,
            "compare_set": 1,
            "add": 3,
            "wait": 5,
            "delete_key": 7 if release >= (2, 1) else 8,
        }
        self._queries = {name: bytes([number + bool(self._hello)]) for name, number in numbers.items()}
        self._line: socket.socket | None = None
        self._bell: socket.socket | None = None
        self._awaited = ""
        self._gone = False

    def _connect(self) -> socket.socket:
        # Once the server has gone, whatever listens on its port later is not our store.
        if self._gone:
            raise ConnectionRefusedError("its host has exited")
        connection = socket.create_connection(self._address, _TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self._hello)
        return connection

    def _perform(self, operations: Sequence[Operation]) -> list[Any]:
        answers: list[Any] = []
        try:
            line = self._line = self._line or self._connect()
            reader = _Reader(line)
            for start in range(0, len(operations), _BATCH):
                batch = operations[start : start + _BATCH]
                queries = [self._queries[name] + _fields(self.prefix + key, *rest) for name, key, rest in batch]
                line.sendall(b"".join(queries))
                for name, _, _ in batch:
                    number = 0 if name == "set" else _NUMBER.unpack(reader.take(8))[0]
                    answers.append(reader.take(number).decode(errors="replace") if name == "compare_set" else number)
        except BaseException as error:  # after an interrupt too, answers and requests no longer pair up
            self._gone |= isinstance(error, ConnectionError)
            self._line = _hang_up(self._line)
            raise
        return answers

    def wait(self, key: str, seconds: float) -> bool:
        try:
            if self._awaited not in ("", key):  # old servers can't cancel a wait
                self._bell, self._awaited = _hang_up(self._bell), ""
            bell = self._bell = self._bell or self._connect()
            if self.closed.is_set():
                return False
            if not self._awaited:
                bell.sendall(self._queries["wait"] + _fields(1, self.prefix + key))
                self._awaited, self.requests = key, self.requests + 1
            bell.settimeout(max(seconds, 1e-4))
            _Reader(bell).take(1)
        except socket.timeout:
            return False
        except OSError as error:
            self._gone |= isinstance(error, ConnectionError)
            self._bell, self._awaited = _hang_up(self._bell), ""
            self.down = f"the store does not answer ({error})"
            raise StoreDown(self.down) from None
        self._awaited = ""
        return True

    def close(self) -> None:
        self.closed.set()
        for connection in (self._line, self._bell):
            if connection:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self.abandon()

    def abandon(self) -> None:
        self._line, self._bell = _hang_up(self._line), _hang_up(self._bell)


def _hang_up(connection: socket.socket | None) -> socket.socket | None:
    if connection:
        connection.close()
    return None
