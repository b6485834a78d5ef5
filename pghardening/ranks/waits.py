"""Knows which call each thread waits for, and replaces a failed wait's error with its cause."""

from __future__ import annotations

import re
import threading
from contextlib import suppress
from datetime import timedelta
from time import monotonic
from typing import Iterator

from ..calls import threads
from ..core import callsite
from ..core.errors import HardeningError
from ..core.guards import Invocation
from . import session
from .protocol import failures, hangs, mail, report
from .protocol.actions import Message
from .protocol.channel import Entry
from .session import Session

_LOST = re.compile(r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|Failed to recv", re.I)
_LATE = re.compile(
    r"Timed out waiting|Operation timed out|wait timeout|Socket Timeout|operation timeout|to pass monitoredBarrier"
    r"|timeout caused pair closure",
    re.I,
)
_AFTERMATH_SECONDS = 60


class _State(threading.local):
    last: Entry | None = None  # this thread's latest launch


state = _State()


def remember_handle(invocation: Invocation) -> Iterator[None]:
    before = state.last
    yield
    if session.current and state.last and state.last is not before:
        with suppress(TypeError):  # None, or another library's handle, which may not take a weak reference
            session.current.handles[invocation.result] = state.last


def on_wait(invocation: Invocation) -> Iterator[None]:
    """For a handle's wait(), and a functional collective's. One that we can't place is taken for the last launch's."""
    now, thread = session.current, threading.get_ident()
    if not now:
        return
    handle = None if threads.state.is_in_call else invocation["self"]
    is_last = now.node.sees_every_launch or handle is None
    entry = (handle is not None and now.handles.get(handle)) or (state.last if is_last else None)
    is_ours = entry and entry.time >= now.node.started_at
    around = now.node.blocked.get(thread)
    try:
        if entry and is_ours and not around:
            now.node.blocked[thread] = entry, monotonic()
        yield
        if invocation.error and not _is_poll(invocation["timeout"]):
            explain(now, entry if entry and is_ours else None, invocation.error)
    finally:
        if not around:
            now.node.blocked.pop(thread, None)


def _is_poll(timeout: object) -> bool:
    return isinstance(timeout, timedelta) and timedelta(0) < timeout < timedelta(seconds=1)


def on_backward(invocation: Invocation) -> Iterator[None]:
    now = session.current
    if now and not now.backward_site:
        try:
            now.backward_site = f"{callsite.user_line()} in backward()"
            yield from on_hidden_wait(invocation)
        finally:
            now.backward_site = ""


def on_hidden_wait(invocation: Invocation) -> Iterator[None]:
    """For a function that waits in C++."""
    yield
    if invocation.error and session.current and re.search("gloo|nccl|pair closure", str(invocation.error), re.I):
        explain(session.current, None, invocation.error)


def failure_of(error: BaseException) -> str:
    """How a wait has failed. Empty for any other error."""
    original = error.__cause__ if isinstance(error, HardeningError) else error
    words = str(original) if isinstance(original, RuntimeError) else ""
    return report.LATE if _LATE.search(words) else report.LOST if _LOST.search(words) else ""


def is_consequence(error: BaseException | None) -> bool:
    """Whether it comes of a failed wait or a verdict, and so is not where the job's trouble began."""
    chain: list[BaseException] = []
    while error and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return any(failure_of(each) or str(each).startswith("pghardening[rank_agreement]") for each in chain)


def _verdict_for(now: Session, entry: Entry | None, failure: str) -> Message | None:
    """One on that call or an earlier one of its channel, or one that has made a peer exit."""
    for verdict in reversed(list(now.node.verdicts)):
        is_fresh = monotonic() - verdict["heard_at"] < _AFTERMATH_SECONDS
        channel = now.node.channels.get(verdict["channel"])
        is_this_call = entry and entry.channel is channel and entry.position == verdict["position"]
        has_launched = channel and channel.position > verdict["position"]
        if is_this_call or (is_fresh and (failure == report.LOST or (has_launched and not entry))):
            now.node.due[:] = [each for each in now.node.due if each is not verdict]
            return verdict
    return None


def explain(now: Session, entry: Entry | None, error: BaseException) -> None:
    """Without an entry, we don't know which call it was."""
    failure, node = "" if isinstance(error, HardeningError) else failure_of(error), now.node
    if not failure:
        return
    node.failed_at = monotonic()
    what = f"{entry.describe() if entry else 'a collective'} {failure} on rank {node.rank}"
    finding = _verdict_for(now, entry, failure)
    if not finding and session.is_on("first_failure"):
        first = now.driver.run(failures.behind(node, entry or node.last))
        finding = first and {**first, "problem": f"{first['problem']}\n  As a consequence, {what}"}
    if not finding and node.stall_seconds:
        outcome = now.driver.run(hangs.explain(node, entry, failure))
        problem = "\n".join([f"{what}{outcome['cause']}", *outcome["lines"]])
        finding = _verdict_for(now, entry, failure) or ({**outcome, "problem": problem} if outcome["lines"] else None)
    now.attempt(mail.linger(node))
    if finding and session.is_on(finding["patch"]):
        session.users[finding["patch"]].replace(error, finding["problem"], finding["fix"], finding)
