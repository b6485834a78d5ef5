"""A client for torch's TCPStore, with one connection for requests and one to wait on.

torch's own can't serve here: it waits for ever on a frozen server, it prints a warning each time a wait runs out or
the server goes away, and a wait blocks every other use of it.
"""

from __future__ import annotations

import selectors
import socket
import struct
from typing import Any, Sequence

from ..protocol.actions import Request, read
from .store import PREFIX, TIMEOUT, Store

_BATCH = 256  # requests in flight, so that neither side's buffer fills up
_HELLO = struct.pack("=BI", 0, 0x3C85F7CE)
_NUMBER = struct.Struct("=q")
_ABSENT = "-"
_LARGEST_VALUE = 1 << 23


def _strings(*values: str) -> bytes:
    return b"".join(_NUMBER.pack(len(data)) + data for data in map(str.encode, values))


def await_readable(sockets: Sequence[Any], seconds: float) -> list[Any]:
    with selectors.PollSelector() as selector:  # select() fails on the high descriptors of a store's host
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


class _Connection:
    def __init__(self, address: tuple[str, int], hello: bytes) -> None:
        self.socket = socket.create_connection(address, TIMEOUT)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # load balancers drop idle connections without a word
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self.socket.sendall(hello)
        self._buffer = bytearray()

    def take(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_VALUE:
            raise OSError("its answers are not those of a TCPStore")
        while len(self._buffer) < size:
            part = self.socket.recv(1 << 16)
            if not part:
                raise ConnectionResetError("it closed the connection")
            self._buffer += part
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def take_string(self) -> str:
        return self.take(_NUMBER.unpack(self.take(8))[0]).decode(errors="replace")


class TcpStore(Store):
    """`proof` is a key that the job's own server holds. Without it, whatever took over the port is not our store."""

    def __init__(self, run: str, address: tuple[str, int], release: tuple[int, ...], proof: str = "") -> None:
        super().__init__(run)
        self._address, self._proof = address, proof
        # torch 2.1 dropped the query before delete_key and added multi_get, and 2.2 put a greeting before all.
        self._hello, self._has_multi_get = _HELLO if release >= (2, 2) else b"", release >= (2, 1)
        numbers = {"put": 0, "swap": 1, "wait": 5, "delete": 7 if release >= (2, 1) else 8, "read_many": 9}
        self._queries = {name: bytes([number + bool(self._hello)]) for name, number in numbers.items()}
        self._main: _Connection | None = None
        self._waiting: _Connection | None = None
        self._awaited = ""
        self._has_connected = self._is_gone = False

    def _path(self, key: str) -> str:
        """A key that starts with a slash belongs to no run."""
        return f"/{PREFIX}{key[1:]}" if key[0] == "/" else f"/{PREFIX}{self.run}/{key}"

    def _connect(self) -> _Connection:
        if self._is_gone:
            raise ConnectionRefusedError("its host has exited")
        connection = _Connection(self._address, self._hello)
        if self._has_connected and self._proof and not self._exchange(connection, [read(self._proof)])[0]:
            self._is_gone = True
            connection.socket.close()
            raise ConnectionRefusedError("another store has taken its port")
        return connection

    def _perform(self, requests: Sequence[Request]) -> list[Any]:
        is_old = self._main is not None
        try:
            self._main = self._main or self._connect()
            answers = self._exchange(self._main, requests)
        except BaseException as error:  # after an interrupt too, answers and requests no longer pair up
            self._main = _hang_up(self._main)
            if is_old and isinstance(error, ConnectionError):  # every request bears repeating
                return self._perform(requests)
            raise
        self._has_connected = True
        return answers

    def _exchange(self, connection: _Connection, requests: Sequence[Request]) -> list[Any]:
        answers: list[Any] = []
        for start in range(0, len(requests), _BATCH):
            batch = requests[start : start + _BATCH]
            connection.socket.sendall(b"".join(map(self._encode, batch)))
            for name, _, arguments in batch:
                if name == "read_many":
                    answers.append([connection.take_string() for _ in arguments])
                elif name in ("swap", "read"):
                    value = connection.take_string()
                    answers.append("" if value == _ABSENT else value)
                else:
                    connection.take(8 if name == "delete" else 0)
                    answers.append("")
        return answers

    def _encode(self, request: Request) -> bytes:
        name, key, arguments = request
        if name == "read_many" and self._has_multi_get:
            keys = [self._path(each) for each in arguments]
            return self._queries[name] + _NUMBER.pack(len(keys)) + _strings(*keys)
        if name == "read_many":
            return b"".join(self._encode(read(each)) for each in arguments)
        if name == "read":  # `get` would wait for a key that is absent
            name, arguments = "swap", (_ABSENT, _ABSENT)
        return self._queries[name] + _strings(self._path(key), *arguments)

    def wait(self, key: str, seconds: float, interrupt: Any) -> bool:
        try:
            waiting = self._waiting = self._waiting or self._connect()
            if not self._awaited:
                waiting.socket.sendall(self._queries["wait"] + _NUMBER.pack(1) + _strings(self._path(key)))
                self._awaited, self.requests = key, self.requests + 1
            if waiting.socket not in await_readable([waiting.socket, interrupt], seconds):
                return False
            waiting.take(1)
        except OSError:  # the next request shows whether the store is down
            self._waiting = _hang_up(self._waiting)
            await_readable([interrupt], 0.02)
        self._awaited = ""
        return True

    def close(self) -> None:
        self.is_closed, self._main, self._waiting = True, _hang_up(self._main), _hang_up(self._waiting)

    abandon = close  # which shuts no connection down


def _hang_up(connection: _Connection | None) -> _Connection | None:
    if connection:
        connection.socket.close()
    return None
