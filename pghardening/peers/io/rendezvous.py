"""Finds the store that the job meets through, and how to reach it."""

from __future__ import annotations

import ctypes
import os
import re
import socket
import struct
import sys
from typing import Any
from urllib.parse import urlparse

from ...core.limits import LIMITS
from ...core.upstream import c10d, torch, torch_release
from ..protocol.actions import StoreDown
from .file import FileStore
from .store import PREFIX, Counters, Store
from .tcp import Address, TcpStore

TLS = "the store uses TLS, which pghardening's client does not speak"


def is_tls_configured() -> bool:
    names = ("CERT", "KEY", "CA", "PSK", "PSK_FILE")
    return any(os.environ.get(f"TORCH_TCPSTORE_TLS_{name}") for name in names)


def refuse_unknown_protocol(store: Any) -> None:
    """Raises StoreDown if our client can't speak to the store. `store` is the job's TCPStore, or None if unknown."""
    if torch_release() in ((2, 1), (2, 2)) and "a0" in torch.__version__:
        raise StoreDown("the TCPStore protocol changed while this build was in development")
    if store is not None:
        _refuse_tls(store)


def _refuse_tls(store: Any) -> None:
    """Raises StoreDown unless the store is known to be unencrypted.

    torch doesn't say whether a TCPStore uses TLS. But without TLS, the answer to `add` is 8 bytes on its socket.
    """
    if "tls_psk" not in (torch.distributed.TCPStore.__doc__ or "") or sys.platform != "linux":
        return
    descriptor = re.search(r"fd=(\d+)", repr(store))
    if descriptor:
        sizes = set()
        for _ in range(3):  # another thread may be using the store too
            before = _bytes_received(int(descriptor[1]))
            store.add(f"{PREFIX}runs", 0)
            sizes.add(_bytes_received(int(descriptor[1])) - before)
            if 8 in sizes:
                return
        if 0 not in sizes:
            raise StoreDown(TLS)
    raise StoreDown("this system does not show whether the store uses TLS, so nothing is sent to it in the clear")


def _bytes_received(descriptor: int) -> int:
    """Returns tcpi_bytes_received, or 0. A `socket` object would make torch's descriptor non-blocking."""
    info = ctypes.create_string_buffer(136)
    size = ctypes.c_uint32(len(info))
    ctypes.CDLL(None).getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return int(struct.unpack_from("=Q", info, 128)[0])


def base_of(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def tcp_address(base: Any, init_method: str | None) -> Address | None:
    """Returns the TCPStore's host and port, or None. `base` is the store under all prefixes, or None if unknown."""
    url = urlparse(init_method or "")
    if base is not None:
        is_known = isinstance(base, torch.distributed.TCPStore) and hasattr(base, "port")
        return Address(base.host, base.port) if is_known else None
    if url.scheme == "tcp" and url.hostname and url.port:
        return Address(url.hostname, url.port)
    if url.scheme == "env" and os.environ.get("MASTER_PORT", "").strip().isdigit():
        return Address(os.environ.get("MASTER_ADDR", ""), int(os.environ["MASTER_PORT"]))
    return None


def _kind_of(store: Any, given: Any) -> Any:
    """Returns the store under all prefixes. Old releases hide it, and then it is None unless the job passed it in."""
    return next((each for each in (base_of(store), given) if each is not None and not _is_prefix(each)), None)


def _is_prefix(store: Any) -> bool:
    return type(store).__name__ == "PrefixStore"


def counters(store: Any, given: Any) -> Store:
    """Wraps the job's store for the meeting. Refuses all but a TCPStore or a FileStore, as others may not be shared."""
    base = _kind_of(store, given)
    if base is not None and not isinstance(base, (torch.distributed.TCPStore, torch.distributed.FileStore)):
        raise StoreDown(f"ranks are compared through a TCPStore or a FileStore, and this is a {type(base).__name__}")
    return Counters(store)


def is_hanging_up_safe() -> bool:
    """torch 1.10's server closes a departed client's descriptor twice, and may hit a file that the job has opened."""
    return torch_release() >= (1, 11)


def rest_seconds(world: int) -> float:
    """Returns the pause between a rank's brief connections, so that the server gets at most 200 a second."""
    return max(0.1, world / 200)


def open_store(rank: int, world: int, given: Any = None) -> Store:
    store = c10d._get_default_store()
    release = torch_release()
    base = _kind_of(store, given)
    url = urlparse(c10d._default_pg_init_method or "")
    try:
        if isinstance(base, torch.distributed.FileStore) or (base is None and url.scheme == "file"):
            if release < (2, 5) and (sys.flags.dev_mode or "debug" in os.environ.get("PYTHONMALLOC", "")):
                raise StoreDown("this release can't read a FileStore under Python's debug allocator")
            return FileStore(store, getattr(base, "path", url.path), release)
        address = tcp_address(base, c10d._default_pg_init_method)
        if not address:
            raise StoreDown("this release does not show where the store is")
        refuse_unknown_protocol(base)
        client = TcpStore("", address, release, f"status/{rank}", rest_seconds(world))
        client.first_answer_seconds = LIMITS.first_answer
        return client
    except (RuntimeError, OSError) as error:
        raise StoreDown(f"the store does not answer ({type(error).__name__})") from None
