"""How a patch compares facts of its own between ranks, with no collective."""

from __future__ import annotations

from contextlib import contextmanager
from time import monotonic
from typing import Any, Iterator, Sequence

from ..calls import groups, threads
from ..core import callsite
from ..core.patch import Patch, Unsupported
from ..core.upstream import dist, torch_release
from . import lifetime, session
from .protocol import notes
from .protocol.actions import Message
from .protocol.channel import VALUES, Channel, Diagnosis, Entry, Signature

_MOST_SERIES = 32

used_by = lifetime.joins  # lets a patch use this module when no other is on


def _channels_of(handle: Any) -> list[Channel]:
    """One for each backend of the group."""
    group = groups.look_up(groups.default() if handle is None else handle)
    return session.current.routes.of_group(group) if session.current and group else []


def _channel_of(handle: Any) -> Channel | None:
    return next(iter(_channels_of(handle)), None)


def publish(handle: Any, topic: str, value: Any) -> None:
    """Leaves a JSON value for the group's other members. All must publish a topic equally often. Waits for no rank."""
    channel = _channel_of(handle)
    if session.current and channel:
        session.current.attempt(notes.publish(session.current.node, channel, topic, value))


def collect(handle: Any, topic: str) -> dict[int, Any]:
    """By global rank, the values that match this rank's last `publish`, as far as they are there by now."""
    channel = _channel_of(handle)
    if session.current and channel:
        return session.current.attempt(notes.collect(session.current.node, channel, topic)) or {}
    return {}


@contextmanager
def label(text: str, fix: str) -> Iterator[None]:
    """Says what this thread's launches are for. Two that meet under different labels are a mismatch."""
    before, threads.state.label = threads.state.label, (text, fix)
    try:
        yield
    finally:
        threads.state.label = before


def is_on_everywhere(patch: Patch, handle: Any = None) -> bool:
    """Whether every member of the group runs the patch. All who ask get the same answer, even if others never ask."""
    if not dist.is_initialized() or dist.get_world_size(handle) == 1:
        return True
    now, channel = session.current, _channel_of(handle)
    if not now or not channel:
        return False
    if channel.common_patches is None:
        channel.common_patches = now.attempt(notes.agree_on_patches(now.node, channel))
    # A rank that has just lost the store must not part from peers that have their answer, which is nearly always yes.
    return channel.common_patches is None or patch.name in channel.common_patches


def require_audit(module: Any) -> None:
    if torch_release() < (2, 4):
        raise Unsupported("needs torch 2.4 or later")


class Series:
    """Values that should be equal on a group's ranks, entry by entry. The audit compares them in the background.

    While the job runs, values must differ in as many entries in a row as the detail "persistence" says.
    Series with one `cause` draw one warning between them.
    """

    def __init__(self, patch: Patch, handle: Any, name: str, diagnose: Diagnosis, cause: str = "") -> None:
        now, self._groups = session.current, _channels_of(handle)
        self._channel: Channel | None = None
        if not now or not self._groups:
            return
        group = self._groups[0]
        group.published[name] += 1
        unique = f"{group.name}-{name}-{group.published[name]}"
        doubt = f"{group.name}-{cause or name}-{group.published[name]}"

        def conclude(earliest: Sequence[Message], latest: Sequence[Message]) -> Message | None:
            found = diagnose(earliest, latest)
            details = {"patch": patch.name, "kind": "drift", "doubt": doubt, "identity": doubt}
            return found and {**found, **details, "is_error": patch.mode == "strict"}

        channel = self._channel = Channel(unique, VALUES, f"the values of {group.label}", group.members, now.node.rank)
        channel.diagnose = conclude
        with now.lock:
            older = [each for each in now.node.channels.values() if each.kind == VALUES]
            if len(older) >= _MOST_SERIES:
                now.node.close_channel(min(older, key=lambda each: each.latest_time or monotonic()).name)
            now.node.channels[unique] = channel

    def is_of(self, now: session.Session) -> bool:
        return any(now.node.channels.get(each.name) is each for each in self._groups)

    @property
    def is_open(self) -> bool:
        now, channel = session.current, self._channel
        return bool(now and channel and channel.is_audited and now.node.channels.get(channel.name) is channel)

    @property
    def launches(self) -> int:
        """On the group so far. As an entry's "offset", it shows whether the ranks' entries are of one moment."""
        return sum(each.position for each in self._groups)

    def add(self, values: Any, details: Message, is_urgent: bool = False) -> None:
        now, channel = session.current, self._channel
        if now and channel and self.is_open:
            facts = {**details, "call": "values", "family": "values", "text": "", "values": values}
            site = callsite.user_line()
            with now.lock:
                entry = Entry(channel, Signature(facts), site, monotonic())
                entry.offset = details["offset"]
                channel.append(entry)
            if is_urgent:
                now.hurry()

    def close(self) -> None:
        """For values that turn out to differ on purpose."""
        if self._channel:
            self._channel.is_compared = self._channel.is_audited = False
