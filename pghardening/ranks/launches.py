"""Enters each launch in its channel, and has the gate compare it first where it must."""

from __future__ import annotations

import threading
from functools import partial
from time import monotonic
from typing import Iterator

from ..calls import groups, operators, threads
from ..calls.call import Call, read_splits
from ..core import callsite
from ..core.guards import Invocation
from ..core.patch import Guard
from ..core.upstream import torch
from . import session, signatures, waits
from .protocol import gate
from .protocol.channel import Entry, Signature
from .routes import Route
from .session import Session

_MOST_LINES = 256
_EVERY_CALLER_ASKS = 64  # up to this world size. Beyond it, only a new group's members compare their calls.


def check(call: Call) -> Guard | None:
    """For the functions of torch.distributed. Where the operators show their launches, little is left to do."""
    if not session.current or call.spec.carries_objects or "multigpu" in call.kind:
        return None
    if call.views and call.views[0].device.type == "meta" and not call.backend:
        return partial(_note_meta, call)
    if not operators.is_possible():
        return partial(_wrapped_launch, call)
    return waits.remember_handle if call.is_async else None


def _note_meta(call: Call, invocation: Invocation) -> None:
    """A meta tensor on one rank only may be a dry run, so it is only mentioned once something goes wrong."""
    for channel in session.current.routes.of_group(call.group) if session.current else ():
        channel.note = f"(its earlier {call.name} at {callsite.user_line()} was on a meta tensor, and did nothing)"


def _wrapped_launch(call: Call, invocation: Invocation) -> None:
    guards: list[Guard] = [waits.remember_handle] if call.is_async else []
    guards.append(partial(on_launch, call))
    invocation.steps += [(session.active_users(), guard) for guard in guards]


def is_capturing(call: Call) -> bool:
    return call.backend != "gloo" and call.views[0].device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_launch(call: Call, invocation: Invocation) -> Iterator[None] | None:
    now = session.current
    if not now:
        return None
    with now.lock:
        route = now.routes.of_call(call)
    if not route:
        return None
    channel, state = route.channel, threads.state
    if call.spec.is_operator and call.views and is_capturing(call):
        # Nothing counts a graph's replays, which a peer may meet with plain calls.
        now.node.stop_comparing(channel, f"a CUDA graph holds calls of {channel.label}")
    if route.parent and call.backend == "nccl" and call.group.handle in groups.registry("pg_coalesce_state"):
        channel.offset += 1  # NCCL can carry batches on another communicator, where they overtake single messages
    signature = signatures.of_call(call, read_splits(invocation) if call.spec.has_splits else None, state.label)
    site = callsite.user_line() if state.is_in_call or not now.backward_site else now.backward_site
    return _launch(now, route, signature, site, not state.call or state.call.is_async, invocation)


def _launch(
    now: Session, route: Route, signature: Signature, site: str, is_async: bool, invocation: Invocation
) -> Iterator[None]:
    node, channel, thread = now.node, route.channel, threading.get_ident()
    if node.due:
        now.settle()
    # Without the operators, upstream's call includes its wait, through which another thread must be able to launch.
    with route.lock if node.sees_every_launch else threading.Lock():
        if channel.held:
            node.stop_comparing(channel, f"calls of {channel.label} have interrupted each other")
        if route.counter and route.counted is not None:
            channel.offset += route.counter() - route.counted
        entry = _admit(now, route, Entry(channel, signature, site, monotonic()), is_async)
        if route.parent:
            route.parent.counted = None
        try:
            node.blocked[thread] = entry, entry.time  # NCCL's first launch waits for its peers
            yield
            with now.lock:
                is_launched = invocation.error is None or bool(waits.failure_of(invocation.error))
                entry.state = "launched" if is_launched else entry.state
                if not is_launched:
                    channel.retract(entry)
            route.counted = route.counter() if route.counter else None
            if route.parent:
                route.parent.counted = None
            if invocation.error:
                waits.explain(now, entry, invocation.error)
        finally:
            node.blocked.pop(thread, None)


def _admit(now: Session, route: Route, entry: Entry, is_async: bool) -> Entry:
    node, channel = now.node, route.channel
    route.counted = None  # until it is launched
    with now.lock:
        must_ask = gate.hold(node, entry)
    if must_ask:
        try:
            verdict = now.attempt(gate.ask(node, entry, is_async))
            if not verdict and now.driver.store.down:  # its host may have exited with a verdict on this very call
                place = channel.name, entry.position
                verdict = next(
                    (each for each in list(node.verdicts) if (each["channel"], each["position"]) == place), None
                )
            if verdict:
                now.pronounce(verdict)
            if node.due:
                now.settle()
            with now.lock:
                gate.release(node, entry)
        finally:
            channel.held = None
    waits.state.last = entry
    if entry.site not in now.lines and len(now.lines) < _MOST_LINES:  # so that peers know of it, should this rank die
        now.lines.add(entry.site)
        now.hurry()
    return entry


def on_new_group(invocation: Invocation) -> Iterator[None]:
    """Ordinary groups are numbered by our own count: from torch 2.14, local ones advance upstream's on some ranks."""
    now, ranks = session.current, invocation["ranks"]
    if not now or invocation["use_local_synchronization"]:
        return
    world, is_readable = now.node.world, isinstance(ranks, (list, tuple, range, type(None)))
    members = [int(rank) for rank in (range(world) if ranks is None else ranks)] if is_readable else []
    if members and (world <= _EVERY_CALLER_ASKS or now.node.rank in members):
        signature = signatures.of_new_group(members if invocation["sort_ranks"] is False else sorted(members))
        yield from _launch(now, now.creations, signature, callsite.user_line(), False, invocation)
    else:
        yield
        now.creations.channel.position += invocation.error is None
