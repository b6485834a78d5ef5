"""Turns a suspicion into a verdict. Only records fresh from live ranks count, so stale keys accuse nobody."""

from __future__ import annotations

from itertools import groupby
from typing import Sequence

from ...core import text
from . import mail, rules
from .actions import Log, Message, Procedure, Sleep
from .channel import COLLECTIVES, CREATIONS, LOG_LENGTH, MODULUS, VALUES, Channel, Entry
from .node import Node

_SETTLING_SECONDS = 0.3
_MOST_LOGGED = 2**18  # entries that one investigation fetches
_MOST_WITNESSES = 256  # of values, whose records are large


def resolve(node: Node, entry: Entry) -> Procedure[Message | None]:
    """The verdict on a call that this rank holds back, if it has one."""
    channel, position = entry.channel, entry.position
    for _ in range(3):  # an inquiry that was under way may have missed this rank
        outcome = yield from mail.inquire(
            node, "verdict", f"{channel.name}/{position}", lambda: _examine(node, channel, position, True), on_verdict
        )
        if outcome and (outcome.get("is_error") or node.rank in text.unpack(outcome["ranks"])):
            return outcome if "problem" in outcome else None
        if not outcome or not channel.is_compared:
            break
    return None


def look_into(node: Node, channel: Channel, suspects: Sequence[int]) -> Procedure[None]:
    """For a difference that the audit has found between this rank and the suspects."""
    trace = _trace_values if channel.kind == VALUES else _trace_calls
    node.open_inquiries += 1
    try:
        yield from mail.inquire(node, "verdict", channel.name, lambda: trace(node, channel, suspects), on_verdict)
    finally:
        node.open_inquiries -= 1


def _record(node: Node, channel: Channel, position: int) -> Message:
    entry = channel.entry_at(position)
    if not channel.is_compared:
        return {"is_given_up": True}
    is_in_call = entry is channel.held or any(entry is each for each, _ in list(node.blocked.values()))
    return {**entry.record(node.rank), "is_in_call": is_in_call} if entry else {}


def on_record(node: Node, question: Message) -> Procedure[Message]:
    """A rank that has not made the call yet will ask when it does."""
    yield from ()
    name, position = question["channel"], question["position"]
    channel = node.channels.get(name)
    if not channel or (channel.backend == "gloo" and channel.position <= position):
        node.must_ask_until[name] = max(position, node.must_ask_until.get(name, 0))
    return _record(node, channel, position) if channel else {}


def _survey(node: Node, channel: Channel, ranks: Sequence[int], position: int) -> Procedure[list[Message] | None]:
    """The records that can be compared. None if the ranks' positions don't stand for the same calls."""
    question = {"subject": "record", "channel": channel.name, "position": position}
    replies = yield from mail.ask(node, ranks, question, node.patience)
    records = [each for each in (_record(node, channel, position), *replies.values()) if each]
    if any("is_given_up" in each for each in records) or len({each["offset"] for each in records}) > 1:
        return None
    # Where upstream rejects a call on every rank, some may have moved on to their fallback already.
    latest = max((each["attempt"] for each in records), default=0)
    return [each for each in records if each["attempt"] == latest or each["state"] == "launched"]


