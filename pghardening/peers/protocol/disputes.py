"""Turns a suspected mismatch into a *verdict*: one rank's ruling on the calls, which it sends to the others.

Only this run's records of the calls themselves count as evidence, never digests.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Sequence

from ...core import text
from ...core.parties import parties
from ..analysis import mismatch_wording, mismatches
from ..analysis.forks import Fork, Side
from ..analysis.mismatches import Difference
from ..records.calls import HELD, LAUNCHED, CallRecord, LastCalls, NotCompared
from ..records.letters import AskRecord, AskTrail
from ..records.outcomes import Verdict
from ..records.trails import Trail
from .actions import Procedure, Sleep, StoreDown, read
from .calls import Calls
from .channel import Channel
from .directory import Directory
from .entries import Entry
from .mail import Investigation, Mail
from .member import Member
from .questions import Questions

_MOST_TRIES = 3
_MOST_SIDES = 4
_MOST_LAUNCHED = 4  # distinct calls that a verdict carries


def slot_key(channel: Channel, position: int) -> str:
    return f"call/{channel.name}/{position}"


def trail_key(channel: Channel, position: int) -> str:
    return f"trail/{channel.name}/{position}"


def last_calls_key(rank: int) -> str:
    return f"last_calls/{rank}"


class Disputes:
    def __init__(self, me: Member, directory: Directory, mail: Mail, calls: Calls, questions: Questions) -> None:
        self._me = me
        self._directory = directory
        self._mail = mail
        self._calls = calls
        self._questions = questions
        mail.handle(AskTrail, self._give_a_trail)

    def examine(
        self, channel: Channel, position: int, is_held_back: bool, slot: CallRecord | None = None
    ) -> Procedure[Verdict | None]:
        """`slot` is a call that a peer has left at the gate, and that counts if that peer gives no answer."""
        investigate = partial(self._investigate, channel, position, is_held_back, slot)
        return self._mail.inquire(Verdict, f"{channel.name}/{position}", investigate)

    def resolve(self, entry: Entry) -> Procedure[Verdict | None]:
        """Returns the verdict on a call that this rank holds back, or None if there is no finding."""
        for _ in range(_MOST_TRIES):  # an inquiry that was under way may have missed this rank
            verdict = yield from self.examine(entry.channel, entry.position, is_held_back=True)
            if not verdict:
                return None
            if verdict.is_error or self._me.rank in text.unpack(verdict.ranks):
                return verdict if verdict.finding else None
            if not entry.channel.is_compared:
                return None
        return None

    def own_record(self, channel: Channel, position: int) -> CallRecord | NotCompared | None:
        if not channel.is_compared:
            return NotCompared()
        entry = channel.entry_at(position)
        return entry.record(self._me.rank) if entry else None

    def last_calls(self, ranks: Sequence[int]) -> Procedure[dict[int, LastCalls]]:
        """Returns, by rank, the last calls that any of these ranks have left in the store."""
        if not ranks:
            return {}
        texts = yield [read(last_calls_key(rank)) for rank in ranks]
        found = {rank: self._me.decode(each, LastCalls) for rank, each in zip(ranks, texts)}
        return {rank: each for rank, each in found.items() if each}

    def _investigate(
        self, channel: Channel, position: int, is_held_back: bool, slot: CallRecord | None
    ) -> Investigation[Verdict]:
        peers = yield from self._directory.present(channel.members, fresh=True)
        deadline = self._me.now + self._me.answer_seconds
        while True:
            records = yield from self._survey(channel, peers, position, slot)
            if records is None:
                return Verdict(channel=channel.name, position=position, is_misaligned=True), peers
            difference = mismatches.judge(records, channel.members, channel.backend)
            has_heard_all = len(records) > len(peers)
            if has_heard_all or self._me.now > deadline or not _may_become_certain(difference, records):
                break
            yield Sleep(0.02)
        verdict = Verdict(channel=channel.name, position=position)
        verdict.ranks = text.runs(sorted(each.rank for each in records))
        if difference:
            sides = yield from self._sides(channel, position, records, slot)
            title = channel.describe(mismatch_wording.names_of_the_calls(records), position)
            verdict.finding = mismatch_wording.finding(title, difference, records, Fork(sides))
            verdict.finding.hosts = self._directory.hosts(verdict.finding.suspects)
            self._rule(verdict, difference, records, is_held_back)
            if difference.is_certain:
                alike = parties({each.rank: each.key for each in records})
                yield from self._questions.add_the_differences(verdict.finding, list(alike.values()))
        if verdict.is_error:  # ranks of other groups will fail too, and should know why
            everyone = yield from self._directory.present(range(self._me.world))
            peers = self._directory.not_silent(everyone)
        return verdict, peers

    def _sides(
        self, channel: Channel, position: int, records: list[CallRecord], slot: CallRecord | None
    ) -> Procedure[list[Side]]:
        """Returns the largest sets of ranks whose trails are alike, each with the trail of one of them."""
        alike = list(parties({each.rank: each.trail for each in records}).values())[:_MOST_SIDES]
        question = AskTrail(channel.name, position)
        asked = [ranks[0] for ranks in alike if self._me.rank not in ranks]
        trails = {}
        with suppress(StoreDown):
            if slot and slot.rank in asked:
                (text_of_it,) = yield [read(trail_key(channel, position))]
                trails[slot.rank] = self._me.decode(text_of_it, Trail)
            present = [rank for rank in asked if not trails.get(rank) and not self._directory.has_left(rank)]
            trails.update((yield from self._mail.ask(present, question)))
        own = yield from self._give_a_trail(question)
        found = [(ranks, own if self._me.rank in ranks else trails.get(ranks[0])) for ranks in alike]
        return [Side(ranks, trail) for ranks, trail in found if trail]

    def _give_a_trail(self, question: AskTrail) -> Procedure[Trail | None]:
        yield from ()
        channel = self._calls.channels.get(question.channel)
        entry = channel.entry_at(question.position) if channel else None
        return entry.trail() if entry else None

    def _rule(self, verdict: Verdict, difference: Difference, records: list[CallRecord], is_held_back: bool) -> None:
        mode = self._me.checks.mode
        verdict.is_certain = difference.is_certain
        verdict.is_held_back = is_held_back
        verdict.is_error = mode == "strict" or (difference.is_certain and mode != "warn")
        if verdict.is_error:
            verdict.ends_audit = not is_held_back
            launched = {each.key: each for each in records if each.stage != HELD}
            verdict.launched = list(launched.values())[:_MOST_LAUNCHED]

    def _survey(
        self, channel: Channel, peers: Sequence[int], position: int, slot: CallRecord | None
    ) -> Procedure[list[CallRecord] | None]:
        """Collects the ranks' comparable records at a position. Returns None if their positions are out of step."""
        replies = yield from self._mail.ask(peers, AskRecord(channel.name, position))
        if slot and slot.rank in peers:
            replies.setdefault(slot.rank, slot)
        gone = [rank for rank in channel.tree.neighbours if self._directory.has_left(rank) and rank not in replies]
        answers = list(replies.values())
        for last in (yield from self.last_calls(gone)).values():
            answers += [each for each in last.records.get(channel.name, ()) if each.position == position]
        answers.insert(0, self.own_record(channel, position))
        records = [each for each in answers if isinstance(each, CallRecord)]
        if NotCompared() in answers or len({each.offset for each in records}) > 1:
            return None
        # If torch rejects a call on every rank, some ranks may have moved on to their fallback already.
        latest = max((each.attempt for each in records), default=0)
        return [each for each in records if each.attempt == latest or each.stage == LAUNCHED]


def _may_become_certain(difference: Difference | None, records: Sequence[CallRecord]) -> bool:
    """Whether a longer buffer aborts Gloo's broadcast depends on the ranks that it is passed on to."""
    if not difference or difference.is_certain:
        return False
    return records[0].what.family == "broadcast"
