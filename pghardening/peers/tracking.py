"""The guards that rank_agreement and hang_report share: they enter each call in the ledger, and explain its failure."""

from __future__ import annotations

import re
from datetime import timedelta
from functools import partial
from threading import get_ident
from typing import Any, Iterator

from .. import callsite
from ..calls import groups
from ..calls.call import Call
from ..calls.table import ABORT, DESTROY, INIT, NEW_GROUP, WAIT
from ..errors import HardeningError
from ..guards import Invocation
from ..patch import Guard, Patch, Target, Unsupported
from ..upstream import C10D, c10d, torch_release
from . import facts, report, session, snapshot
from .ledger import DONE, LAUNCHED, Channel, Entry, Signature
from .session import Session

BACKWARD = Target("torch.autograd", "backward", "tensors")
_LOST = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|pair closure|Failed to recv", re.I
)
_LATE = re.compile(
    r"Timed out waiting|Operation timed out|wait timeout|Socket Timeout|operation timeout|monitoredBarrier",
    re.I,
)


def declare(patch: Patch) -> None:
    """Each of the two patches works alone. When both are on, the guards run once, for the first."""
    patch.probe(_probe)
    patch.check(partial(_check, patch))
    for target, guard in _GUARDS:
        patch.guard(target)(partial(_if_first, patch, guard))
    patch.set_up, patch.tear_down = _start_late, session.stop


def _probe(module: Any) -> None:
    if torch_release() < (1, 10):
        raise Unsupported("needs the store of torch 1.10 or later")


def _start_late() -> None:
    if C10D in session.patches()[0].states or C10D in session.patches()[1].states:
        session.start()


def _is_first(patch: Patch) -> bool:
    agreement = session.patches()[0]
    return patch is agreement or agreement.mode == "off"


def _if_first(patch: Patch, guard: Guard, invocation: Invocation) -> Iterator[None] | None:
    return guard(invocation) if _is_first(patch) else None


def _check(patch: Patch, call: Call) -> Guard | None:
    now = session.current
    if not now or call.spec.carries_objects or call.group.size == 1 or not _is_first(patch):
        return None
    if call.views and call.views[0].device.type == "meta" and not call.backend:
        return partial(_note_meta, now, call)
    signature = facts.signature(call)
    if call.backend not in groups.KNOWN_BACKENDS or "multigpu" in call.kind:
        return partial(_uncounted, now, None, Channel("", call.group.label, call.group.members), signature)
    channel = now.ledger.collectives(call.group, call.backend)
    if call.kind == "monitored_barrier":  # it is made of sends and receives, more on rank 0 than on others
        return partial(_uncounted, now, channel, Channel("", call.group.label, call.group.members), signature)
    if not call.spec.is_p2p:
        return (
            partial(_collective, now, channel, signature)
            if call.peer is not None or not call.spec.peer
            else None
        )
    tag = call.tag if call.backend == "gloo" else 0  # NCCL ignores tags
    if call.peer is None:
        now.ledger.any_source.add((call.group.handle, tag))
        return partial(
            _uncounted,
            now,
            channel,
            Channel("", f"{call.group.label}, from any rank", call.group.members),
            signature,
        )
    ends = (now.rank, call.peer) if call.kind == "send" else (call.peer, now.rank)
    stream = now.ledger.stream(call.group, call.backend, *ends, tag)
    unnumbered = Channel("", call.group.label, ends)
    return partial(
        _message,
        now,
        channel,
        stream,
        unnumbered,
        (call.group.handle, tag) if call.kind == "recv" else None,
        signature,
    )


def _collective(
    now: Session, channel: Channel, signature: Signature, invocation: Invocation
) -> Iterator[None]:
    thread, waits = get_ident(), now.ledger.waits
    entry = waits[thread] = channel.open(signature, thread)
    try:
        if now.compares:
            now.agreement.before(entry)
    except BaseException:
        channel.withdraw(entry)
        del waits[thread]
        raise
    entry.state = LAUNCHED
    yield
    try:
        error = invocation.error
        if channel.counter:
            is_launched = channel.position() > entry.position
        else:
            is_launched = error is None or _is_wait_failure(error)
        if is_launched:
            channel.count += 1
        if error:
            _explain(now, entry, error)
        elif invocation.result is not None and signature.is_async:
            now.handles[invocation.result] = entry
        else:
            entry.state = DONE
    finally:
        waits.pop(thread, None)
        if not is_launched:
            channel.withdraw(entry)


def _uncounted(
    now: Session, group: Channel | None, place: Channel, signature: Signature, invocation: Invocation
) -> Iterator[None]:
    """For a call that hang reports should show, though no peer could tell which of its own calls matches it."""
    thread = get_ident()
    entry = now.ledger.waits[thread] = Entry(place, signature, 0, 0, thread)
    before = group.position() if group and group.counter else None
    yield
    try:
        if group and before is not None:
            group.messages += group.position() - before
        if invocation.error:
            _explain(now, entry, invocation.error)
        elif signature.is_async and invocation.result is not None:
            now.handles[invocation.result] = entry
    finally:
        now.ledger.waits.pop(thread, None)


