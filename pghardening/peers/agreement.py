"""Compares a call with the same call on other ranks, before it is launched. docs/ranks.md has the protocol."""

from __future__ import annotations

import time
from collections import deque
from contextlib import suppress
from typing import Sequence

from ..calls.call import Splits
from ..calls.threads import busy
from ..core import callsite
from ..core.patch import Patch
from . import budget, facts
from .board import Operation, StoreDown, delete, put, read, swap
from .disputes import Disputes
from .ledger import Channel, Entry, Ledger, waits
from .post import Message, Post
from .rules import may_conflict

_KEPT_SLOTS = 128
_PAIRWISE_RANKS = 32  # up to here, every pair's all-to-all splits are compared; beyond, only the first rank's
_VOLATILE = 8  # new calls in a row, after which every rank expects another
_ARRIVAL_SECONDS = 2.0
_ASYNC_SECONDS = 0.1
_POLLING_SECONDS = 0.003  # the call would have waited for peers anyway, but we are this late to see them arrive
_MOST_REQUESTED = 256


class Agreement:
    def __init__(self, patch: Patch, post: Post, ledger: Ledger) -> None:
        self.patch, self.post, self.ledger = patch, post, ledger
        self.disputes = Disputes(patch, post, ledger)
        self.suspects: deque[tuple[Channel, int]] = deque(maxlen=16)  # for the watcher to look into
        self.is_strict = patch.mode == "strict"
        self._slots: deque[str | None] = deque()  # the keys that our recent checks made, to delete in turn
        self._unanswered: deque[tuple[Message, set[int]]] = deque(maxlen=4)  # async calls did not wait for these
        post.handlers["check"] = self._on_check

    def before(self, entry: Entry, is_new: bool, streak: int | None) -> None:
        """Before the launch of a call that is novel or asked about; in `strict`, or with a verdict due, of any."""
        if self.disputes.verdicts:
            self.disputes.settle(entry)
        channel = entry.channel
        is_disputed = channel.take_request(entry.position) if channel.requested else None
        is_due = is_disputed is not None or self.is_strict
        is_volatile = (streak or 0) > _VOLATILE or channel is self.ledger.creations
        if (is_new or is_volatile or is_due) and not channel.drifted:
            funds = budget.of(entry.signature.context == facts.EXCHANGE)
            if is_due or time.monotonic() >= funds.resumes_at:
                # A peer whose call is not new, or whose budget is spent too, won't look at the store unless told to.
                may_be_alone = funds.has_skipped or ((streak is not None or entry.unseen) and not is_volatile)
                try:
                    self._check(entry, funds, bool(is_new and may_be_alone), bool(is_disputed))
                except StoreDown as reason:
                    self.patch.unchecked = str(reason)
            else:
                self._note_skipped(funds)
        if self.disputes.verdicts:
            self.disputes.settle(entry)

    def token_with(self, token: int, splits: Splits) -> int:
        """Splits that can't be compared need not make a call look new."""
        if self.is_strict or time.monotonic() >= budget.SPLITS.resumes_at:
            return hash((token, splits))
        self._note_skipped(budget.SPLITS)
        return token

    def _note_skipped(self, funds: budget.Budget) -> None:
        funds.has_skipped = True
        self.patch.unchecked = "calls changed too fast for all to be compared; `strict` compares every one"

    def _check(self, entry: Entry, funds: budget.Budget, must_ask: bool, is_disputed: bool) -> None:
        channel = entry.channel
        if facts.is_only_traced():
            return
        if len(busy) > 1 and any(each.channel is channel and each is not entry for each in waits().values()):
            # Two threads race for this position, and holding one of them back could change who gets it.
            channel.drifted, self.patch.unchecked = True, f"several threads use {channel.label} at once"
            return
        started, waited = time.monotonic(), 0.0
        entry.site = callsite.user_line()
        record = facts.summary(entry, self.post.rank)
        funds.has_skipped = False
        peers = self._peers(entry) if must_ask else []
        try:
            first, conflict = self._exchange(channel, record, self._encode(entry, is_asking=bool(peers)))
            if conflict or is_disputed:
                self.disputes.resolve(channel, entry.position)
            elif first["rank"] == self.post.rank and peers:
                waited = self._ask(entry, peers)
                channel.asking_seconds = _lost_since(started, waited)
            elif first.get("asking") and first["rank"] != self.post.rank and not entry.attempt:
                waited = self._await_clearance(entry)
        finally:
            if not self.is_strict:
                funds.spend(_lost_since(started, waited))

    def _peers(self, entry: Entry) -> list[int]:
        others = [rank for rank in entry.channel.members if rank != self.post.rank]
        if self.is_strict and not entry.unseen and all(self.post.cards.get(rank, {}).get("strict") for rank in others):
            return []
        return others

    def _encode(self, entry: Entry, is_asking: bool) -> str:
        """The entry's summary, and whether we are still asking peers. What repeats is encoded once."""
        start = "" if entry.splits else entry.signature.encoded
        if not start:
            start = self.post.encode({**entry.facts(), "rank": self.post.rank})[:-1]
            entry.signature.encoded = "" if entry.splits else start
        return f'{start}, "position": {entry.position}, "unseen": {entry.unseen}, "asking": {is_asking:d}}}'

    def _exchange(self, channel: Channel, record: Message, text: str) -> tuple[Message, bool]:
        """Returns the record of the first rank to get here, and whether any record conflicts with ours."""
        slot = _slot(channel, record["position"])
        operations: list[Operation] = [swap(slot, "", text)]
        if record["family"] == "all_to_all" and 2 < len(channel.members) <= _PAIRWISE_RANKS:
            keys = {rank: f"splits/{channel.name}/{record['position'] % 4}/{rank}" for rank in channel.members}
            operations += [put(keys.pop(self.post.rank), text), *map(read, keys.values())]
        if len(self._slots) >= _KEPT_SLOTS:  # many at once, since each answer may cost a wake-up
            with suppress(IndexError):
                operations += map(delete, filter(None, [self._slots.popleft() for _ in range(_KEPT_SLOTS // 2)]))
        answers = self.post.board.request(*operations)
        self._slots.append(slot if answers[0] == text else None)
        others = [self.post.decode(each) for each in answers if isinstance(each, str) and each != text]
        if answers[0] != text and not others[0]:
            self.patch.unchecked = "the store holds garbage under our keys"
        conflict = any(
            other
            and other["position"] == record["position"]
            and may_conflict(other, record, channel.members, channel.backend)
            for other in others
        )
        return (others[0] if answers[0] != text else None) or record, conflict

    def _ask(self, entry: Entry, peers: Sequence[int]) -> float:
        """Returns how long peers took to arrive, which the call would have waited for anyway."""
        channel, is_async = entry.channel, entry.signature.is_async
        present = self.post.present(peers)
        if len(present) < len(peers) and entry.position:
            self.patch.unchecked = "some ranks run without pghardening"
        # A peer's next launch may come from C++, where nothing can stop it. Then it is ours that must wait.
        arrival = (
            _ARRIVAL_SECONDS
            if entry.unseen and channel.backend == "gloo" and not is_async and not channel.parent
            else 0
        )
        asked = [rank for rank in present if rank not in self.post.silent]
        question = {"kind": "check", "channel": channel.name, "position": entry.position, "arrival": arrival}
        # What this question costs is not known yet, so peers pay for the one before.
        bill = {"cost": channel.asking_seconds, "all_to_all": entry.signature.context == facts.EXCHANGE}
        seconds = _ASYNC_SECONDS if is_async else self.post.patience + arrival
        replies = self.post.ask(asked, question if self.is_strict else {**question, **bill}, seconds)
        if len(replies) < len(asked) and is_async:
            self._unanswered.append((question, set(asked) - set(replies)))
        elif len(replies) < len(asked):
            self.post.silent.update(set(asked) - set(replies))
            self.patch.unchecked = "some ranks did not answer in time"
        if any(reply.get("conflict") for reply in replies.values()):
            self.disputes.resolve(channel, entry.position)
        if not self.disputes.will_refuse(entry):  # or ranks that agree with us may launch before they have the verdict
            self.post.board.request(put(_slot(channel, entry.position), self._encode(entry, is_asking=False)))
        return float(max((reply.get("waited", 0) for reply in replies.values()), default=0))

    def _await_clearance(self, entry: Entry) -> float:
        """Agreeing with the first rank is not enough while it is still asking the others."""
        started, pause = time.monotonic(), 0.0003
        limit = _ASYNC_SECONDS if entry.signature.is_async else self.post.patience + _ARRIVAL_SECONDS
        while time.monotonic() - started < limit and not self.disputes.concerns(entry):
            time.sleep(pause)
            pause = min(pause * 1.5, max(0.01, len(entry.channel.members) / 2000))
            first = self.post.decode(*self.post.board.request(read(_slot(entry.channel, entry.position))))
            if not first or not first.get("asking"):
                break
        return time.monotonic() - started

    def _on_check(self, question: Message) -> Message | None:
        """On the watcher: compares our call at that position now, or has it compared when we get there."""
        channel, position = self.ledger.channels.get(question["channel"]), question["position"]
        if "cost" in question:  # paid once, though the question may come round again
            budget.of(question["all_to_all"]).share(question.pop("cost"))
        if not channel or channel.drifted:
            return {}
        if len(channel.requested) < _MOST_REQUESTED:
            channel.requested.setdefault(position, False)
        waited = time.monotonic() - question["received"]
        reached = channel.position()
        record = self.disputes.record_at(channel, position)
        if not record:
            # C++ launches while we look, and then the look may have missed it.
            may_yet_show = reached <= position or reached != channel.position()
            return None if may_yet_show and waited < question["arrival"] else {"waited": waited}
        _, conflict = self._exchange(channel, record, self.post.encode(record))
        if conflict and not question["arrival"]:  # the asker may have gone on by now
            self.suspects.append((channel, position))
        return {"conflict": conflict, "waited": waited}

    def finish(self) -> None:
        """Before this rank leaves: sees through what is still open, here and with the ranks that it has asked."""
        post, deadline = self.post, time.monotonic() + self.post.patience
        with suppress(StoreDown):
            for question, ranks in self._unanswered:
                replies = post.ask(post.present(sorted(ranks), fresh=True), question, deadline - time.monotonic())
                if (
                    any(reply.get("conflict") for reply in replies.values())
                    and question["channel"] in self.ledger.channels
                ):
                    self.disputes.resolve(self.ledger.channels[question["channel"]], question["position"])
            post.ask([post.rank], {"kind": "flush"}, post.patience)  # it is answered after all earlier mail
            post.until(lambda: not self.suspects, 2 * post.patience)

    def look_into_suspects(self) -> None:
        while self.suspects:
            try:
                self.disputes.resolve(*self.suspects[0])
            finally:
                self.suspects.popleft()


def _lost_since(started: float, waited: float) -> float:
    """The time of a check, less what its call would have waited for peers anyway."""
    return time.monotonic() - started - max(0, waited - _POLLING_SECONDS)


def _slot(channel: Channel, position: int) -> str:
    return f"call/{channel.name}/{position}"
