"""What this rank is doing, as its watcher sees it."""

from __future__ import annotations

import sys
import threading

from ..core import callsite, text
from . import facts, recorder
from .ledger import Channel, Entry, Ledger, stream_name, waits
from .post import Message


def wait_of(entry: Entry, thread: int, rank: int) -> Message:
    channel, record = entry.channel, facts.record(entry, rank)
    frame = sys._current_frames().get(thread)
    return {
        **_place(channel, entry.position if channel.name else None),
        **{field: record[field] for field in ("call", "text", "note")},
        "site": callsite.user_line(frame) if frame else "",
    }


def _place(channel: Channel, position: int | None) -> Message:
    label = f"{'from' if channel.parent else 'of'} {channel.label}" if channel.label else ""
    return {
        "channel": channel.name,
        "position": position,
        "label": label,
        "members": text.runs(channel.members),
    }


def pending(ledger: Ledger, has_failed: bool = False, only: tuple[str, str] | None = None) -> list[Message]:
    """The oldest unfinished operation of each channel, or of those of `only` one backend and group id.

    One that has just failed counts as unfinished.
    """
    channels = {(each.backend, each.group_name): each for each in list(ledger.channels.values()) if each.group_name}
    oldest: dict[tuple[str, tuple[int, ...]], Message] = {}
    for backend in {backend for backend, _ in channels}:
        operations = ledger.operations(backend)
        unfinished = [each for each in operations if each.is_pending] or (operations[-1:] if has_failed else [])
        for index, operation in enumerate(unfinished):
            channel = channels.get((backend, operation.group_name))
            if not channel or (channel.name, operation.ends) in oldest:
                continue
            if only in (None, (backend, operation.group_id)) and (operation.ends or not operation.is_message):
                oldest[channel.name, operation.ends] = _wait_for(ledger, channel, unfinished[index:])
    return list(oldest.values())


def _wait_for(ledger: Ledger, channel: Channel, queue: list[recorder.Operation]) -> Message:
    """For the first of these unfinished operations, which is of this channel's group."""
    operation = queue[0]
    if operation.ends:
        # NCCL delivers in order, so the unfinished messages from one rank to another are the last ones.
        count = sum((each.group_name, each.ends) == (operation.group_name, operation.ends) for each in queue)
        ends = [channel.members[end] for end in operation.ends]
        stream = ledger.channels.get(stream_name(channel, ends[0], ends[1], 0))
        entries = stream.entries() if stream else []
        entry = entries[-count] if count <= len(entries) else None
        place = _place(entry.channel, entry.position) if entry else _place(Channel("", channel.label, ends), None)
    else:
        position = operation.launch - channel.messages - 1
        entry, place = channel.entry_at(position), _place(channel, position)
    known = entry.facts() if entry else {"call": operation.name, "text": operation.text}
    return {**place, "call": known["call"], "text": known["text"], "note": "", "site": ""}


def take(ledger: Ledger, rank: int, has_failed: bool, notes: list[str]) -> Message:
    calls = [wait_of(entry, thread, rank) for thread, entry in waits().items()]
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    site = f"now at {callsite.user_line(frame)}" if frame else ""  # on NCCL that is past the call
    # An earlier operation that is stuck says more than the call that queues behind it.
    seen = {(wait["channel"], wait["position"]) for wait in calls}
    unseen = [
        {**wait, "site": site}
        for wait in pending(ledger, has_failed)
        if (wait["channel"], wait["position"]) not in seen
    ]
    channels = list(ledger.channels.values())
    return {
        "waits": unseen + [wait for wait in calls if wait["members"] or not unseen],
        "positions": {channel.name: channel.position() for channel in channels},
        "stack": callsite.stack(frame) if frame else [],
        "notes": notes or [channel.note for channel in channels if channel.note][:1],
    }
