"""Turns a suspicion into a verdict. Only records from live ranks count, so stale keys can't accuse anyone."""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Sequence

from ..calls import plans
from ..core.errors import message
from ..core.patch import Patch, logger
from . import facts, recorder, rules
from .ledger import Channel, Entry, Ledger
from .post import Message, Post

_SETTLING_SECONDS = 0.3
_RECORDING_SECONDS = 0.1
_AFTERMATH_SECONDS = 60


class Disputes:
    def __init__(self, patch: Patch, post: Post, ledger: Ledger) -> None:
        self.patch, self.post, self.ledger = patch, post, ledger
        self.verdicts: list[Message] = []  # those that this rank has yet to raise or warn about
        self._recent: deque[Message] = deque(maxlen=32)
        self._doubts: set[str] = set()
        post.handlers["record"] = self._on_record
        post.listeners["dispute"] = self._on_outcome

    # Finding out

    def resolve(self, channel: Channel, position: int) -> None:
        if not any(self._is_about(verdict, channel, position) for verdict in list(self.verdicts)):
            self.post.inquire("dispute", f"{channel.name}/{position}", lambda: self._investigate(channel, position))

    def _investigate(self, channel: Channel, position: int) -> tuple[Message, Sequence[int]]:
        audience = self.post.present(channel.members, fresh=True)
        outcome: Message = {"channel": channel.name, "position": position}
        records, audience = self._survey(audience, {**outcome, "exact": False})
        finding = rules.judge(records, channel.members, channel.backend) if records else None
        counts_all = (channel.parent or channel).counter or channel is self.ledger.creations
        shifts = {(record["unseen"], *record.get("batched", ())) for record in records}
        if finding and (not counts_all or len(shifts) > 1):
            # Launches that no wrapper saw may have shifted one rank's positions against another's. So may batches:
            # NCCL can carry them on another communicator than single messages, which they then overtake.
            time.sleep(0 if counts_all else _SETTLING_SECONDS)
            before, (records, _) = records, self._survey(audience, {**outcome, "exact": True})
            mine = next((record["anchor"] for record in records if record["rank"] == self.post.rank), None)
            records = [record for record in records if mine is not None and record["anchor"] == mine]
            finding = rules.judge(records, channel.members, channel.backend) if records else None
            if not finding and all(record["unseen"] is not None for record in before):
                outcome["drifted"] = True
        if not finding:
            return outcome, audience
        outcome.update(self._verdict(channel, position, records, finding))
        if outcome["is_error"]:  # ranks of other groups will fail too, and should know why
            outsiders = sorted(set(range(self.post.world)) - set(channel.members))
            audience = [
                *audience,
                *(rank for rank in self.post.present(outsiders) if rank not in self.post.silent),
            ]
        return outcome, audience

    def _verdict(self, channel: Channel, position: int, records: Sequence[Message], finding: rules.Finding) -> Message:
        calls = " and ".join(dict.fromkeys(record["call"] for record in sorted(records, key=lambda each: each["rank"])))
        title = f"ranks disagree on {calls} #{position + 1} {'from' if channel.parent else 'of'} {channel.label}"
        return {
            "problem": "\n".join([f"{title}: {finding.what}", *rules.table(records)]),
            "fix": rules.fix(finding, records),
            "is_error": finding.is_certain or self.patch.mode == "strict",
            "attempt": max(record["attempt"] for record in records),
            "stopped": any(record["held"] for record in records),
            "doubt": f"{calls} {finding.what} {sorted({record['site'] for record in records})}",
        }

    def _survey(self, ranks: Sequence[int], question: Message) -> tuple[list[Message], list[int]]:
        """The records that can be compared, and the ranks that answered."""
        replies = self.post.ask(ranks, {**question, "kind": "record"}, self.post.patience)
        records = [reply for reply in replies.values() if reply]
        # Where upstream rejects a call on every rank, some may have moved on to their fallback already.
        latest = max((record["attempt"] for record in records), default=0)
        return [record for record in records if record["attempt"] == latest or record["launched"]], list(replies)

    def record_at(self, channel: Channel, position: int) -> Message | None:
        is_past = channel.position() > position
        entry = channel.entry_at(position)
        if entry:
            return facts.record(entry, self.post.rank)
        history = channel.entries()
        is_forgotten = len(history) == channel.history.maxlen and position < history[0].position
        if is_past and not is_forgotten and channel.counter and channel.backend == "gloo":
            operation = self._recorded(channel, position + channel.messages + 1)
            return facts.recorded(operation, self.post.rank, position) if operation else None
        return None

    def _recorded(self, channel: Channel, launch: int) -> recorder.Operation | None:
        """Gloo counts a launch a moment before it records it. It never records a message, so the wait is short."""
        deadline, operations = time.monotonic() + _RECORDING_SECONDS, self._launched(channel)
        while operations and operations[-1].launch < launch and time.monotonic() < deadline:
            time.sleep(0.002)
            operations = self._launched(channel)
        return next((each for each in operations if each.launch == launch), None)

    def _launched(self, channel: Channel) -> list[recorder.Operation]:
        return [each for each in self.ledger.operations(channel.backend) if each.group_name == channel.group_name]

    def _on_record(self, question: Message) -> Message:
        channel, position = self.ledger.channels.get(question["channel"]), question["position"]
        if channel and self._has_unseen_messages(channel):
            self._give_up(channel)
        if not channel or channel.drifted:
            return {}
        if channel.position() <= position and not channel.entry_at(position):
            channel.requested[position] = True
        record = self.record_at(channel, position)
        return {**record, "anchor": self._anchor(channel, record)} if record and question["exact"] else record or {}

    def _has_unseen_messages(self, channel: Channel) -> bool:
        """Gloo's counter would show them, but NCCL's leaves messages out."""
        if not channel.parent or channel.backend != "nccl" or channel.drifted:
            return False
        if plans.may_have_missed_a_message():
            return True
        return max((each.transfer for each in self._launched(channel.parent)), default=0) > channel.parent.transfers

    def _anchor(self, channel: Channel, record: Message) -> Any:
        """Equal on two ranks only if their records are of one and the same call."""
        if not (channel.parent or channel).counter:
            # Ranks that are still in their calls after a while can't be a step apart.
            return "live" if record["live"] else None
        if channel.parent or channel.backend != "gloo":
            return None
        launches = record["launches"]
        return max((each.collective for each in self._launched(channel) if each.launch <= launches), default=None)

    # Acting on it

    def _give_up(self, channel: Channel) -> None:
        channel.drifted = True
        self.patch.unchecked = f"batches or unseen calls have put the ranks' counts for {channel.label} out of step"

    def _on_outcome(self, outcome: Message) -> None:
        channel = self.ledger.channels.get(outcome["channel"])
        if channel and outcome.get("drifted"):
            self._give_up(channel)
        if "problem" not in outcome or any(
            each["topic"] == outcome["topic"] and each["attempt"] == outcome["attempt"]
            for each in list(self._recent)
            if each["is_error"]
        ):
            return
        verdict = {**outcome, "at": time.monotonic()}
        self._recent.append(verdict)
        if not channel or self.patch.mode == "off":
            return
        if self._raises(verdict):
            entry = channel.entry_at(verdict["position"])
            has_launched = not entry.is_held if entry else channel.position() > verdict["position"]
            # If a peer was stopped in time it may yet retry, and our launched call succeed.
            if not (verdict["stopped"] and has_launched):
                self.verdicts.append(verdict)
            if has_launched and channel.backend == "nccl":  # the watchdog may end this rank, with no error to replace
                logger.warning("%s", message(self.patch.name, verdict["problem"], verdict["fix"]))
        elif verdict["doubt"] not in self._doubts:
            self._doubts.add(verdict["doubt"])
            if verdict["leader"] == self.post.rank:  # one warning a job
                self.verdicts.append(verdict)

    def _raises(self, verdict: Message) -> bool:
        return bool(verdict["is_error"]) and self.patch.mode != "warn"

    @staticmethod
    def _is_about(verdict: Message, channel: Channel, position: int) -> bool:
        return bool(verdict["channel"] == channel.name and verdict["position"] == position)

    def concerns(self, entry: Entry) -> bool:
        return any(self._is_about(verdict, entry.channel, entry.position) for verdict in list(self.verdicts))

    def will_refuse(self, entry: Entry) -> bool:
        errors = filter(self._raises, list(self.verdicts))
        return any(self._is_about(verdict, entry.channel, entry.position) for verdict in errors)

    def settle(self, entry: Entry | None = None) -> None:
        """Raises or warns, on the user's thread, about calls that this rank has reached. Without an entry, all."""
        for verdict in list(self.verdicts):
            channel = self.ledger.channels.get(verdict["channel"])
            if entry and channel and channel.position() < verdict["position"]:
                continue
            self.verdicts.remove(verdict)
            if entry and self._is_about(verdict, entry.channel, entry.position) and entry.attempt > verdict["attempt"]:
                continue
            if self._raises(verdict):
                self.post.linger()
                self.patch.refuse(verdict["problem"], verdict["fix"])
            self.patch.warn(verdict["problem"], verdict["fix"], once=verdict["doubt"])

    def cause_of(self, entry: Entry | None, is_lost_connection: bool) -> Message | None:
        """The verdict that explains a failed wait: one on that call, or one that has made a peer exit."""
        for verdict in reversed(list(self._recent)):
            is_ours = entry and self._is_about(verdict, entry.channel, entry.position)
            is_fresh = time.monotonic() - verdict["at"] < _AFTERMATH_SECONDS
            channel = self.ledger.channels.get(verdict["channel"])
            is_unseen = not entry and channel and channel.position() > verdict["position"] and is_fresh
            if verdict["is_error"] and (is_ours or is_unseen or (is_lost_connection and is_fresh)):
                self.verdicts[:] = [each for each in self.verdicts if each is not verdict]
                return verdict
        return None

    def refusals(self) -> list[str]:
        """For a hang report: why this rank did not launch a call, if it has not made another there since."""
        return [
            f"(it was stopped, because {verdict['problem'].splitlines()[0]})"
            for verdict in list(self._recent)
            for channel in [self.ledger.channels.get(verdict["channel"])]
            if verdict["is_error"] and verdict["stopped"] and channel and channel.position() == verdict["position"]
        ][-1:]

    def unsaid(self) -> list[str]:
        return [message(self.patch.name, verdict["problem"], verdict["fix"]) for verdict in self.verdicts]
