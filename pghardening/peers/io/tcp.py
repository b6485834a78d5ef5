"""A client for torch's TCPStore, which waits for a key and makes requests on one connection.

torch's own client won't do: it waits for ever on a frozen server, it prints a warning each time a wait runs out or the
server goes away, and a wait blocks every other use of it.
"""

from __future__ import annotations

import encodings.idna  # noqa: F401  (or a socket imports it later, which can crash a running torch.profiler)
import os
import selectors
import socket
import struct
import time
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Sequence
from urllib.parse import urlsplit

from ...core import background
from ...core.limits import LIMITS
from ..protocol.actions import Request, add, delete, put, read, read_many, swap
from .store import PREFIX, Store

_BATCH = 256  # the most requests in flight, so that neither side's buffer fills up
_HELLO = struct.pack("=BI", 0, 0x3C85F7CE)
_NUMBER = struct.Struct("=q")
_ABSENT = "-"
_LARGEST_VALUE = 1 << 23
_WAKE = 0  # the byte that ends a wait
_NAP_SECONDS = 0.005
_MOST_TRIALS = 3  # of the protocol. A server also hangs up when it is out of descriptors.
_UNKNOWN_PROTOCOL = "its protocol is not one that pghardening's client speaks"
_HANGS_UP = "it hangs up at our first request, so it may speak another protocol"
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # SIGPIPE would end a job that no longer ignores it


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return self.joined(self.host, str(self.port))

    @staticmethod
    def joined(host: str, port: str) -> str:
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @classmethod
    def parse(cls, typed: str) -> Address | None:
        with suppress(ValueError):
            url = urlsplit(typed if "://" in typed else f"//{typed}")
            if url.hostname and url.port:
                url.hostname.encode("idna")
                return cls(url.hostname, url.port)
        return None


def _strings(*values: str) -> bytes:
    return b"".join(_NUMBER.pack(len(data)) + data for data in map(str.encode, values))


def _padded(value: str) -> str:
    """Pads a value if its length's low byte, which starts an answer, would look like the byte that ends a wait."""
    return f"{value} " if value and len(value.encode()) % 256 == _WAKE else value


def await_readable(sockets: Sequence[Any], seconds: float) -> list[Any]:
    with selectors.PollSelector() as selector:  # select() fails on the high descriptors of a store's host
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(seconds)]


class _Connection:
    def __init__(self, address: Address, hello: bytes) -> None:
        self.socket = socket.create_connection(address, LIMITS.store)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):  # load balancers drop idle connections without a word
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self.send(hello)
        self.is_waiting = False
        self.is_woken = False
        self._buffer = bytearray()

    def send(self, data: bytes) -> None:
        self.socket.sendall(data, NO_SIGPIPE)

    def take_leave(self, seconds: float) -> None:
        """Closes the connection after the server does, since the server logs a warning if it can't write an answer."""
        with suppress(OSError), self.socket:
            self.socket.shutdown(socket.SHUT_WR)
            while await_readable([self.socket], seconds) and self.socket.recv(1 << 16):
                pass

    def _fill(self, size: int) -> None:
        if not 0 <= size <= _LARGEST_VALUE:
            raise ConnectionError("its answers are not those of a TCPStore")
        while len(self._buffer) < size:
            part = self.socket.recv(1 << 16)
            if not part:
                raise ConnectionResetError("it closed the connection")
            self._buffer += part

    def take(self, size: int) -> bytes:
        self._fill(size)
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def take_wake(self, is_more_coming: bool = True) -> None:
        """Consumes the byte that ends a wait, if it is next. That byte may come before any answer."""
        if self.is_waiting and (is_more_coming or self._buffer):
            self._fill(1)
            if self._buffer[0] == _WAKE:
                del self._buffer[0]
                self.is_waiting = False
                self.is_woken = True

    def take_string(self) -> str:
        self.take_wake()
        return self.take(_NUMBER.unpack(self.take(8))[0]).decode(errors="replace").rstrip(" ")


