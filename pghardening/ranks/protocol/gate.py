"""Compares a call with its counterparts before it is launched.

The first rank to ask about a position leaves its call in that position's slot, and later ones compare theirs with it.
"""

from __future__ import annotations

from typing import Iterator

from . import disputes, mail, rules
from .actions import Message, Procedure, Sleep, delete, put, read, swap
from .channel import CREATIONS, Channel, Entry
from .node import Node

_PAIRWISE_RANKS = 64  # up to here every pair's all-to-all splits are compared; beyond, those with the first rank
_ASYNC_SECONDS, _PAUSE_SECONDS = 0.4, 0.3
_SILENT_SECONDS = 10
_MOST_LINES = 1024
_SLOW_SECONDS, _SLOW_REQUESTS = 0.015, 8
_SLOTS_BEFORE_TIDYING, _MOST_SLOTS = 128, 65_536


def hold(node: Node, entry: Entry) -> bool:
    """Whether the call must `ask` before its `release`. If not it is released at once, in the same step.

    So a peer who asks about this position finds either this call, or a rank that will ask.
    """
    entry.channel.held = entry
    if _must_ask(node, entry):
        return True
    release(node, entry)
    return False


def release(node: Node, entry: Entry) -> None:
    entry.channel.append(entry)
    node.last = entry


def _must_ask(node: Node, entry: Entry) -> bool:
    channel, signature = entry.channel, entry.signature
    if not channel.is_compared or node.mode == "off":
        return False
    if node.mode == "strict":
        return True
    if node.slow_requests >= _SLOW_REQUESTS:
        return False
    if channel.kind == CREATIONS or entry.position <= node.must_ask_until.get(channel.name, -1):
        return True
    if channel.backend == "gloo":  # it aborts on a mismatch, so only calls that must be equal go straight through
        # After a pause, native code may have kept our thread from hearing of a peer's surprise.
        has_paused = entry.time - channel.latest_time > _PAUSE_SECONDS
        return has_paused or signature.has_splits or signature.pattern != channel.predictor.expected
    if entry.site in channel.known_lines or len(channel.known_lines) >= _MOST_LINES:
        return False
    channel.known_lines.add(entry.site)
    return True


def note_latency(node: Node, seconds: float) -> None:
    """A slow store may cost checks, but not the job's time. The audit's requests show when it has recovered."""
    node.slow_requests = node.slow_requests + 1 if seconds > _SLOW_SECONDS else 0
    if node.slow_requests >= _SLOW_REQUESTS and node.mode != "strict":
        node.unchecked["slow"] = "the store is slow, so calls are compared only after their launch"
    else:
        node.unchecked.pop("slow", None)


def ask(node: Node, entry: Entry, is_async: bool) -> Procedure[Message | None]:
    """Returns the verdict that stops this call, if there is one."""
    channel, record = entry.channel, entry.record(node.rank)
    expected = channel.predictor.expected
    # Peers that make the predicted call won't look at the slot unless they are told to.
    is_surprise = channel.backend == "gloo" and expected not in (None, entry.signature.pattern)
    slot, text = f"call/{channel.name}/{entry.position}", node.encode({**record, "is_provisional": is_surprise})
    requests = [swap(slot, "", text)]
    if entry.signature.has_splits and 2 < len(channel.members) <= _PAIRWISE_RANKS:
        node.slots.append((channel.name, entry.position, f"{slot}/{node.rank}"))
        requests.append(put(f"{slot}/{node.rank}", text))
        requests += [read(f"{slot}/{rank}") for rank in channel.members if rank != node.rank]
    holder, *others = yield requests

    first, seconds = node.decode(holder), _ASYNC_SECONDS if is_async else node.patience
    if holder == text:
        node.slots.append((channel.name, entry.position, slot))
        if is_surprise:
            first = (yield from _announce_surprise(node, entry, seconds)) or record
            yield [put(slot, node.encode(first))]
    deadline, pause = node.now + seconds, 0.0003
    while first and first.get("is_provisional") and node.now < deadline:
        yield Sleep(pause)
        pause = min(1.5 * pause, 0.01 + len(channel.members) / 2000)
        first = node.decode((yield [read(slot)])[0])

    # A slot that holds garbage or a withdrawn call shows nothing of the peers, so they are asked as well.
    is_spoilt = first is None or (first["rank"] == node.rank and holder != text)
    if is_spoilt or any(_conflicts(node, channel, [first, *map(node.decode, others)], record)):
        verdict = yield from disputes.resolve(node, entry)
        if verdict and verdict["is_error"]:
            return verdict
        if not verdict:
            yield [put(slot, node.encode(record))]
    return None


def _conflicts(node: Node, channel: Channel, others: list[Message | None], mine: Message) -> Iterator[bool]:
    for other in others:
        if other and other["rank"] != node.rank:
            pair = [other, mine]
            if channel.kind == CREATIONS:  # the rank that it matters to may be a third
                yield rules.may_be_different_groups(other, mine)
            else:
                finding = rules.judge(pair, channel.members, channel.backend)
                yield bool(finding and (finding.is_certain or rules.doubt(finding, pair) not in node.doubts))


def _announce_surprise(node: Node, entry: Entry, seconds: float) -> Procedure[Message | None]:
    """Has the peers that are not here yet ask too. Returns the record of one that has launched already."""
    present = yield from node.present(entry.channel.members)
    asked = [rank for rank in present if node.silent_until.get(rank, 0) <= node.now]
    question = {"subject": "record", "channel": entry.channel.name, "position": entry.position}
    replies = yield from mail.ask(node, asked, question, seconds)
    node.silent_until.update({rank: node.now + _SILENT_SECONDS for rank in asked if rank not in replies})
    return next((each for each in replies.values() if each.get("state") in ("launching", "launched")), None)


def tidy(node: Node) -> Procedure[None]:
    """Deletes the slots that every member has passed, and those that a dead member would keep for ever."""
    if len(node.slots) < _SLOTS_BEFORE_TIDYING:
        return
    channels = [node.channels[name] for name in {name for name, _, _ in node.slots} if name in node.channels]
    yield from node.read_states(sorted({rank for each in channels for rank in each.members} - {node.rank}))
    passed = {each.name: _slowest(node, each) for each in channels}
    slots, excess = list(node.slots), len(node.slots) - _MOST_SLOTS
    node.slots.clear()
    requests = []
    for age, (name, position, key) in enumerate(slots):
        if age < excess or position < passed.get(name, position + 1):
            requests.append(delete(key))
        else:
            node.slots.append((name, position, key))
    if requests:
        yield requests


def _slowest(node: Node, channel: Channel) -> int:
    states = [node.states[rank] for rank in channel.members if rank in node.states and rank != node.rank]
    positions = [
        each["channels"].get(channel.name, {"position": 0})["position"] for each in states if "left" not in each
    ]
    return int(min([channel.position, *positions]))
