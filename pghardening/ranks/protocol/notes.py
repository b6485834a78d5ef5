"""Values that ranks leave for each other before a collective that they make anyway, and read after it."""

from __future__ import annotations

from typing import Any

from .actions import Procedure, Sleep, put, read, swap
from .channel import Channel
from .node import Node


def publish(node: Node, channel: Channel, topic: str, value: Any) -> Procedure[None]:
    channel.published[topic] += 1
    note = {"count": channel.published[topic], "value": value}
    yield [put(f"note/{channel.name}/{topic}/{node.rank}", node.encode(note))]


def collect(node: Node, channel: Channel, topic: str) -> Procedure[dict[int, Any]]:
    texts = yield [read(f"note/{channel.name}/{topic}/{rank}") for rank in channel.members]
    found = zip(channel.members, map(node.decode, texts))
    return {rank: note["value"] for rank, note in found if note and note["count"] == channel.published[topic]}


def agree_on_patches(node: Node, channel: Channel) -> Procedure[list[str]]:
    """Those that every member runs. The first rank to ask finds out, and the first stored answer holds for all."""
    key, others = f"patches/{channel.name}", [rank for rank in channel.members if rank != node.rank]
    text, asker = yield [read(key), swap(f"{key}/asker", "", str(node.rank))]
    is_first, common = asker == str(node.rank), set()
    deadline = node.now + node.patience * (1 if is_first else 2)
    while not text and node.now < deadline:
        if is_first:
            yield from node.present(others)
            if all(rank in node.states for rank in others):
                common = set(node.about["patches"]).intersection(*(node.states[rank]["patches"] for rank in others))
                break
        yield Sleep(0.002 + len(others) / 2000)
        (text,) = yield [read(key)]
    (text,) = yield [swap(key, "", node.encode({"patches": sorted(common)}))]
    return list((node.decode(text) or {}).get("patches", ()))
