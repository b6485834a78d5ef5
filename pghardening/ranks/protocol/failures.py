"""Tells every rank of the job's first failure."""

from __future__ import annotations

from . import mail
from .actions import Log, Message, Procedure, Sleep, read, swap
from .node import Node

_TELLING_SECONDS = 1.0


def announce(node: Node, failure: Message) -> Procedure[None]:
    """Afterwards `node.failure` is the first one, which may be another rank's."""
    text = node.encode(failure)
    (first,) = yield [swap("failure", "", text)]
    node.failure = node.decode(first) or failure
    if first == text:  # by mail too, since the store may end with this process
        peers = yield from node.present(range(node.world))
        yield from mail.ask(node, peers, {"subject": "failure", "failure": failure}, _TELLING_SECONDS)
    elif node.rank == 0:
        yield Sleep(_TELLING_SECONDS / 5)  # for that mail to get through our store


def on_failure(node: Node, letter: Message) -> Procedure[None]:
    failure = node.failure = letter["failure"]
    # On Gloo this rank's next wait fails, and tells it. On NCCL none ever may.
    if failure["is_uncaught"] and any(each.backend not in ("gloo", "") for each in node.channels.values()):
        yield Log(failure)


def look_up(node: Node) -> Procedure[None]:
    if not node.failure:
        node.failure = node.decode((yield [read("failure")])[0])
