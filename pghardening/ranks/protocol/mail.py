"""Questions between ranks. Each has an inbox in the store that holds one question at a time."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence, Tuple

from .actions import AwaitKey, Message, Procedure, Sleep, StoreDown, delete, put, read, swap
from .node import Handler, Node

Investigation = Procedure[Tuple[Message, Sequence[int]]]  # returns the outcome, and whom to tell

RETRY_SECONDS = 1.0
_OPEN_QUESTIONS = 8  # of one rank; replies that come too late are overwritten, so they don't pile up


def ask(node: Node, ranks: Sequence[int], question: Message, seconds: float) -> Procedure[dict[int, Message]]:
    """The replies that come in time, by rank."""
    node.questions += 1
    number, folder = node.questions, f"reply/{node.name}/{node.questions % _OPEN_QUESTIONS}"
    text = node.encode({**question, "number": number, "reply": folder})
    replies: dict[int, Message] = {}
    unsent, deadline, pause = list(ranks), node.now + seconds, 0.0003 + len(ranks) / 20_000
    while len(replies) < len(ranks) and node.now < deadline:
        if unsent:
            # Old servers wake a waiting client only for a plain `set`.
            sending = [each for rank in unsent for each in (swap(f"inbox/{rank}", "", text), put(f"wake/{rank}", "1"))]
            unsent = [rank for rank, inbox in zip(unsent, (yield sending)[::2]) if inbox != text]
        yield Sleep(min(pause, max(0, deadline - node.now)))
        pause = min(1.5 * pause, max(0.05, pause))
        awaited = [rank for rank in ranks if rank not in replies]
        for rank, answer in zip(awaited, (yield [read(f"{folder}/{rank}") for rank in awaited])):
            reply = node.decode(answer)
            if reply and reply["number"] == number:
                replies[rank] = reply["body"]
                node.silent_until.pop(rank, None)
    return replies


def serve(node: Node, handlers: Mapping[str, Handler]) -> Procedure[None]:
    """Answers questions for as long as the rank lives."""
    inbox, wake = f"inbox/{node.rank}", f"wake/{node.rank}"
    while True:
        try:
            _, text = yield [delete(wake), read(inbox)]
            if text:
                question = node.decode(text)
                yield [delete(inbox)]
                if question and question["subject"] in handlers:
                    body = yield from handlers[question["subject"]](node, question)
                    reply = node.encode({"number": question["number"], "body": body or {}})
                    yield [put(f"{question['reply']}/{node.rank}", reply)]
            yield AwaitKey(wake)
        except StoreDown:
            yield Sleep(RETRY_SECONDS)


def inquire(
    node: Node, subject: str, topic: str, investigate: Callable[[], Investigation], conclude: Handler
) -> Procedure[Message | None]:
    """Of the ranks that ask about one topic at a time, one investigates, and mails the outcome to the others.

    That keeps the requests linear in the ranks. `conclude` is the handler of mail on that subject.
    """
    node.questions += 1
    key, mine = f"lead/{topic}", node.encode({"rank": node.rank, "number": node.questions})
    before, started, pause, stale = node.outcomes.get(subject), node.now, 0.005 + node.world / 2000, ""

    def heard() -> Message | None:
        latest = node.outcomes.get(subject)
        return latest if latest and latest is not before and latest["topic"] == topic else None

    while not heard() and node.now - started < 5 * node.patience:
        (leader,) = yield [swap(key, stale, mine)]
        if leader == mine:
            if not heard():  # the last leader may have finished while our request was on its way
                outcome, audience = yield from investigate()
                letter = {**outcome, "subject": subject, "topic": topic, "leader": node.rank}
                yield from conclude(node, letter)
                # Wait until they have it: this process may host the store, and be about to exit.
                yield from ask(node, audience, letter, node.patience)
            yield [delete(key)]
            break
        ask_again_at = node.now + pause
        while not heard() and node.now < ask_again_at:
            yield Sleep(min(pause, 0.005 + node.world / 20_000))
        pause = min(2 * pause, node.patience)
        # A lead of our own is one that a lost connection has kept us from giving up.
        is_abandoned = (node.decode(leader) or {"rank": node.rank})["rank"] == node.rank
        stale = leader if is_abandoned or node.now - started > 3 * node.patience else ""
    return heard()


def linger(node: Node) -> Procedure[None]:
    """Before an error. Rank 0 may host the store, so it stays until the others have the last outcomes too."""
    keys, deadline = [f"lead/{each['topic']}" for each in node.outcomes.values()], node.now + node.patience
    while node.rank == 0 and keys and node.now < deadline and any((yield list(map(read, keys)))):
        yield Sleep(0.005)
