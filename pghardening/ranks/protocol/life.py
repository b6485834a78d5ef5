"""The procedures that run in the background, from a rank's joining to its leaving."""

from __future__ import annotations

from . import audit, disputes, failures, gate, hangs, mail
from .actions import Procedure, Sleep, StoreDown
from .node import Handler, Node

_HANDLERS: dict[str, Handler] = {
    "record": disputes.on_record,
    "digests": disputes.on_digests,
    "verdict": disputes.on_verdict,
    "publish": audit.on_publish,
    "snapshot": hangs.snapshot,
    "hang": hangs.on_report,
    "failure": failures.on_failure,
}


def serve(node: Node) -> Procedure[None]:
    return mail.serve(node, _HANDLERS)


def watch(node: Node, stalls: hangs.Stalls) -> Procedure[None]:
    # Rounds are spread evenly, higher ranks first, so that sums climb the tree within one round.
    due = node.now + node.period * (node.world - node.rank) / node.world
    while True:
        yield Sleep(max(0, due - node.now))
        due = max(due + node.period, node.now) if node.now >= due else due  # a round may be brought forward
        try:
            yield from audit.audit(node)
            yield from gate.tidy(node)
            is_fresh = True
        except StoreDown:
            node.published, is_fresh = "", False
        if node.stall_seconds:
            yield from stalls.check(is_fresh)


def leave(node: Node, stalls: hangs.Stalls, how: str, is_clean: bool) -> Procedure[None]:
    if is_clean:
        node.about["is_leaving"] = True
        yield from audit.finish(node, list(node.channels.values()))
        yield from stalls.note_ended(dict(list(node.blocked.values())))
    node.about["left"] = how
    yield from audit.publish(node)
    yield from mail.linger(node)
