"""Lets a process of this host find a rank's store: each rank holds an empty file in memory, named after the address."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress

from .io.tcp import Address

_NAME = "pghardening-store="
_LINK = re.compile(rf"/memfd:{_NAME}(\S+)")


class Signpost:
    def __init__(self, address: Address | None) -> None:
        self._descriptor = None
        with suppress(OSError, AttributeError):  # only Linux has such files
            self._descriptor = os.memfd_create(f"{_NAME}{address}") if address else None

    def remove(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


def of_process(pid: int) -> Address | None:
    for descriptor in glob.iglob(f"/proc/{int(pid)}/fd/*"):
        with suppress(OSError):
            found = _LINK.match(os.readlink(descriptor))
            if found:
                return Address.parse(found[1])
    return None


def of_this_user() -> list[Address]:
    found = []
    for folder in glob.iglob("/proc/[0-9]*"):
        with suppress(OSError):
            if os.stat(folder).st_uid == os.getuid():
                found.append(of_process(int(os.path.basename(folder))))
    return sorted({each for each in found if each})
