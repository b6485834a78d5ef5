"""This rank's recent calls, each with its position: the number by which other ranks know the same call."""

from __future__ import annotations

import zlib
from collections import Counter, deque
from typing import Any, Callable, Hashable, Iterator, List, Optional, Sequence, Tuple

from ..calls import groups
from ..calls.call import Splits
from ..calls.groups import KNOWN_BACKENDS, Group
from ..calls.threads import busy
from ..core.upstream import torch_release
from . import recorder

# Whether a call is new after the calls before it, and how many new calls in a row came in that context: None for a
# context that is new itself.
Novelty = Tuple[bool, Optional[int]]
# What an Entry is made from, if anyone looks: few calls are ever looked at, and a list is quicker to make. It holds
# the channel, the signature, the channel's counter, messages and count before the call, and the splits.
Draft = List[Any]
_FIELDS = 6

_HISTORY = 64
_MOST_STREAMS = 1024
_MOST_TRANSITIONS = 8192
_SECONDS_TO_ASK_A_RANK = 0.001  # a guess, until it has been measured


class Signature:
    """What ranks must agree on in one distinct call. `describe` takes its Splits, if it has any."""

    def __init__(
        self, token: Hashable, describe: Callable[[Any], dict[str, Any]], is_async: bool, context: int | None = None
    ) -> None:
        self.token, self.is_async = hash(token), is_async
        self.context = self.token if context is None else context  # how it counts as the call before another
        self._describe = describe
        self._facts: dict[str, Any] = {}
        self.encoded = ""  # for the store, once it has been compared

    def facts(self, splits: Splits | None) -> dict[str, Any]:
        if splits:
            return self._describe(splits)
        self._facts = self._facts or self._describe(None)
        return self._facts


class Entry:
    """One call."""

    def __init__(self, draft: Draft) -> None:
        self.channel: Channel = draft[0]
        self.signature: Signature = draft[1]
        self.messages: int = draft[3]  # the channel's, before this call
        self.position: int = draft[2] - self.messages
        self.unseen: int = self.position - draft[4]  # operations so far that no wrapper saw, such as DDP's
        self.splits: Splits | None = draft[5]
        self.attempt = 0  # how many calls at this position failed before it, without a launch
        self.is_held = False  # back from its launch, to be compared
        self.site = ""

    def facts(self) -> dict[str, Any]:
        return self.signature.facts(self.splits)

    def thread(self) -> int | None:
        """The thread that is in this call, or in its handle's wait()."""
        return next((thread for thread, entry in waits().items() if entry is self), None)


def entry_of(draft: Draft) -> Entry:
    """Always the same object, even if two threads ask at once."""
    if len(draft) == _FIELDS:
        draft.append(Entry(draft))
    entry: Entry = draft[_FIELDS]
    return entry


def waits() -> dict[int, Entry]:
    """By thread: the call that it is in."""
    return {thread: entry_of(draft) for thread, draft in busy.copy().items() if draft}


class Channel:
    """A series of calls that its members make in one order.

    That is a group's collectives on one backend, the messages from one rank to another under one tag,
    or the calls of new_group.
    """

    def __init__(self, name: str, label: str, members: Sequence[int], backend: str = "") -> None:
        self.name, self.label, self.members, self.backend = name, label, members, backend
        self.group_name = ""
        self.history: deque[Draft] = deque(maxlen=_HISTORY)
        self.count = 0  # calls that we saw launched
        self.counter: Callable[[], int] | None = None  # the backend's own, which sees every launch
        self.messages = 0  # how much of that is sends and receives
        self.transfers = 0  # messages that we saw launched, counted as the recorder does
        self.batch: object = None  # that the last message was part of
        self.parent: Channel | None = None  # for messages: their group's channel
        # For messages: the position of each recent one that was part of a batch, and how many such there were by then.
        self.batched = deque([(-1, 0)], maxlen=_HISTORY + 1)
        self._failed_at, self._failures = -1, 0
        self.requested: dict[int, bool] = {}  # positions that a peer has asked about; True if disputed
        self.asking_seconds = _SECONDS_TO_ASK_A_RANK * len(members)  # what our last question to all of them took
        self.drifted = False
        self.has_rejections = False  # whether upstream has refused a call, which a recording hook leaves pending
        self.note = ""  # the last call that did nothing
        self._streaks: dict[int, int] = {}  # by context: how many times in a row the next call was new, if any
        self._contexts: set[int] = set()
        self._transitions: set[tuple[int, int, int, int]] = set()
        self._context = self._run_start = self._unseen = 0
        self.uncounted = 0  # by how much the counter was ahead of the count at the last call
        self.steady: int | None = None  # the last call's token, if it is known to follow itself

    def position(self) -> int:
        return self.counter() - self.messages if self.counter else self.count

    def follow(self, draft: Draft, token: int) -> Novelty | None:
        """For a call that is not `steady`, before it is entered. Returns None if it follows the known pattern.

        A run of like calls may go on for any length, but where it ends is part of the pattern.
        """
        _, signature, launches, messages, count, _ = draft
        position, unseen = launches - messages, launches - messages - count
        if self.parent:
            unseen = entry_of(draft).unseen = self.parent.position() - self.parent.count
        if position == self._failed_at:
            entry_of(draft).attempt = self._failures
        context, repeats, gap = self._context, 0, unseen - self._unseen
        self._unseen, self.uncounted, self.steady = unseen, launches - count, None
        if signature.context != context:
            repeats, self._context, self._run_start = count - self._run_start, signature.context, count
        transition = context, repeats, gap, token
        if transition not in self._transitions:
            return True, self._learn(transition)
        if context in self._streaks:
            return False, self._streaks.pop(context)
        if context == self._context and not gap and not self.parent:
            self.steady = token
        return None

    def _learn(self, transition: tuple[int, int, int, int]) -> int | None:
        if len(self._transitions) >= _MOST_TRANSITIONS:
            for table in (self._transitions, self._contexts, self._streaks):
                table.clear()
        context = transition[0]
        streak = self._streaks.get(context, 0)
        self._transitions.add(transition)
        self._streaks[context] = streak + 1
        if context in self._contexts:
            return streak
        self._contexts.add(context)
        return None

    def withdraw(self, draft: Draft) -> None:
        """For a call that launched nothing: the next one takes its position."""
        entry = entry_of(draft)
        if draft in self.history:
            self.history.remove(draft)
        self._failed_at, self._failures = entry.position, entry.attempt + 1
        self.steady = None

    def take_request(self, position: int) -> bool | None:
        """None unless a peer has asked about this position. Forgets the earlier ones."""
        for stale in [each for each in list(self.requested) if each < position]:
            self.requested.pop(stale, None)
        return self.requested.pop(position, None)

    def entries(self) -> list[Entry]:
        return [entry_of(draft) for draft in list(self.history)]

    def entry_at(self, position: int) -> Entry | None:
        entry = next((each for each in reversed(self.entries()) if each.position == position), None)
        # A call that was only traced returns without moving the counter.
        was_traced = entry and self.counter and entry.thread() is None and self.position() <= position
        return None if was_traced else entry