def _examine(node: Node, channel: Channel, position: int, is_stopped: bool) -> mail.Investigation:
    peers, deadline = (yield from node.present(channel.members, fresh=True)), node.now + node.patience
    while True:
        records = yield from _survey(node, channel, peers, position)
        finding = records and rules.judge(records, channel.members, channel.backend)
        # Whether a longer buffer aborts Gloo's broadcast depends on the ranks that it is passed on to.
        is_open = finding and records and not finding.is_certain and records[0]["family"] == "broadcast"
        if not is_open or len(records or ()) > len(peers) or node.now > deadline:
            break
        yield Sleep(0.02)
    if finding and not node.sees_every_launch and channel.kind != CREATIONS:
        # Launches that we don't see may have shifted a rank's positions. But then one would have left its call by now.
        yield Sleep(_SETTLING_SECONDS if finding.is_certain else 0)
        again = yield from _survey(node, channel, peers, position)
        records = [each for each in again or () if each["is_in_call"]]
        finding = records and rules.judge(records, channel.members, channel.backend)
    outcome: Message = {
        "channel": channel.name,
        "position": position,
        "ranks": text.runs(sorted(each["rank"] for each in records or ())),
        "is_misaligned": records is None,
        "is_stopped": is_stopped,
    }
    if not finding or not records:
        return outcome, peers
    calls = " and ".join(dict.fromkeys(each["call"] for each in sorted(records, key=lambda each: each["rank"])))
    title = f"ranks disagree on {channel.describe(calls, position)}: {finding.what}"
    outcome["problem"], outcome["fix"] = "\n".join([title, *rules.table(records)]), rules.fix(finding, records)
    outcome["doubt"], outcome["suspects"] = rules.doubt(finding, records), rules.minority(records)
    return (yield from _pronounce(node, outcome, peers, finding.is_certain))


def _pronounce(node: Node, outcome: Message, peers: Sequence[int], is_certain: bool) -> mail.Investigation:
    outcome["is_error"] = node.mode == "strict" or (is_certain and node.mode != "warn")
    outcome.update(patch="rank_agreement", kind="mismatch", hosts=node.hosts(outcome["suspects"]))
    outcome["identity"] = outcome["doubt"]
    if outcome["is_error"]:  # ranks of other groups will fail too, and should know why
        everyone = yield from node.present(range(node.world))
        peers = [rank for rank in everyone if node.silent_until.get(rank, 0) <= node.now]
    return outcome, peers


def _digests(channel: Channel, length: int) -> Message:
    entries = list(channel.log.values())[-length:] if channel.is_compared else []
    return {str(each.position): [each.digest, each.balance] for each in entries}


def on_digests(node: Node, question: Message) -> Procedure[Message]:
    yield from ()
    channel = node.channels.get(question["channel"])
    return _digests(channel, question["length"]) if channel else {}


