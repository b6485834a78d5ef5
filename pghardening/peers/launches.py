"""Launches a call: enters it in the ledger, has it compared, and explains its failure.

These are closures and not guards, because they run on every call. Just after a thread has woken, each Python
call costs 1% of a small collective.
"""

from __future__ import annotations

import re
from threading import get_ident
from time import monotonic
from typing import Any

from ..calls.call import Call, Splits
from ..calls.groups import KNOWN_BACKENDS, Group, registry
from ..calls.threads import busy
from ..core.errors import HardeningError
from ..core.guards import Launch
from . import facts, recorder, report, snapshot
from .budget import SPLITS
from .ledger import Channel, Draft, Entry, Novelty, Signature, entry_of
from .session import Session

_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|Failed to recv", re.I)
_LATE = re.compile(
    r"Timed out waiting|Operation timed out|wait timeout|Socket Timeout|operation timeout|to pass monitoredBarrier"
    r"|timeout caused pair closure",
    re.I,
)


def for_call(now: Session, call: Call) -> Launch | None:
    signature, group = facts.signature(call), call.group
    if call.backend not in KNOWN_BACKENDS or "multigpu" in call.kind:
        return _unnumbered(now, None, Channel("", group.label, group.members), signature)
    channel = now.ledger.collectives(group, call.backend)
    if call.kind == "monitored_barrier":  # it is made of sends and receives, more on rank 0 than on others
        return _unnumbered(now, channel, Channel("", group.label, group.members), signature)
    if not call.spec.is_p2p:
        return None if call.spec.peer and call.peer is None else numbered(now, channel, signature)
    tag = call.tag if call.backend == "gloo" else 0  # NCCL ignores tags
    if call.peer is None:
        now.ledger.any_source.add((channel.name, tag))
        return _unnumbered(now, channel, Channel("", f"{group.label}, from any rank", group.members), signature)
    ends = (now.rank, call.peer) if call.kind == "send" else (call.peer, now.rank)
    stream = now.ledger.stream(group, call.backend, *ends, tag)
    otherwise = _unnumbered(now, channel, Channel("", group.label, ends), signature)
    inbound = (channel.name, tag) if call.kind == "recv" else None
    return _message(now, group, stream, inbound, signature, otherwise) if stream else otherwise


def numbered(now: Session, channel: Channel, signature: Signature) -> Launch:
    agreement = now.agreement
    is_alert = agreement.is_strict or agreement.disputes.verdicts  # the latter is true while it holds any

    def launch(function: Any, args: Any, kwargs: Any, splits: Splits | None = None) -> Any:
        thread = get_ident()
        token, count = signature.token, channel.count
        try:
            if splits and (not SPLITS.has_skipped or monotonic() >= SPLITS.resumes_at):
                token = agreement.token_with(token, splits)
            counter = channel.counter
            launches = counter() if counter else count
            draft = [channel, signature, launches, channel.messages, count, splits]
            if token == channel.steady and launches - count == channel.uncounted:
                novelty = None
            else:
                novelty = channel.follow(draft, token)
            channel.history.append(draft)
        except Exception as error:
            now.patch.contain(error)
            return function(*args, **kwargs)
        try:
            busy[thread] = draft
            if novelty or channel.requested or is_alert:
                _compare(now, entry_of(draft), novelty)
            result = function(*args, **kwargs)
        except BaseException as error:
            _account_for_failure(channel, draft, error)
            explain(now, entry_of(draft), error)
            raise
        finally:
            busy.pop(thread, None)
        channel.count += 1
        if result is not None and signature.is_async:
            now.remember(result, draft)
        return result

    return launch


def _compare(now: Session, entry: Entry, novelty: Novelty | None) -> None:
    entry.is_held = True
    try:
        if now.compares:
            now.agreement.before(entry, *(novelty or (False, 0)))
    except Exception as error:
        now.patch.contain(error)
    entry.is_held = False


