"""Reaches a job's store from outside the job, without torch."""

from __future__ import annotations

import os
import re
from importlib import metadata

from ..protocol.actions import Message, StoreDown, read
from ..protocol.node import Node
from .driver import Driver
from .rendezvous import TLS, is_tls_configured
from .tcp import TcpStore


def connect(address: tuple[str, int], run: str) -> Driver:
    """Assumes that the job runs the torch that is installed here."""
    if is_tls_configured():
        raise StoreDown(TLS)
    version = next((each.version for each in metadata.distributions(name="torch")), "999.0")
    node = Node(run, rank=-1, world=0)
    node.name = f"visitor{os.urandom(2).hex()}"
    return Driver(node, TcpStore(run, address, tuple(map(int, re.findall(r"\d+", version)[:2]))))


def find_job(address: tuple[str, int]) -> Driver | None:
    """The latest run on that store. None if no rank 0 with pghardening has joined one."""
    driver = connect(address, "")
    job: Message | None = None
    try:
        (text,) = driver.store.request([read("/job")])
        run = re.search(r'"run":"([0-9a-f]+)"', text)
        driver.node.run = driver.store.run = run[1] if run else ""
        job = driver.node.decode(text)
    finally:
        if not job:
            driver.stop()
    if job:
        driver.node.world = job["world"]
    return driver if job else None
