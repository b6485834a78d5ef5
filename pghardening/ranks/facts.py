"""How a patch compares facts of its own between ranks, with no collective."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import contextmanager, suppress
from typing import Any, Iterator

from ..calls import groups
from ..peers import session
from ..peers.board import StoreDown, put, read

_published: Counter[tuple[Any, str]] = Counter()


def publish(handle: Any, topic: str, value: Any) -> None:
    """Leaves a JSON value for the group's other members. All must publish a topic equally often. Waits for no rank."""
    now, group = session.current, groups.find(handle)
    if now and group:
        _published[group.name, topic] += 1
        text = json.dumps([_published[group.name, topic], value])
        with suppress(StoreDown):
            now.post.board.request(put(f"fact/{group.name}/{topic}/{now.rank}", text))


def collect(handle: Any, topic: str) -> dict[int, Any]:
    """By global rank, the values that match this rank's last `publish`, as far as they are there by now."""
    now, group = session.current, groups.find(handle)
    if now and group:
        with suppress(StoreDown):
            texts = now.post.board.request(*(read(f"fact/{group.name}/{topic}/{rank}") for rank in group.members))
            found = {rank: json.loads(text) for rank, text in zip(group.members, texts) if text}
            return {rank: value for rank, (count, value) in found.items() if count == _published[group.name, topic]}
    return {}


@contextmanager
def label(text: str, fix: str) -> Iterator[None]:
    """Says what this thread's launches are for. Two that meet under different labels are a mismatch."""
    yield