def _account_for_failure(channel: Channel, draft: Draft, error: BaseException) -> None:
    has_launched = channel.position() > entry_of(draft).position if channel.counter else _is_wait_failure(error)
    if has_launched:
        channel.count += 1
    else:
        channel.withdraw(draft)
        (channel.parent or channel).has_rejections |= not isinstance(error, HardeningError)


def _message(now: Session, group: Group, stream: Channel, inbound: Any, signature: Signature, other: Launch) -> Launch:
    on_stream, coalescing = numbered(now, stream, signature), registry("pg_coalesce_state")
    collectives, counts_parts = stream.parent or stream, recorder.is_hooked(stream.backend)

    def launch(function: Any, args: Any, kwargs: Any, splits: None = None) -> Any:
        if inbound in now.ledger.any_source:
            return other(function, args, kwargs)
        batch = coalescing.get(group.handle)  # a handle kept here would hold a destroyed group open
        if batch is not None:
            stream.batched.append((stream.count, stream.batched[-1][1] + 1))
        return on_stream(start, (batch, function, args, kwargs), {})

    def start(batch: object, function: Any, args: Any, kwargs: Any) -> Any:
        collectives.transfers += counts_parts or batch is None or batch is not collectives.batch
        collectives.batch = batch
        return _beside_collectives(collectives, function, args, kwargs)

    return launch


def _beside_collectives(collectives: Channel, function: Any, args: Any, kwargs: Any) -> Any:
    """Keeps messages, which the backend's counter may take in, out of the positions of the group's collectives."""
    if not collectives.counter:
        return function(*args, **kwargs)
    before, count = collectives.position(), collectives.count
    # Gloo counts one at the launch. Allow for it now, since peers may ask where we are while this call blocks.
    collectives.messages += collectives.backend == "gloo"
    try:
        return function(*args, **kwargs)
    finally:
        if collectives.count == count and len(busy) == 1:  # or another thread's collectives would count as messages
            collectives.messages += collectives.position() - before


def _unnumbered(now: Session, collectives: Channel | None, place: Channel, signature: Signature) -> Launch:
    """For a call that hang reports should show, though no peer could tell which of its own calls matches it."""

    def launch(function: Any, args: Any, kwargs: Any, splits: Splits | None = None) -> Any:
        draft, thread = [place, signature, 0, 0, 0, splits], get_ident()
        busy[thread] = draft
        try:
            result = _beside_collectives(collectives or place, function, args, kwargs)
        except Exception as error:
            explain(now, entry_of(draft), error)
            raise
        finally:
            busy.pop(thread, None)
        if signature.is_async and result is not None:
            now.remember(result, draft)
        return result

    return launch


def _is_wait_failure(error: BaseException) -> bool:
    is_foreign = isinstance(error, RuntimeError) and not isinstance(error, HardeningError)
    return is_foreign and bool(_LOST.search(str(error)) or _LATE.search(str(error)))


def explain(now: Session, entry: Entry | None, error: BaseException) -> None:
    """Replaces a timeout or a lost connection with its cause. Without an entry, no wrapper saw the call."""
    if not _is_wait_failure(error) or now.post.board.closed.is_set():
        return
    is_lost = not _LATE.search(str(error))
    now.hangs.note_failed()
    now.unseen_failures += entry is None
    try:
        verdict = now.agreement.disputes.cause_of(entry, is_lost)
        wait = snapshot.wait_of(entry, get_ident(), now.rank) if entry else None
        lines = now.hangs.explain(wait, is_lost) if now.reports and not verdict else []
        now.post.linger()
    except Exception as fault:
        now.patch.fault(fault)
        return
    finally:
        now.unseen_failures -= entry is None
    if verdict:
        now.patch.replace(error, verdict["problem"], verdict["fix"])
    elif lines:
        what = f"{report.describe(wait) if wait else 'a collective'} {'lost a connection' if is_lost else 'timed out'}"
        now.hangs.patch.replace(error, "\n".join([f"{what} on rank {now.rank}", *lines]), report.FIX)
