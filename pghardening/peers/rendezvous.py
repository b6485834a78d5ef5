"""Finds the store that the job met through, and this run's own corner of it."""

from __future__ import annotations

import os
import zlib
from typing import Any
from urllib.parse import urlparse

from ..upstream import c10d, torch, torch_release
from .board import Board, FileBoard, StoreDown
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
        # Not `add`: on garbage, the server would drop the job's own connection.
        before = store.compare_set(f"{attempt}/joins/{rank}", "0", "0")
        joins = int(before) + 1 if before.isdigit() else 1
        store.set(f"{attempt}/joins/{rank}", str(joins))
        name = store.compare_set(f"{attempt}/run{joins}", "", os.urandom(8).hex())
    except RuntimeError as error:
        raise StoreDown(f"the store does not answer ({type(error).__name__})") from None
    return f"{_PREFIX}/{zlib.crc32(name):08x}-{joins}/"
