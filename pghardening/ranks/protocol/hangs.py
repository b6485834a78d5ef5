"""Notices a call that waits too long, and gets one report for the whole job."""

from __future__ import annotations

from contextlib import suppress

from ...core import text
from . import mail, report
from .actions import Log, Message, Observe, Procedure, Sleep, StoreDown
from .channel import COLLECTIVES, MESSAGES, UNNUMBERED, Channel, Entry
from .node import Node

_REUSE_SECONDS = 30
_MOST_COVERED = 64
_MOST_CHANNELS = 16  # in a snapshot


def _expects_peers(node: Node, channel: Channel) -> bool:
    """Whether a peer that is behind holds this rank up. On Gloo a message may stay open for any time."""
    is_pending = channel.kind == COLLECTIVES or (channel.kind == MESSAGES and channel.backend == "nccl")
    return is_pending and channel.is_compared and node.sees_every_launch


def _unjoined(node: Node) -> list[Entry]:
    """Of each channel, the first call that a neighbour has not made. No thread need wait for it, as on NCCL."""
    found = []
    for channel in node.channels.values():
        behind = node.behind(channel) if channel.log and _expects_peers(node, channel) else []
        if behind:
            slowest = min(node.position_of(channel, rank) or 0 for rank in behind)
            if not channel.unjoined or channel.unjoined[0] != slowest:  # it may leave the log meanwhile
                channel.unjoined = slowest, channel.log.get(slowest) or next(iter(channel.log.values()))
            found.append(channel.unjoined[1])
    return found


