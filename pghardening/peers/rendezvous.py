"""Finds the store that the job met through, and this run's own corner of it."""

from __future__ import annotations

import os
import time
import zlib
from typing import Any
from urllib.parse import urlparse

from ..core.upstream import c10d, torch, torch_release
from .board import Board, StoreDown
from .filestore import FileBoard
from .wire import WireBoard

_PREFIX = "pghardening/1"


def open_board(rank: int, given_store: Any = None) -> Board:
    store = c10d._get_default_store()
    base = store
    while hasattr(base, "underlying_store"):
        base = base.underlying_store
    if type(base).__name__ == "PrefixStore":  # old releases don't show what is underneath
        base = given_store
    kind = type(base).__name__ if type(base).__module__.startswith("torch") else "custom"
    url = urlparse(c10d._default_pg_init_method or "")
    if kind == "FileStore" or (base is None and url.scheme == "file"):
        return FileBoard(_corner(store, rank), store, getattr(base, "path", url.path))
    if torch_release() in ((2, 1), (2, 2)) and "a0" in torch.__version__:
        raise StoreDown("the TCPStore protocol changed while this build was in development")
    if kind == "TCPStore" and hasattr(base, "port"):
        address = base.host, base.port
    elif base is None and url.scheme == "tcp" and url.hostname and url.port:
        address = url.hostname, url.port
    elif base is None and url.scheme == "env":
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    else:
        raise StoreDown(f"ranks are compared through a TCPStore or a FileStore, and this is a {type(base).__name__}")
    return WireBoard(_corner(store, rank), address, torch_release())


def _corner(store: Any, rank: int) -> str:
    """A prefix that the ranks of this run agree on, and that no earlier run or other job has used.

    This goes through the job's own store object, whose prefix keeps jobs on one server apart.
    """
    attempt = f"{_PREFIX}/attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    try:
        # Before 2.4.0, and so in vendors' 2.4.0a0, compare_set makes its result without the interpreter lock.
        joins, name = (_swap_name if torch_release() >= (2, 5) else _add_name)(store, attempt, rank)
    except RuntimeError as error:
        raise StoreDown(f"the store does not answer ({type(error).__name__})") from None
    return f"{_PREFIX}/{zlib.crc32(name):08x}-{joins}/"


def _swap_name(store: Any, attempt: str, rank: int) -> tuple[int, bytes]:
    """How often this rank has joined, and the name that the first rank to join that often has drawn."""
    before = store.compare_set(f"{attempt}/joins/{rank}", "0", "0")
    joins = int(before) + 1 if before.isdigit() else 1
    store.set(f"{attempt}/joins/{rank}", str(joins))
    return joins, store.compare_set(f"{attempt}/run{joins}", "", os.urandom(8).hex())


def _add_name(store: Any, attempt: str, rank: int) -> tuple[int, bytes]:
    """The same with `add`, which is second best: on garbage, the server drops the job's own connection."""
    joins = store.add(f"{attempt}/joins/{rank}", 1)
    is_first = store.add(f"{attempt}/claims{joins}", 1) == 1
    for _ in range(200):
        name = store.add(f"{attempt}/number{joins}", int(os.urandom(7).hex(), 16) if is_first else 0)
        if name:
            return joins, b"%d" % name
        time.sleep(0.01)
    raise StoreDown("the first rank to join did not finish")
