"""Tells every rank of the job's first failure, and remembers when a wait last failed."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from ...core.limits import LIMITS
from ..records.outcomes import Failure
from ..records.snapshot import LOST
from .actions import Log, Procedure, Sleep, StoreDown, put, read, swap
from .calls import Calls
from .directory import Directory
from .entries import Entry
from .mail import Mail
from .member import Member

UNCAUGHT_KEY = "failure"
HANDLED_KEY = "departure"


class Failures:
    def __init__(self, me: Member, directory: Directory, mail: Mail, calls: Calls) -> None:
        self.first_uncaught: Failure | None = None
        self.first_handled: Failure | None = None  # by a rank that left the job meanwhile
        self.wait_failed_at = float("-inf")  # here, or on a rank that has reported it
        self._me = me
        self._directory = directory
        self._mail = mail
        self._calls = calls
        mail.handle(Failure, self._hear)

    @property
    def is_job_failing(self) -> bool:
        return self._me.now - self.wait_failed_at < LIMITS.failing

    def note_a_failed_wait(self) -> None:
        self.wait_failed_at = self._me.now

    def announce(self, own: Failure) -> Procedure[Failure]:
        """Announces a failure, and returns the job's first of that kind (uncaught or handled)."""
        first = yield from self.claim(own)
        return (yield from self.tell(first)) if self.is_to_tell(first) else first

    def claim(self, own: Failure) -> Procedure[Failure]:
        """Returns the job's first failure of that kind. If this rank `is_to_tell` it, the peers stay until then."""
        me = self._me
        positions = {name: channel.position for name, channel in self._calls.channels.items()}
        own = replace(own, rank=me.rank, positions=positions)
        (holder,) = yield [swap(_key_of(own), "", me.encode(own))]
        first = me.decode(holder, Failure) or own
        self._remember(first)
        if first.rank == me.rank:
            return first
        deadline = me.now + 2 * LIMITS.telling + me.store_pace.allowance
        while not first.is_final and me.now < deadline:  # the first rank may have questions for this one
            yield Sleep(0.005)
            first = (self.first_uncaught if own.is_uncaught else self.first_handled) or first
        if me.rank == 0:  # the store may be ours, so let the first rank's announcement get through
            yield Sleep(LIMITS.telling / 5 + me.store_pace.allowance)
        return first

    def is_to_tell(self, first: Failure) -> bool:
        return first.rank == self._me.rank and not first.is_final

    def tell(self, first: Failure) -> Procedure[Failure]:
        """Sends it to each inbox too, since the store may end with this process."""
        me = self._me
        first = replace(first, is_final=True)
        self._remember(first)
        yield [put(_key_of(first), me.encode(first))]
        peers = yield from self._directory.present(range(me.world))
        yield from self._mail.ask(peers, first, LIMITS.telling + me.store_pace.allowance)
        return first

    def _remember(self, failure: Failure) -> None:
        known = self.first_uncaught if failure.is_uncaught else self.first_handled
        if known and known.is_final and not failure.is_final:  # an answer that its letter has overtaken
            return
        if failure.is_uncaught:
            self.first_uncaught = failure
        else:
            self.first_handled = failure

    def _hear(self, failure: Failure) -> Procedure[None]:
        self._remember(failure)
        # On Gloo this rank's next wait will fail and report the cause. On NCCL no wait may ever fail, so log it now.
        if failure.is_uncaught and any(each.is_queued for each in self._calls.channels.values()):
            yield Log(failure.finding)

    def cause_of(self, entry: Entry | None, how: str) -> Procedure[Failure | None]:
        """Returns the failure that explains a failed wait for this call, if there is one."""
        with suppress(StoreDown):
            for text in (yield [read(UNCAUGHT_KEY), read(HANDLED_KEY)]):
                failure = self._me.decode(text, Failure)
                if failure:
                    self._remember(failure)
        handled = self.first_handled
        if not self._me.checks.sees_launches:
            return self.first_uncaught or (handled if how == LOST else None)
        if handled and entry and _has_not_made(handled, entry):
            return handled
        return self.first_uncaught


def _key_of(failure: Failure) -> str:
    return UNCAUGHT_KEY if failure.is_uncaught else HANDLED_KEY


def _has_not_made(failure: Failure, entry: Entry) -> bool:
    """A rank that left while it handled an error is to blame only for calls that it did not make."""
    position = failure.positions.get(entry.channel.name)
    return position is not None and position <= entry.position