class TcpStore(Store):
    """Our own connection to the job's TCPStore.

    `proof` is a key that this rank writes. If the key is gone after a reconnection, another store has taken the port.

    Until `keeps_connection` is set, the client hangs up whenever it is idle, and comes back only after `rest_seconds`:
    the server may need each of its descriptors for a rank that is yet to come.
    """

    def __init__(
        self, run: str, address: Address, release: tuple[int, ...], proof: str = "", rest_seconds: float = 0
    ) -> None:
        super().__init__(run)
        self.address = address
        self._proof = proof
        self._rest_seconds = rest_seconds
        # torch 2.1 removed the query numbered just before delete_key and added multi_get. 2.2 added a greeting as query
        # 0, which shifted all the others.
        self._hello = _HELLO if release >= (2, 2) else b""
        self._has_multi_get = release >= (2, 1)
        numbers = {"put": 0, "swap": 1, "add": 3, "wait": 5, "delete": 7 if release >= (2, 1) else 8, "read_many": 9}
        self._queries = {name: bytes([number + bool(self._hello)]) for name, number in numbers.items()}
        self._connection: _Connection | None = None
        self._has_proof = False
        self._why_never = ""  # why no further connection is to be made
        self._is_protocol_proven = False
        self._failed_trials = 0
        self.first_answer_seconds = LIMITS.store
        self._polled_at = 0.0

    def _path(self, key: str) -> str:
        return f"/{PREFIX}{key[1:]}" if key[0] == "/" else f"/{PREFIX}{self.run}/{key}"

    def _connect(self) -> _Connection:
        if self._why_never:
            raise ConnectionRefusedError(self._why_never)
        connection = _Connection(self.address, self._hello)
        self._connection = connection
        if not self._is_protocol_proven:
            self._prove_the_protocol(connection)
        if self._has_proof and self._exchange(connection, [read(self._proof)]) == [""]:
            self._why_never = "another store has taken its port"
            raise ConnectionRefusedError(self._why_never)
        return connection

    def _prove_the_protocol(self, connection: _Connection) -> None:
        """torch has renumbered its queries twice, so none is trusted before it has worked on a key of its own."""
        connection.socket.settimeout(self.first_answer_seconds)
        try:
            self._is_protocol_proven = self._try_every_query(connection, f"/trial/{os.urandom(8).hex()}")
        except ConnectionError:
            self._failed_trials += 1
            if self._failed_trials < _MOST_TRIALS:
                raise
        if not self._is_protocol_proven:
            self._why_never = _UNKNOWN_PROTOCOL if self._failed_trials < _MOST_TRIALS else _HANGS_UP
            raise ConnectionRefusedError(self._why_never)
        connection.socket.settimeout(LIMITS.store)

    def _try_every_query(self, connection: _Connection, key: str) -> bool:
        """Goes on only while the answers are right, so that a server of another protocol gets little to misread."""
        if self._exchange(connection, [swap(key, "", "1")]) != ["1"]:
            return False
        if self._exchange(connection, [put(key, "2"), add(key), read_many([key])])[-1] != ["3"]:
            return False
        self._begin_to_wait(connection, key)
        connection.take_wake()
        if not connection.is_woken:
            return False
        connection.is_woken = False
        return self._exchange(connection, [delete(key), read(key)]) == ["", ""]

    def _begin_to_wait(self, connection: _Connection, key: str) -> None:
        connection.send(self._queries["wait"] + _NUMBER.pack(1) + _strings(self._path(key)))
        connection.is_waiting = True

    def _hang_up(self, is_answer_late: bool = False) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            if is_answer_late:
                background.start(partial(connection.take_leave, LIMITS.first_answer))
            else:
                connection.socket.close()
            if connection.is_waiting:
                self.on_wake()

    def _perform(self, requests: Sequence[Request]) -> list[Any]:
        is_old = self._connection is not None
        try:
            connection = self._connection or self._connect()
            answers = self._exchange(connection, requests)
        except BaseException as error:  # after an interrupt too, answers and requests no longer pair up
            self._hang_up(is_answer_late=isinstance(error, socket.timeout))
            if is_old and isinstance(error, ConnectionError) and all(each.name != "add" for each in requests):
                return self._perform(requests)
            raise
        if requests and requests[0].name == "put" and requests[0].key == self._proof:
            self._has_proof = True
        if connection.is_woken:
            self.on_wake()
        return answers

    def _exchange(self, connection: _Connection, requests: Sequence[Request]) -> list[Any]:
        answers: list[Any] = []
        for start in range(0, len(requests), _BATCH):
            batch = requests[start : start + _BATCH]
            connection.send(b"".join(map(self._encode, batch)))
            for name, _, arguments in batch:
                if name == "read_many":
                    answers.append([connection.take_string() for _ in arguments])
                elif name in ("swap", "read"):
                    value = connection.take_string()
                    answers.append("" if value == _ABSENT else value)
                else:
                    # `add` and `delete` answer with 8 bytes, of which the last is zero. If the byte that ends a wait
                    # comes first and is consumed here, that zero is left over and stands in for it.
                    connection.take(0 if name == "put" else 8)
                    answers.append("")
        connection.take_wake(is_more_coming=False)
        return answers

    def _encode(self, request: Request) -> bytes:
        name, key, arguments = request
        if name == "read_many" and self._has_multi_get:
            keys = [self._path(each) for each in arguments]
            return self._queries[name] + _NUMBER.pack(len(keys)) + _strings(*keys)
        if name == "read_many":
            return b"".join(self._encode(read(each)) for each in arguments)
        if name == "add":
            return self._queries[name] + _strings(self._path(key)) + _NUMBER.pack(int(arguments[0]))
        if name == "read":  # `get` would wait for a key that is absent
            name = "swap"
            arguments = (_ABSENT, _ABSENT)
        return self._queries[name] + _strings(self._path(key), *map(_padded, arguments))

    def wait(self, key: str, seconds: float, interrupt: Any) -> bool:
        if not self.keeps_connection:
            return self._wait_for_the_next_poll(seconds, interrupt)
        try:
            return self._wait_on_the_connection(key, seconds, interrupt)
        except (OSError, ValueError):  # the next request makes the connection anew
            return True

    def _wait_for_the_next_poll(self, seconds: float, interrupt: Any) -> bool:
        self.rest_after(seconds)
        due_at = self._polled_at + self._rest_seconds
        await_readable([interrupt], max(0, min(seconds, due_at - time.monotonic())))
        if time.monotonic() < due_at:
            return False
        self._polled_at = time.monotonic()
        return True

    def _wait_on_the_connection(self, key: str, seconds: float, interrupt: Any) -> bool:
        connection = self._connection
        if connection and connection.is_waiting:
            readable = await_readable([connection.socket, interrupt], seconds)
            if connection.socket not in readable:
                return False
        if not self._lock.acquire(blocking=False):  # the readable data answers another thread's request
            await_readable([interrupt], min(seconds, _NAP_SECONDS))
            return False
        try:
            if not connection or connection is not self._connection:
                return True
            return self._look_for_the_wake(connection, key)
        finally:
            self._lock.release()

    def _look_for_the_wake(self, connection: _Connection, key: str) -> bool:
        if connection.is_waiting and await_readable([connection.socket], 0):
            connection.take_wake()
            if connection.is_waiting:
                self._hang_up()
        elif not (connection.is_waiting or connection.is_woken):
            self._begin_to_wait(connection, key)
            self.requests += 1
        is_woken = connection.is_woken
        connection.is_woken = False
        return is_woken

    def rest_after(self, seconds: float) -> float:
        if self.keeps_connection or seconds < 0.06:  # a short sleep means an exchange with peers is under way
            return seconds
        with self._lock:
            self._hang_up()
        return max(seconds, self._rest_seconds)

    def change_run(self, run: str) -> None:
        with self._lock:
            self._hang_up()
            self.run = run
            self._has_proof = False

    def close(self) -> None:
        self.is_closed = True
        if self._connection and self._connection.is_waiting:
            self._connection.take_leave(LIMITS.leave_taking)
        self._hang_up()

    def abandon(self) -> None:
        self.is_closed = True
        self.on_wake = lambda: None
        self._hang_up()  # this only closes the child's descriptor, so the parent's connection stays up
