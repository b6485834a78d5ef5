"""One call of this rank, with the checksums by which ranks compare it."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from ...core.paths import Path
from ..records.calls import HELD, CallRecord, Description, RecentCall
from ..records.trails import Trail
from .training import Training

if TYPE_CHECKING:
    from .channel import Channel

MODULUS = 2**61 - 1


def checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def digest_of(*numbers: int) -> int:
    """Returns one term of a channel's digest. The digest is a sum, so an explained difference can be subtracted.

    The hash is squared because a tuple's own hash is nearly linear, so two opposite differences would cancel.
    """
    return hash(numbers) ** 2


class Shares(NamedTuple):
    """The rows that an all-to-all sends to each member and expects from each, and the elements of such a row."""

    sent: Sequence[int]
    expected: Sequence[int]
    sent_row: int = 1
    expected_row: int = 1


class Signature:
    """A call's description and its checksums. Calls that differ only in their tensors' contents share a signature."""

    def __init__(self, what: Description, shares: Shares | None = None, op_is_always_seen: bool = True) -> None:
        self.what = what
        self.shares = shares
        self.device: Any = None  # the device on whose stream the call is queued; only the session reads this
        self.awaits_a_device = False  # Gloo first waits for the work that is queued on the tensors' GPU
        self.has_splits = what.family == "all_to_all"
        self.size = what.bytes or 0
        self.key = checksum(self._must_be_equal(op_is_always_seen))
        self.pattern = checksum([self.key, what.dtype, what.op])  # which the predictor learns

    def _must_be_equal(self, op_is_always_seen: bool) -> list[object]:
        what = self.what
        fields: list[object] = [what.family, what.root, what.sparse, what.parts, what.label]
        if what.module:
            fields.append(what.module.number)
        if not self.has_splits:
            fields += [what.bytes, what.order or None]
        if what.is_reduction:
            fields.append(what.dtype)
        if what.is_reduction and op_is_always_seen:
            fields.append(what.op)
        return fields


class Entry:
    """One call of this rank on a channel."""

    __slots__ = (
        "attempt",
        "balance",
        "channel",
        "digest",
        "expected_until",
        "is_new_path",
        "offset",
        "path",
        "position",
        "signature",
        "stage",
        "thread",
        "time",
        "training",
    )

    def __init__(
        self, channel: Channel, signature: Signature, path: Path, training: Training, thread: int, time: float
    ) -> None:
        self.channel = channel
        self.signature = signature
        self.path = path
        self.training = training
        self.thread = thread  # for a launch within a backward pass, the one that has begun the pass
        self.time = time
        self.position = channel.log.position
        self.attempt = channel.log.rejections
        self.offset = channel.offset
        self.stage = HELD
        self.is_new_path = False
        self.expected_until = 0.0  # the job has said that the wait for it may last until then
        self.digest = 0  # the channel's, after this call
        self.balance = 0  # the same

    def describe(self) -> str:
        return self.channel.describe(self.signature.what.call, self.position)

    def trail(self) -> Trail:
        return self.training.trail(self.path, self.is_new_path)

    def as_recent(self, clock_offset: float) -> RecentCall:
        what = self.signature.what
        return RecentCall(
            channel=self.channel.name,
            position=self.position,
            name=what.call,
            title=self.describe(),
            arguments=what.text,
            site=self.path.site,
            step=self.training.counts.steps + 1,
            time=round(self.time + clock_offset, 6),
        )

    def record(self, rank: int) -> CallRecord:
        signature = self.signature
        counts = self.training.counts
        record = CallRecord(
            rank=rank,
            position=self.position,
            offset=self.offset,
            attempt=self.attempt,
            stage=self.stage,
            site=self.path.site,
            what=signature.what,
            key=signature.key,
            note=self.channel.note,
            trail=checksum((self.path.digest, counts.steps, counts.ran_out_after)),
        )
        shares = signature.shares
        if shares:
            record.sent = [rows * shares.sent_row for rows in shares.sent]
            record.expected = [rows * shares.expected_row for rows in shares.expected]
        return record
