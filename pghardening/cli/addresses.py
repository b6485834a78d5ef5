"""Finds the stores of the jobs that `inspect` is to ask."""

from __future__ import annotations

import os

from ..core import host
from ..peers import signposts
from ..peers.outside import Address


class BadAddress(Exception):
    pass


def find(typed: str | None, pid: int | None) -> list[Address]:
    """Returns none only if it has searched this host in vain."""
    if pid is not None:
        return _of_a_process(pid)
    name = os.environ.get("MASTER_ADDR", "").strip()
    port = os.environ.get("MASTER_PORT", "").strip()
    if typed is None and not (name and port):
        return signposts.of_this_user()
    if typed is None:
        typed = Address.joined(name, port)
    address = Address.parse(typed.strip())
    if not address:
        raise BadAddress(f"{typed.strip()!r} is not HOST:PORT, as in node1:29500")
    return [address]


def _of_a_process(pid: int) -> list[Address]:
    """The process may be a rank, or a launcher that has ranks below it."""
    if pid <= 0 or not host.process_state(pid):
        raise BadAddress(f"there is no process {pid} on this host")
    found = {each for each in map(signposts.of_process, [pid, *host.descendants(pid)]) if each}
    if not found:
        raise BadAddress(
            f"neither process {pid} nor a child of it is a rank that can be found. It must be your own, have got "
            "through init_process_group with pghardening on, and use a TCPStore"
        )
    return sorted(found)