def _message(
    now: Session,
    group: Channel,
    stream: Channel | None,
    unnumbered: Channel,
    inbound: Any,
    signature: Signature,
    invocation: Invocation,
) -> Iterator[None]:
    if not stream or inbound in now.ledger.any_source:
        yield from _uncounted(now, group, unnumbered, signature, invocation)
        return
    rest = _collective(now, stream, signature, invocation)
    next(rest)
    # Gloo's counter takes in messages too. Allow for that at once: this call may block for long.
    before, launches = group.position(), int(group.backend == "gloo" and group.counter is not None)
    group.messages += launches
    yield
    if group.counter and (invocation.error or not launches):
        group.messages += group.position() - before
    next(rest, None)


def _note_meta(now: Session, call: Call, invocation: Invocation) -> None:
    """A meta tensor on one rank only may be a dry run, so it is only mentioned once something goes wrong."""
    for backend in set(call.group.backends.values()).intersection(groups.KNOWN_BACKENDS):
        note = f"(its earlier {call.name} at {callsite.user_line()} was on a meta tensor, and did nothing)"
        now.ledger.collectives(call.group, backend).note = note


def _is_wait_failure(error: BaseException) -> bool:
    is_foreign = isinstance(error, RuntimeError) and not isinstance(error, HardeningError)
    return is_foreign and bool(_LOST.search(str(error)) or _LATE.search(str(error)))


def _explain(now: Session, entry: Entry | None, error: BaseException) -> None:
    """Replaces a timeout or a lost connection with its cause. Without an entry, no wrapper saw the call."""
    if not _is_wait_failure(error) or now is not session.current:
        return
    is_lost = not _LATE.search(str(error))
    agreement, hangs = now.patches
    now.unseen_failures += entry is None
    try:
        verdict = now.agreement.disputes.cause_of(entry, is_lost)
        wait = snapshot.wait_of(entry, get_ident(), now.rank) if entry else None
        lines = now.hangs.explain(wait, is_lost) if now.reports and not verdict else []
    finally:
        now.unseen_failures -= entry is None
    if verdict:
        (agreement if now.compares else hangs).replace(error, verdict["problem"], verdict["fix"])
    elif lines:
        what = f"{report.describe(wait) if wait else 'a collective'} {'lost a connection' if is_lost else 'timed out'}"
        hangs.replace(error, "\n".join([f"{what} on rank {now.rank}", *lines]), report.FIX)


def _wait(invocation: Invocation) -> Iterator[None]:
    now, thread = session.current, get_ident()
    if not now:
        return
    entry = now.handles.get(invocation["self"])
    if entry:
        now.ledger.waits[thread] = entry
    yield
    try:
        timeout = invocation["timeout"]
        is_poll = isinstance(timeout, timedelta) and timedelta(0) < timeout < timedelta(seconds=1)
        if invocation.error and not is_poll:
            _explain(now, entry, invocation.error)
        elif entry and not invocation.error:
            entry.state = DONE
    finally:
        now.ledger.waits.pop(thread, None)


def _backward(invocation: Invocation) -> Iterator[None]:
    """DDP waits for its gradients here, in C++."""
    yield
    if invocation.error and session.current and re.search("gloo|nccl", str(invocation.error), re.I):
        _explain(session.current, None, invocation.error)


def _init(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None:
        session.stop()  # if the last default group went away behind our back
        session.start(invocation["store"])


def _new_group(invocation: Invocation) -> Iterator[None]:
    now, ranks = session.current, invocation["ranks"]
    if not now:
        return
    rest = None
    if not invocation["use_local_synchronization"] and isinstance(ranks, (list, tuple, range, type(None))):
        members = [int(rank) for rank in (range(now.post.world) if ranks is None else ranks)]
        # Upstream's own count, which names the group.
        now.ledger.creations.count = (
            getattr(getattr(c10d, "_world", None), "group_count", None) or c10d._group_count
        )
        signature = facts.group_signature(members if invocation["sort_ranks"] is False else sorted(members))
        rest = _collective(now, now.ledger.creations, signature, invocation)
        next(rest)
    yield
    now.follow_groups()
    if rest:
        next(rest, None)


def _destroy(invocation: Invocation) -> Iterator[None]:
    now, group = session.current, invocation["group"]
    is_last = group is None or group is groups.default()
    if now and is_last:
        now.post.until(lambda: not now.agreement.suspects, now.post.patience)
        session.stop("has called destroy_process_group")
    yield
    if now and is_last:
        now.agreement.disputes.settle()
    elif now:
        now.follow_groups()


_GUARDS: list[tuple[Target, Guard]] = [
    (INIT, _init),
    (NEW_GROUP, _new_group),
    (DESTROY, _destroy),
    (ABORT, _destroy),
    (WAIT, _wait),
    (BACKWARD, _backward),
]
