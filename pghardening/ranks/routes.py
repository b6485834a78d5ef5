"""Which channel a launch belongs to."""

from __future__ import annotations

import threading
import zlib
from collections import Counter
from typing import Any, Callable, Sequence

from ..calls import groups
from ..calls.call import Call
from ..calls.groups import Group
from .protocol.channel import COLLECTIVES, MESSAGES, UNNUMBERED, Channel
from .protocol.node import Node

_MOST_GLOO_STREAMS = 1024  # as when every message has a new tag


class Route:
    """A channel, with what its launches need beside the protocol."""

    def __init__(self, channel: Channel, parent: Route | None = None) -> None:
        self.channel, self.parent = channel, parent
        self.lock = threading.RLock()  # so that threads launch in the order of their positions
        self.counter: Callable[[], int] | None = None  # the backend's own, which shows launches that we miss
        self.counted: int | None = 0  # after our last launch; None after a message, which it may or may not count
        self.any_source_tags: set[int | None] = set()  # None stands for all, once there are too many


def _counter(backend: Any) -> Callable[[], int] | None:
    try:
        backend._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):  # torchcomms' backend has none
        return None
    return backend._get_sequence_number_for_group  # type: ignore[no-any-return]


class Routes:
    """Only for groups of this job. One that spans two jobs numbers its ranks in its own way."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._routes: dict[tuple[Any, ...], Route] = {}  # by the group's handle, the backend, and for messages more
        self._incarnations: Counter[str] = Counter()  # a destroyed group's name can come again
        self._gloo_streams = 0

    def adopt(self, handle: Any) -> None:
        group, node = groups.look_up(handle), self._node
        if not group or group.size == 1 or group.rank != node.rank or group.is_reconfigurable:
            return
        for backend in sorted(set(group.backends.values()) - {"fake"}):
            if (handle, backend) not in self._routes:
                name = f"{group.name}-{zlib.crc32(repr(group.members).encode()):x}-{backend}"
                self._incarnations[name] += 1
                name = f"{name}-{self._incarnations[name]}"
                route = self._open(
                    (handle, backend), Channel(name, COLLECTIVES, group.label, group.members, node.rank, backend)
                )
                backend_object = group.backend_object(backend)
                route.counter = _counter(backend_object) if node.sees_every_launch else None
                timeout = getattr(getattr(backend_object, "options", None), "_timeout", None)
                if backend != "gloo" and timeout:
                    route.channel.timeout = timeout.total_seconds()

    def _open(self, key: tuple[Any, ...], channel: Channel, parent: Route | None = None) -> Route:
        self._node.channels[channel.name] = channel
        route = self._routes[key] = Route(channel, parent)
        return route

    def drop(self, everything: bool = False) -> None:
        """Lets go of destroyed groups, which close only with their last reference."""
        for key in [key for key in self._routes if everything or key[0] not in groups.registry("pg_map")]:
            route = self._routes.pop(key)
            self._node.close_channel(route.channel.name)
            self._gloo_streams -= bool(route.parent) and key[1] == "gloo"
            route.counter = None

    def of_group(self, group: Group) -> list[Channel]:
        routes = (self._routes.get((group.handle, backend)) for backend in sorted(set(group.backends.values())))
        return [route.channel for route in routes if route]

    def of_call(self, call: Call) -> Route | None:
        route = self._routes.get((call.group.handle, call.backend))
        if not route or (call.spec.peer and call.peer is None and not call.spec.is_p2p):
            return None
        if call.kind == "monitored_barrier":  # it is made of messages, more on rank 0 than on others
            return self._unnumbered(route, call.group.label, call.group.members)
        return self._of_message(call, route) if call.spec.is_p2p else route

    def _unnumbered(self, parent: Route, label: str, members: Sequence[int]) -> Route:
        channel = Channel("", UNNUMBERED, label, members, self._node.rank, parent.channel.backend)
        channel.is_compared = False
        return Route(channel, parent)

    def _of_message(self, call: Call, parent: Route) -> Route | None:
        group, rank = call.group, self._node.rank
        tag = call.tag if call.backend == "gloo" else 0  # NCCL ignores tags
        if call.backend not in groups.KNOWN_BACKENDS or call.peer == rank:
            parent.counted = None
            return None
        if call.peer is None:  # from now on we can't count this tag's messages by their sender
            parent.any_source_tags.add(tag if len(parent.any_source_tags) < _MOST_GLOO_STREAMS else None)
            for key, route in self._routes.items():
                if route.parent is parent and key[3:] == (rank, tag):
                    route.channel.is_compared = False
            return self._unnumbered(parent, f"{group.label}, from any rank", group.members)
        ends = (rank, call.peer) if call.kind == "send" else (call.peer, rank)
        key = group.handle, call.backend, *ends, tag
        is_full = call.backend == "gloo" and self._gloo_streams >= _MOST_GLOO_STREAMS
        if (call.kind == "recv" and not parent.any_source_tags.isdisjoint((tag, None))) or (
            is_full and key not in self._routes
        ):
            return self._unnumbered(parent, group.label, ends)
        if key not in self._routes:
            label = f"rank {ends[0]} to rank {ends[1]}{f' with tag {tag}' if tag else ''} in {group.title}"
            channel = Channel(
                f"{parent.channel.name}-{ends[0]}-{ends[1]}-{tag}", MESSAGES, label, ends, rank, call.backend
            )
            channel.group, channel.timeout = parent.channel.name, parent.channel.timeout
            self._open(key, channel, parent)
            self._gloo_streams += call.backend == "gloo"
        return self._routes[key]