def _differences(node: Node, channel: Channel, ranks: Sequence[int]) -> Procedure[dict[int, bool]]:
    """For each position that all of these ranks still have in their logs, whether they differ by then."""
    length = min(LOG_LENGTH, _MOST_LOGGED // len(ranks))
    question = {"subject": "digests", "channel": channel.name, "length": length}
    replies = yield from mail.ask(node, ranks, question, node.patience)
    logs = [_digests(channel, length), *(replies.get(rank, {}) for rank in ranks)]
    is_whole = len(logs) == len(channel.members)
    return {
        int(position): len({log[position][0] for log in logs}) > 1
        or (is_whole and sum(log[position][1] for log in logs) % MODULUS != 0)
        for position in logs[0]
        if all(position in log for log in logs)
    }


def _trace_calls(node: Node, channel: Channel, suspects: Sequence[int]) -> mail.Investigation:
    differences = yield from _differences(node, channel, suspects)
    first = next((position for position, differs in differences.items() if differs), None)
    outcome: Message = {"channel": channel.name, "ranks": []}
    peers: Sequence[int] = []
    if first is not None:
        outcome, peers = yield from _examine(node, channel, first, False)
        if "problem" in outcome or outcome["is_misaligned"] or first == 0 or first - 1 in differences:
            # A call that is being retracted differs for a moment only.
            is_lasting = "problem" in outcome or (yield from _differences(node, channel, suspects)).get(first)
            return {**outcome, "ends_audit": bool(is_lasting)}, peers
    elif differences:
        return outcome, peers
    # The call has left the logs, or its rank has left the job. The published digests are all that there is to go by.
    yield from node.read_states(suspects)
    differing = [rank for rank in suspects if node.differs_from(channel, rank)]
    if not differing and not node.is_unbalanced(channel):
        return outcome, peers
    if any(node.states[rank]["channels"].get(channel.name, {}).get("offset") != channel.offset for rank in differing):
        return {**outcome, "is_misaligned": True}, peers
    peers, outcome["ends_audit"] = (yield from node.present(channel.members)), True
    if channel.kind != COLLECTIVES or channel.backend == "gloo":  # there a difference may be harmless
        return outcome, peers
    involved = sorted([node.rank, *(differing or suspects)])
    outcome.update(
        problem=f"{text.ranks(involved)} disagree on one of the first {channel.position} calls of {channel.label}, "
        "of which the details are no longer known",
        fix="rerun with PGHARDENING=strict, which stops that call and names its line.",
        doubt=channel.name,
        position=-1,
        is_stopped=False,
        ranks=text.runs(involved),
        suspects=differing,
    )
    return (yield from _pronounce(node, outcome, peers, True))


def _trace_values(node: Node, channel: Channel, suspects: Sequence[int]) -> mail.Investigation:
    differences = yield from _differences(node, channel, suspects)
    last = first = max(differences, default=0)
    while differences.get(first - 1):
        first -= 1
    # Values that have differed for as long before, and then agreed again, may do so on purpose.
    healed = [
        len(list(run)) for differs, run in groupby(each for at, each in differences.items() if at < first) if differs
    ]
    entry = channel.log.get(last)
    needed = max([*healed, 0]) + 1
    if entry and "is_leaving" not in node.about:
        needed = max(needed, entry.signature.facts.get("persistence", 1))
    outcome: Message = {"channel": channel.name, "ranks": []}
    if not differences.get(last) or last - first + 1 < needed or not channel.diagnose:
        return outcome, []
    peers = yield from node.present(channel.members)
    witnesses = sorted({*peers[:_MOST_WITNESSES], *suspects})
    earliest = yield from _survey(node, channel, witnesses, first)
    latest = yield from _survey(node, channel, witnesses, last)
    if earliest is None or latest is None:
        return {**outcome, "is_misaligned": True}, peers
    if len(earliest) < len(latest) or (first and first - 1 not in differences):  # it has left the logs
        earliest = [{**each, "is_bound": True} for each in (earliest if len(earliest) == len(latest) else latest)]
    diagnosis = channel.diagnose(earliest, latest) if len(latest) > 1 else None
    if not diagnosis:
        return outcome, []
    outcome.update(diagnosis, position=last, is_stopped=False, ends_audit=True)
    outcome.update(ranks=text.runs(sorted(each["rank"] for each in latest)), hosts=node.hosts(diagnosis["suspects"]))
    return outcome, peers


def on_verdict(node: Node, outcome: Message) -> Procedure[None]:
    verdict = node.outcomes["verdict"] = {**outcome, "heard_at": node.now}
    channel = node.channels.get(verdict["channel"])
    if channel and verdict.get("ends_audit") and not channel.is_audited:  # another rank's inquiry came first
        return
    if channel and verdict.get("is_misaligned"):
        node.stop_comparing(channel, f"the ranks' counts for {channel.label} are out of step")
    elif channel and verdict.get("ends_audit"):  # the digests will differ from now on
        channel.is_audited = False
        node.unchecked[channel.name] = f"the audit of {channel.label} has ended at a difference"
    if "problem" not in verdict:
        return
    if verdict["is_error"]:
        node.verdicts.append(verdict)
        if channel and (node.mode != "off" or channel.kind == VALUES):
            if not verdict["is_stopped"]:
                node.due.append(verdict)
            # On Gloo a peer that was stopped may yet retry, and if it exits, our wait fails and tells why.
            has_launched = channel.position > verdict["position"]
            if has_launched and not (verdict["is_stopped"] and channel.backend == "gloo"):
                yield Log(verdict)
    elif verdict["doubt"] not in node.doubts:
        node.doubts.add(verdict["doubt"])
        if verdict["leader"] == node.rank:  # one warning a job
            node.due.append(verdict)
