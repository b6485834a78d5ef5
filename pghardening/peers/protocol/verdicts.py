"""The verdicts that this rank has heard, until its job has been told of them and for as long as they explain errors."""

from __future__ import annotations

from collections import deque
from contextlib import suppress

from ...core.finding import Finding
from ...core.limits import LIMITS
from ..records.outcomes import MISMATCH, Verdict
from ..records.snapshot import LOST
from .actions import Log, Procedure, StoreDown, put, read, swap
from .calls import Calls
from .channel import Channel
from .echoes import Echoes
from .entries import Entry, checksum
from .member import Member

_CALLS_PAST_A_MISMATCH = 64


def _mended_key(verdict: Verdict) -> str:
    return f"mended/{verdict.channel}/{verdict.position}"


def _is_about(verdict: Verdict, entry: Entry) -> bool:
    return verdict.channel == entry.channel.name and verdict.position == entry.position


class Verdicts:
    def __init__(self, me: Member, calls: Calls, echoes: Echoes) -> None:
        self.errors: deque[Verdict] = deque(maxlen=32)  # the latest
        self.undelivered: list[Verdict] = []  # that the job's own thread has yet to raise or warn of
        self.unmended: Verdict | None = None  # the last one raised here, until this rank makes the right call
        self.doubts: set[str] = set()  # the identities of the findings that some rank has warned of
        self.used_keys: set[str] = set()
        self._certain: Verdict | None = None  # the first of the latest mismatches on a device, in any mode
        self._me = me
        self._calls = calls
        self._echoes = echoes

    def hear(self, verdict: Verdict) -> Procedure[None]:
        """Handles a verdict on a channel's calls."""
        channel = self._calls.channels.get(verdict.channel)
        if channel and verdict.ends_audit and not channel.is_audited:  # another rank's inquiry came first
            return
        if channel and verdict.is_misaligned:
            self._calls.stop_comparing(channel, f"the ranks' counts for {channel.label} are out of step")
        elif channel and verdict.ends_audit:
            self._calls.stop_auditing(channel, f"the audit of {channel.label} has ended at a difference")
        if not verdict.finding:
            return
        if verdict.is_certain and channel and channel.is_queued and not self.unresolved():
            self._certain = verdict
        if not verdict.is_error:
            yield from self.accept_a_warning(verdict, is_logged=False)
            return
        self.errors.append(verdict)
        if not channel or self._me.checks.mode == "off":
            return
        if not verdict.is_held_back:
            self.undelivered.append(verdict)
        # On Gloo a peer that was stopped may yet retry, and if it exits, our wait fails and tells why.
        may_be_mended = verdict.is_held_back and channel.backend == "gloo"
        if channel.position > verdict.position and not may_be_mended:
            yield from self._log(verdict.finding, verdict.leader, channel)

    def _log(self, finding: Finding, leader: int, channel: Channel) -> Procedure[None]:
        if leader == self._me.rank and 0 not in channel.members:
            yield from self._echoes.log(finding)
        else:
            yield Log(finding)

    def accept_an_error(self, verdict: Verdict) -> Procedure[None]:
        """Takes an error that is about no particular call."""
        if verdict.finding:
            self.errors.append(verdict)
            self.undelivered.append(verdict)
            yield Log(verdict.finding)

    def accept_a_warning(self, verdict: Verdict, is_logged: bool) -> Procedure[None]:
        """Only the leader warns, so that the job gets one warning."""
        finding = verdict.finding
        if not finding or finding.identity in self.doubts:
            return
        self.doubts.add(finding.identity)
        if verdict.leader != self._me.rank or not (yield from self._is_first_to_warn(finding.identity)):
            return
        if is_logged:
            yield from self._echoes.log(finding)
        else:
            self.undelivered.append(verdict)

    def _is_first_to_warn(self, identity: str) -> Procedure[bool]:
        """Two ranks may lead inquiries into two repeats of one difference at the same time."""
        key = f"doubt/{checksum(identity)}"
        self.used_keys.add(key)
        with suppress(StoreDown):
            (first,) = yield [swap(key, "", str(self._me.rank))]
            return bool(first == str(self._me.rank))
        return True

    def take(self) -> Verdict | None:
        """Removes and returns the next verdict that the job's own thread is to raise or warn of."""
        return self.undelivered.pop(0) if self.undelivered else None

    def note_raised(self, verdict: Verdict) -> None:
        self.undelivered[:] = [each for each in self.undelivered if each.finding != verdict.finding]
        self.unmended = None if self._me.checks.mode == "warn" else verdict

    def has_an_undelivered_error(self) -> bool:
        return any(each.is_error for each in self.undelivered)

    def has_an_open_mismatch(self) -> bool:
        for verdict in (self.unmended, *self.undelivered):
            if verdict and verdict.is_error and verdict.finding and verdict.finding.topic == MISMATCH:
                return True
        return False

    def unresolved(self) -> Verdict | None:
        """Returns a mismatch that may have left the device stuck. NCCL may also get a few calls past one."""
        verdict = self._certain
        channel = self._calls.channels.get(verdict.channel) if verdict else None
        if not verdict or not channel:
            return None
        was_launched = not (verdict.is_held_back and verdict.is_error)
        last_suspect = verdict.position + (_CALLS_PAST_A_MISMATCH if was_launched else 0)
        return verdict if channel.log.completed <= last_suspect else None

    def error_about(self, entry: Entry) -> Verdict | None:
        return next((each for each in reversed(self.errors) if _is_about(each, entry)), None)

    # A rank that was stopped may catch the error, and make the right call.

    def tell_if_mended(self, entry: Entry) -> Procedure[None]:
        if self.unmended and _is_about(self.unmended, entry):
            key = _mended_key(self.unmended)
            self.used_keys.add(key)
            yield [put(key, "1")]

    def note_launch(self, entry: Entry) -> None:
        if self.unmended and self.unmended.is_held_back and _is_about(self.unmended, entry):
            self.unmended = None

    def cause_of(self, entry: Entry | None, failure: str) -> Procedure[Verdict | None]:
        """Returns a verdict that explains a failed wait, if there is one. `entry` is None if the call is unknown."""
        for verdict in reversed(list(self.errors)):
            if entry and _is_about(verdict, entry):
                return verdict
            if self._may_have_caused(verdict, entry, failure) and not (yield from self._is_mended(verdict)):
                return verdict
        return None

    def _may_have_caused(self, verdict: Verdict, entry: Entry | None, failure: str) -> bool:
        if self._me.now - verdict.heard_at >= LIMITS.aftermath:
            return False
        if failure == LOST:  # the verdict may have made a peer exit
            return True
        channel = self._calls.channels.get(verdict.channel)
        return bool(not entry and channel and channel.position > verdict.position)

    def _is_mended(self, verdict: Verdict) -> Procedure[bool]:
        channel = self._calls.channels.get(verdict.channel)
        if verdict.is_held_back and channel and channel.log.completed > verdict.position:
            return True
        with suppress(StoreDown):
            (noted,) = yield [read(_mended_key(verdict))]
            return bool(noted)
        return False

    def validate(self) -> None:
        assert all(each.is_error and each.finding for each in self.errors)
        assert all(each.finding for each in self.undelivered)
        assert not self.unmended or self.unmended.is_error