def stream_name(parent: Channel, sender: int, receiver: int, tag: int) -> str:
    return f"{parent.name}-{sender}-{receiver}-{tag}"


class Ledger:
    def __init__(self, world: int) -> None:
        self.creations = Channel("new_group", "the job", range(world))
        self.channels = {self.creations.name: self.creations}
        self.any_source: set[tuple[str, int]] = set()  # groups and tags on which we can't count by sender
        self._by_group: dict[tuple[Any, ...], Channel] = {}
        self._incarnations: Counter[str] = Counter()  # a destroyed group's name can come again
        self._streams = 0
        self._noted: dict[str, tuple[int, int]] = {}

    def collectives(self, group: Group, backend: str) -> Channel:
        if (group.handle, backend) not in self._by_group:
            name = f"{group.name}-{zlib.crc32(repr(group.members).encode()):x}-{backend}"
            self._incarnations[name] += 1
            channel = Channel(f"{name}-{self._incarnations[name]}", group.label, group.members, backend)
            channel.group_name = group.name
            if torch_release() >= (2, 2):  # before, it stands still
                channel.counter = getattr(group.backend_object(backend), "_get_sequence_number_for_group", None)
            self._by_group[group.handle, backend] = self.channels[channel.name] = channel
        return self._by_group[group.handle, backend]

    def stream(self, group: Group, backend: str, sender: int, receiver: int, tag: int) -> Channel | None:
        """None once there are too many to follow, as when every message has a new tag."""
        key = group.handle, backend, sender, receiver, tag
        if key not in self._by_group and self._streams < _MOST_STREAMS:
            parent = self.collectives(group, backend)
            label = f"rank {sender} to rank {receiver}{f' with tag {tag}' if tag else ''} in {group.title}"
            channel = Channel(stream_name(parent, sender, receiver, tag), label, [sender, receiver], backend)
            channel.parent = parent
            self._by_group[key] = self.channels[channel.name] = channel
            self._streams += 1
        return self._by_group.get(key)

    def operations(self, backend: str) -> list[recorder.Operation]:
        channels = [each for each in list(self.channels.values()) if each.backend == backend]
        counters = {each.group_name: each.counter for each in channels if each.counter and not each.has_rejections}
        return recorder.operations(backend, counters)

    def note_positions(self) -> None:
        self._noted = {name: (channel.position(), channel.count) for name, channel in self.channels.copy().items()}

    def moved_on_nccl(self) -> Iterator[tuple[Channel, bool]]:
        """The channels with calls since `note_positions`, each with whether we saw all of those."""
        for channel in list(self.channels.values()):
            position, count = self._noted.get(channel.name, (0, 0))
            if channel.backend == "nccl" and channel.position() != position:
                yield channel, channel.position() - position == channel.count - count

    def follow_groups(self) -> None:
        """Opens channels for new groups, so that peers can ask about them, and drops destroyed groups'."""
        alive = groups.registry("pg_map")
        for key in [key for key in self._by_group if key[0] not in alive]:
            channel = self.channels.pop(self._by_group.pop(key).name)
            channel.counter = None
            channel.history.clear()
            self._streams -= channel.parent is not None
        self.any_source = {each for each in self.any_source if each[0] in self.channels}
        for group in groups.every():
            for backend in set(group.backends.values()).intersection(KNOWN_BACKENDS):
                self.collectives(group, backend)

    def clear(self) -> None:
        """Lets go of the groups, which close only with their last reference."""
        for channel in self.channels.values():
            channel.counter = None
            channel.history.clear()
        for table in (self.channels, self.any_source, self._by_group):
            table.clear()
