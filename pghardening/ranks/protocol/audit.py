"""Compares running digests in the background. In a round a rank reads its neighbours' states, and publishes its own."""

from __future__ import annotations

from typing import Sequence

from . import disputes, mail
from .actions import Message, Procedure, Sleep, put
from .channel import Channel
from .node import Node


def publish(node: Node) -> Procedure[None]:
    channels = {each.name: _summary(node, each) for each in node.channels.values()}
    text = node.encode({**node.about, "last": node.reached(), "channels": channels})
    if text != node.published:
        yield [put(f"state/{node.rank}", text)]
        node.published = text


def _summary(node: Node, channel: Channel) -> Message:
    summary: Message = {"position": channel.position, "offset": channel.offset if channel.is_compared else None}
    if _is_audited(node, channel):
        summary["digests"] = [[count, digest] for count, (digest, _) in channel.marks().items()]
        if channel.has_splits:
            summary["sums"] = list(node.sums(channel).items())
    return summary


def _is_audited(node: Node, channel: Channel) -> bool:
    return channel.is_audited and node.sees_every_launch and (node.mode != "off" or bool(channel.diagnose))


def audit(node: Node) -> Procedure[None]:
    active = [each for each in node.channels.values() if each.position and each.is_compared and not each.is_gloo_stream]
    neighbours = {rank for each in active for rank in each.neighbours}
    # Rank 0 may host the store, and once that is gone nobody can say where it was.
    yield from node.read_states(sorted(neighbours | ({0} - set(node.states)) - {node.rank}))
    yield from publish(node)
    if neighbours <= set(node.states) or node.now - node.started_at < node.patience:  # they may be joining
        node.unchecked.pop("absent", None)
    else:
        node.unchecked["absent"] = "some ranks run without pghardening"
    for channel in active:
        suspects = _suspects(node, channel) if _is_audited(node, channel) else []
        if suspects and node.suspected_at.get(channel.name) != _progress(node, channel):
            progress = _progress(node, channel)
            yield from disputes.look_into(node, channel, suspects)
            node.suspected_at[channel.name] = progress


def _progress(node: Node, channel: Channel) -> object:
    """Values that differ for a moment need no second look until a rank has moved on."""
    peers = [node.position_of(channel, rank) for rank in channel.neighbours]
    return channel.position, peers, "is_leaving" in node.about if channel.diagnose else node.now // node.patience


def _suspects(node: Node, channel: Channel) -> Sequence[int]:
    differing = next((rank for rank in channel.neighbours if node.differs_from(channel, rank)), None)
    if differing is not None:
        return [differing]
    return [rank for rank in channel.members if rank != node.rank] if node.is_unbalanced(channel) else []


def on_publish(node: Node, question: Message) -> Procedure[None]:
    yield from publish(node)


def finish(node: Node, channels: Sequence[Channel]) -> Procedure[None]:
    """Before these channels close: stays, for a bounded time, until the neighbours have made the last calls too."""
    deadline, pause = node.now + node.patience, 0.0005
    while True:
        yield from audit(node)
        behind = {rank for each in channels if _is_audited(node, each) for rank in node.behind(each)}
        awaited = sorted(rank for rank in behind if not {"left", "is_leaving"} & set(node.states[rank]))
        if not (awaited or node.open_inquiries) or node.due or node.now > deadline:
            return
        yield from mail.ask(node, awaited, {"subject": "publish"}, deadline - node.now)
        yield Sleep(pause)
        pause = min(2 * pause, 0.1)
