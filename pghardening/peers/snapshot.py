"""What this rank is doing, as its watcher sees it."""

from __future__ import annotations

import sys
import threading

from .. import callsite, text
from . import facts, recorder
from .ledger import Channel, Entry, Ledger, waits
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


def pending(ledger: Ledger, has_failed: bool = False) -> list[Message]:
    """The oldest unfinished operation of each group. One that has just failed counts as unfinished."""
    channels = {(each.backend, each.group_name): each for each in list(ledger.channels.values()) if each.group_name}
    oldest: dict[str, Message] = {}
    for backend in {backend for backend, _ in channels}:
        operations = recorder.operations(backend)
        unfinished = [each for each in operations if each.is_pending] or (operations[-1:] if has_failed else [])
        for operation in unfinished:
            channel = channels.get((backend, operation.group_name))
            if channel and channel.name not in oldest:
                position = None if operation.is_message else operation.launch - channel.messages - 1
                entry = None if position is None else channel.entry_at(position)
                known = entry.facts() if entry else {"call": operation.name, "text": operation.text}
                oldest[channel.name] = {
                    **_place(channel, position),
                    "call": known["call"],
                    "text": known["text"],
                    "note": "",
                    "site": "",
                }
    return list(oldest.values())


def take(ledger: Ledger, rank: int, has_failed: bool, notes: list[str]) -> Message:
    calls = [wait_of(entry, thread, rank) for thread, entry in waits().items()]
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    site = callsite.user_line(frame) if frame else ""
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
