"""Values that ranks leave for each other before a collective that they make anyway, and read after it."""

from __future__ import annotations

from typing import Any

from .actions import Procedure, put, read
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
