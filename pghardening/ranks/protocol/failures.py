"""Tells every rank of the job's first failure."""

from __future__ import annotations

from contextlib import suppress

from . import mail
from .actions import Log, Message, Procedure, Sleep, StoreDown, read, swap
from .channel import Entry
from .node import Node

_TELLING_SECONDS = 1.0
_UNCAUGHT, _HANDLED = "failure", "departure"


def announce(node: Node, failure: Message) -> Procedure[Message]:
    """Returns the first of its kind, which may be another rank's. One that is being handled may yet be survived."""
    key, positions = _key(failure), {each.name: each.position for each in node.channels.values()}
    text = node.encode({**failure, "positions": positions})
    (holder,) = yield [swap(key, "", text)]
    first = node.failures[key] = node.decode(holder) or {**failure, "positions": positions}
    if holder == text:  # by mail too, since the store may end with this process
        peers = yield from node.present(range(node.world))
        yield from mail.ask(node, peers, {"subject": "failure", "failure": first}, _TELLING_SECONDS)
    elif node.rank == 0:
        yield Sleep(_TELLING_SECONDS / 5)  # for that mail to get through our store
    return first


def _key(failure: Message) -> str:
    return _UNCAUGHT if failure["is_uncaught"] else _HANDLED


def on_failure(node: Node, letter: Message) -> Procedure[None]:
    failure = node.failures[_key(letter["failure"])] = letter["failure"]
    # On Gloo this rank's next wait fails, and tells it. On NCCL none ever may.
    if failure["is_uncaught"] and any(each.backend not in ("gloo", "") for each in node.channels.values()):
        yield Log(failure)


def behind(node: Node, entry: Entry | None) -> Procedure[Message | None]:
    """The failure that explains a failed wait for this call, if there is one."""
    with suppress(StoreDown):
        for key, text in zip((_UNCAUGHT, _HANDLED), (yield [read(_UNCAUGHT), read(_HANDLED)])):
            found = node.decode(text)
            node.failures.update({key: found} if found else {})
    handled = node.failures.get(_HANDLED)
    # A rank that left while it handled an error is to blame only for calls that it did not make.
    if handled and entry and handled["positions"].get(entry.channel.name, entry.position + 1) <= entry.position:
        return handled
    return node.failures.get(_UNCAUGHT)