class Stalls:
    """The waits that have been reported, and those of them that this rank has logged."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._reported: set[Entry] = set()
        self._logged: dict[Entry, float] = {}
        self._outcome: Message | None = None

    def check(self, is_fresh: bool) -> Procedure[None]:
        """Unless their states are fresh, nothing is known of how far the neighbours are."""
        node = self._node
        waits = {entry: entry.time for entry in _unjoined(node) if is_fresh or entry in self._reported}
        waits.update(list(node.blocked.values()))
        yield from self.note_ended(waits)
        self._reported &= set(waits)
        if self._outcome is not node.outcomes.get("hang"):  # another rank has reported them
            self._outcome = node.outcomes["hang"]
            self._reported |= {entry for entry, since in waits.items() if since < self._outcome["heard_at"] - 1}
        for entry, since in waits.items():
            # A watchdog ends the process at the timeout. A neighbour's state may be two rounds old.
            limit = max(min(node.stall_seconds or 0, entry.channel.timeout / 2), 2.5 * node.period)
            if node.now - since >= limit and entry not in self._reported and not _is_covered(node, entry):
                self._reported.add(entry)
                return (yield from self._report(entry, since))

    def _report(self, entry: Entry, since: float) -> Procedure[None]:
        node, waited = self._node, self._node.now - since
        outcome = yield from _inquire(node, "")
        if outcome["leader"] == node.rank and outcome["lines"]:
            self._logged[entry] = since
            problem = "\n".join([f"{entry.describe()} has waited {waited:.0f} s{outcome['cause']}", *outcome["lines"]])
            fix = f"{outcome['fix']} The job goes on; if this wait is normal, raise PGHARDENING_STALL_SECONDS."
            yield Log({**outcome, "problem": problem, "fix": fix})

    def note_ended(self, waits: dict[Entry, float]) -> Procedure[None]:
        for entry in [each for each in self._logged if each not in waits]:
            since = self._logged.pop(entry)
            if self._node.failed_at < since:
                problem = f"{entry.describe()} completed after about {self._node.now - since:.0f} s"
                yield Log(
                    {"patch": "hang_report", "kind": "recovery", "identity": problem, "problem": problem, "fix": ""}
                )


def _is_covered(node: Node, entry: Entry) -> bool:
    outcome = node.outcomes.get("hang")
    return bool(outcome and entry.channel.name and [entry.channel.name, entry.position] in outcome["covered"])


def explain(node: Node, entry: Entry | None, failure: str) -> Procedure[Message]:
    """The report for a wait that has "timed out" or "lost a connection". Ranks that fail together share one."""
    yield Sleep(0.1)  # for those ranks to get here too
    last = node.outcomes.get("hang")
    is_recent = last and last["failure"] and node.now - last["heard_at"] < _REUSE_SECONDS
    if last and is_recent and (failure == report.LOST or not entry or _is_covered(node, entry)):
        return last
    return (yield from _inquire(node, failure))


def _inquire(node: Node, failure: str) -> Procedure[Message]:
    before = node.outcomes.get("hang")
    with suppress(StoreDown):
        yield from mail.inquire(node, "hang", "hang", lambda: _investigate(node, failure), on_report)
    if node.outcomes.get("hang") is not before:
        return node.outcomes["hang"]
    alone = report.without_store(node.rank, (yield from snapshot(node, {})), node.states)
    return _as_finding(node, {**alone, "leader": node.rank}, failure)


def _as_finding(node: Node, outcome: Message, failure: str) -> Message:
    kind = (
        "stall"
        if not failure
        else "death"
        if outcome["has_deaths"]
        else "timeout"
        if failure == report.LATE
        else "loss"
    )
    identity = [outcome["cause"], outcome["covered"][:1]]
    details = {"patch": "hang_report", "kind": kind, "identity": identity, "hosts": node.hosts(outcome["suspects"])}
    return {**outcome, **details, "covered": outcome["covered"][:_MOST_COVERED], "failure": failure}


def _investigate(node: Node, failure: str) -> mail.Investigation:
    peers = yield from node.present(range(node.world), fresh=True)
    snapshots = yield from mail.ask(node, peers, {"subject": "snapshot"}, node.patience)
    audience = list(snapshots)
    yield from node.read_states([rank for rank in peers if rank not in snapshots])  # they may have just left
    snapshots[node.rank] = yield from snapshot(node, {})
    outcome = report.lay_out(snapshots, {**node.states, node.rank: node.about}, node.world, failure)
    return _as_finding(node, outcome, failure), audience


def on_report(node: Node, outcome: Message) -> Procedure[None]:
    yield from ()
    node.outcomes["hang"] = {**outcome, "heard_at": node.now}
    node.failed_at = node.now if outcome["failure"] else node.failed_at


def snapshot(node: Node, question: Message) -> Procedure[Message]:
    """Where this rank is. Its calls are those that it may be waiting for; the peers' positions will tell."""
    channels = [each for each in node.channels.values() if each.log and _expects_peers(node, each)]
    latest = sorted((each.log[each.position - 1] for each in channels), key=lambda entry: -entry.time)
    blocked = dict(list(node.blocked.values()))
    calls = [
        {
            "channel": entry.channel.name,
            "position": None if entry.channel.kind == UNNUMBERED else entry.position,
            "members": text.runs(entry.channel.members),
            "title": entry.describe(),
            "details": [entry.signature.facts["text"], entry.site, entry.channel.note],
            "seconds": node.now - blocked.get(entry, entry.time),
            "is_blocked": entry in blocked,
            "is_last": entry is node.last,
            # NCCL's kernels hold up their stream, whatever the thread does.
            "holds_up": entry in blocked or entry.channel.backend != "gloo",
        }
        for entry in dict.fromkeys([*blocked, *_unjoined(node)[:_MOST_CHANNELS], *latest[:_MOST_CHANNELS]])
    ]
    refusals = [
        f"(it was stopped, because {verdict['problem'].splitlines()[0]})"
        for verdict in node.verdicts
        if verdict["channel"] in node.channels and node.channels[verdict["channel"]].position == verdict["position"]
    ]
    notes = refusals[-1:] or [each.note for each in node.channels.values() if each.note][:1]
    idle, process = node.now - (node.last.time if node.last else node.started_at), (yield Observe())
    return {
        **node.about,
        **process,
        "notes": notes + process["notes"],
        "calls": calls,
        "last": node.reached(),
        "positions": {each.name: each.position for each in node.channels.values()},
        "idle": idle,
        "is_busy": bool(node.last) and idle < report.STILL_SECONDS / 2,
        "has_failed": node.now - node.failed_at < node.patience,
    }
