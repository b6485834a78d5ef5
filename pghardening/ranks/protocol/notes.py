"""Notes are values that ranks put in the store before a collective that they make anyway, and read after it."""

from __future__ import annotations

from typing import Any

from .actions import Procedure, Sleep, put, read, swap
from .channel import Channel
from .records import Note
from .state import RankState


def publish(state: RankState, channel: Channel, topic: str, value: Any) -> Procedure[None]:
    channel.published[topic] += 1
    key = f"note/{channel.name}/{topic}/{state.rank}"
    state.own_keys.add(key)
    yield [put(key, state.encode(Note(channel.published[topic], value)))]


def collect(state: RankState, channel: Channel, topic: str, most: int | None) -> Procedure[dict[int, Any]]:
    ranks = sorted({*channel.members[:most], state.rank})
    texts = yield [read(f"note/{channel.name}/{topic}/{rank}") for rank in ranks]
    found = {rank: state.decode(text, Note) for rank, text in zip(ranks, texts)}
    return {rank: note.value for rank, note in found.items() if note and note.count == channel.published[topic]}


def agree_on_patches(state: RankState, channel: Channel) -> Procedure[None]:
    """Agrees on the patches that every member runs. The first rank to ask finds out; the first stored list wins."""
    key, others = f"patches/{channel.name}", [rank for rank in channel.members if rank != state.rank]
    state.own_keys |= {key, f"{key}/asker"}
    text, asker = yield [read(key), swap(f"{key}/asker", "", str(state.rank))]
    is_first, common = asker == str(state.rank), set()
    deadline = state.now + state.answer_seconds * (1 if is_first else 2)
    while not text and state.now < deadline:
        if is_first:
            yield from state.present(others)
            if all(rank in state.peers for rank in others):
                common = set(state.process.patches).intersection(
                    *(state.peers[rank].process.patches for rank in others)
                )
                break
        yield Sleep(0.002 + len(others) / 2000)
        (text,) = yield [read(key)]
    (text,) = yield [swap(key, "", state.encode(Note(0, sorted(common))))]
    channel.common_patches = (state.decode(text, Note) or Note(0, [])).value
