"""Tells the machine which call each thread waits for, and replaces a failed wait's error with its cause."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import timedelta
from threading import get_ident
from time import monotonic
from typing import Iterator

from ..calls.threads import state as thread
from ..core import callsite, signals
from ..core.errors import HardeningError
from ..core.guards import Invocation
from . import session, streams
from .protocol import report
from .protocol.channel import Entry
from .protocol.records import MISMATCH
from .session import Session

_LOST = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|Failed to recv|ncclRemoteError"
    r"|remote process exit",
    re.I,
)
_ABORTED = re.compile(r"NCCL communicator was aborted")
_LATE = re.compile(
    r"Timed out waiting|Operation timed out|wait timeout|Socket Timeout|operation timeout|to pass monitoredBarrier"
    r"|timeout caused pair closure",
    re.I,
)
_FROM_A_BACKEND = re.compile(r"gloo/transport|csrc/distributed/c10d|pair closure|NCCL |ncclRemote")


def remember_handle(invocation: Invocation) -> Iterator[None]:
    before = thread.last
    yield
    if session.current and thread.last and thread.last is not before:
        with suppress(TypeError):  # None, or another library's handle, which may not take a weak reference
            session.current.handles[invocation.result] = thread.last


def on_wait(invocation: Invocation) -> Iterator[None]:
    """For a handle's wait(), and a functional collective's. One that we can't place is taken for the last launch's."""
    current, ident = session.current, get_ident()
    if not current:
        return
    state, handle = current.state, None if thread.is_in_call else invocation["self"]
    placed = thread.last if thread.is_in_call else None if handle is None else current.handles.get(handle)
    entry = placed or (thread.last if state.checks.sees_every_launch or handle is None else None)
    entry = entry if entry and entry.time >= state.started_at else None  # not an earlier session's
    is_outermost, began = entry and ident not in state.blocked, monotonic()
    if entry and is_outermost:
        with current.lock:
            current.machine.wait_began(entry, ident, began)
    stream = _stream_of(current, entry)  # on a device, a wait only holds up the stream
    try:
        if stream:
            stream.mark(None, False)
        yield
        if stream:
            stream.mark(entry, True)
        if invocation.error and not _is_poll(invocation["timeout"]):
            explain(current, entry, invocation.error)
    finally:
        with current.lock:
            if is_outermost:
                current.machine.wait_ended(ident)
                thread.waited += monotonic() - began
            if entry and placed and not invocation.error and entry.channel.backend == "gloo":
                current.machine.call_completed(entry)


def _stream_of(current: Session, entry: Entry | None) -> streams.Stream | None:
    device = entry and entry.signature.device
    return current.streams.current(device) if device and not streams.is_capturing() else None


def _is_poll(timeout: object) -> bool:
    return isinstance(timeout, timedelta) and timedelta(0) < timeout < timedelta(seconds=1)


def on_backward(invocation: Invocation) -> Iterator[None]:
    current = session.current
    if current and not current.backward_site:
        try:
            current.backward_site, current.thread = f"{callsite.user_line()} in backward()", get_ident()
            yield from on_hidden_wait(invocation)
        finally:
            current.backward_site = ""


def on_hidden_wait(invocation: Invocation) -> Iterator[None]:
    """For a function that launches calls and waits for them in C++."""
    current, before, was_native = session.current, thread.last, signals.thread.is_in_native_code
    last_async = current and current.last_async
    try:
        signals.thread.is_in_native_code = True
        yield
    finally:
        signals.thread.is_in_native_code = was_native
    if current and invocation.error and _FROM_A_BACKEND.search(str(invocation.error)):
        explain(current, None, invocation.error)
    elif current and not invocation.error and thread.last is not before and thread.last.channel.backend == "gloo":
        if thread.last.position >= thread.last.channel.completed:  # nothing that we saw has waited for it
            thread.waited += monotonic() - thread.last.time
        with current.lock:
            current.machine.call_completed(thread.last)
    elif current and not invocation.error and current.last_async is not last_async:
        stream = _stream_of(current, current.last_async)
        if stream:
            stream.mark(current.last_async, True)


def failure_of(error: BaseException) -> str:
    """How a wait has failed, for an error that came out of one. Empty if it has some other cause."""
    original = error.__cause__ if isinstance(error, HardeningError) else error
    words = str(original) if isinstance(original, RuntimeError) else ""
    aborted = report.ABORTED if _ABORTED.search(words) else ""
    return report.LATE if _LATE.search(words) else report.LOST if _LOST.search(words) else aborted


def is_consequence(error: BaseException | None) -> bool:
    """Whether it comes of a failed wait or a verdict, and so is not where the job's trouble began."""
    chain: list[BaseException] = []
    while error and not any(error is each for each in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return any(map(_is_from_the_ranks, chain))


def _is_from_the_ranks(error: BaseException) -> bool:
    """The job's own code may well raise "Connection reset" too, so the words alone say nothing."""
    if isinstance(error, HardeningError):
        judge = session.speaker(MISMATCH)
        return bool(failure_of(error) or (judge and str(error).startswith(f"pghardening[{judge.name}]")))
    is_torchs = type(error).__module__.startswith("torch.distributed") or _FROM_A_BACKEND.search(str(error))
    return bool(failure_of(error) and (is_torchs or callsite.was_raised_in_torch_distributed(error)))


def explain(current: Session, entry: Entry | None, error: BaseException) -> None:
    """Without an entry, we don't know which call it was."""
    failure = "" if isinstance(error, HardeningError) else failure_of(error)
    finding = current.driver.run(current.machine.wait_failed(entry, failure)) if failure else None
    patch = finding and session.speaker(finding.topic)
    if finding and patch:
        patch.replace(error, finding.problem, finding.fix, finding)
