"""A *last state* is a rank's latest snapshot, in a file that outlives it. docs/reports.md has the format.

Users keep these files, so a field of these records, or of a snapshot, may be added but not changed.
"""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .calls import RecentCall
from .encoding import decode, encode, record
from .snapshot import Snapshot

VERSION = 1
SUFFIX = ".state"
SLOT_BYTES = 12 << 10  # two slots take turns, so a torn write leaves the state before it
MARK_OFFSET = 2 * SLOT_BYTES  # SIGTERM writes there
FILE_BYTES = 32 << 10
_HEADER = re.compile(rb"pghardening last state (\d{1,9}) ([0-9a-f]{8})\n")


@record
@dataclass
class MemorySample:
    time: float
    step: int
    own: int  # bytes
    workers: int


@record
@dataclass
class LastState:
    run: str
    rank: int
    command: str
    job: str | None
    started: float
    time: float
    period: float  # the seconds between writes
    start_ticks: str  # tell the process from a later one with its pid
    snapshot: Snapshot
    calls: list[RecentCall] = field(default_factory=list)
    memory: list[MemorySample] = field(default_factory=list)
    would_mark_sigterm: bool = False
    ending: str = ""  # how it has failed, in words
    is_consequence: bool = False  # that ending was a failed wait
    has_lost_a_peer: bool = False  # that wait has lost its connection, which shows that a peer went before


class Stored(NamedTuple):
    state: LastState
    has_had_sigterm: bool
    is_torn: bool  # the state is the one before the last write


def pack(state: LastState) -> bytes:
    """Returns the bytes of one slot. A state that is too large loses its snapshot's calls, and then its own."""
    status = replace(state.snapshot.status, channels={})
    smaller = replace(state, snapshot=replace(state.snapshot, status=status, calls=[], mismatch=None))
    for each in (state, smaller, replace(smaller, calls=[], snapshot=Snapshot(status))):
        body = encode("", each).strip().encode()
        slot = b"pghardening last state %d %08x\n%s" % (VERSION, zlib.crc32(body), body)
        if len(slot) < SLOT_BYTES:
            break
    return slot.ljust(SLOT_BYTES - 1) + b"\n"


def unpack(content: bytes) -> Stored:
    """Raises a ValueError that says why the file holds no state."""
    slots = [content[:SLOT_BYTES], content[SLOT_BYTES:MARK_OFFSET]]
    written = [_unpack_the_slot(each) for each in slots if each.strip()]
    whole = [each for each in written if each]
    if not whole:
        raise ValueError("not a last state, or half written")
    latest = max(whole, key=lambda each: each.time)
    return Stored(latest, bool(content[MARK_OFFSET:].strip()), len(whole) < len(written))


def _unpack_the_slot(slot: bytes) -> LastState | None:
    header = _HEADER.match(slot)
    if not header:
        return None
    if int(header[1]) > VERSION:
        raise ValueError(f"of version {int(header[1])}, which needs a later pghardening")
    body = slot[header.end() :].strip()
    if zlib.crc32(body) != int(header[2], 16):
        return None
    return decode("", f" {body.decode()}", LastState)
