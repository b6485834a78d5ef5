"""Where rank_agreement and hang_report, which share one session, attach to upstream."""

from __future__ import annotations

import re
from datetime import timedelta
from functools import partial
from threading import get_ident
from typing import Any, Iterator

from ..calls import groups, threads
from ..calls.call import Call
from ..calls.table import ABORT, DESTROY, INIT, NEW_GROUP, WAIT
from ..core import callsite
from ..core.guards import Invocation
from ..core.patch import Guard, OnFailure, Patch, Target, Unsupported
from ..core.upstream import C10D, c10d, torch_release
from . import facts, launches, recorder, session
from .ledger import entry_of
from .session import Session

# Where DDP waits in C++: for its gradients, for the buffers in a forward pass, and when it is built.
_DDP_WAITS = [
    Target("torch.autograd", "backward", "tensors"),
    Target("torch.distributed", "_broadcast_coalesced", optional=True),
    Target("torch.distributed", "_verify_params_across_processes", optional=True),
]


def declare(patch: Patch) -> None:
    """Each of the two patches works alone. When both are on, the guards run once, for the first."""
    patch.probe(_probe)
    patch.check(partial(_check, patch))
    for target, guard in _GUARDS:
        patch.guard(target)(partial(_if_first, patch, guard))
    patch.guard(*_DDP_WAITS)(OnFailure(partial(_explain_unseen, patch)))
    patch.set_up, patch.tear_down = _start_late, session.stop


def _probe(module: Any) -> None:
    if torch_release() < (1, 10):
        raise Unsupported("needs the store of torch 1.10 or later")


def _start_late() -> None:
    """For a job that has made its default group before it enables pghardening."""
    if any(C10D in patch.states for patch in session.patches()):
        session.start()


def _is_first(patch: Patch) -> bool:
    agreement = session.patches()[0]
    return patch is agreement or agreement.mode == "off"


def _if_first(patch: Patch, guard: Guard, invocation: Invocation) -> Iterator[None] | None:
    return guard(invocation) if _is_first(patch) else None


def _check(patch: Patch, call: Call) -> Guard | None:
    now = session.current
    if not now and call.group.size > 1:  # as after shrink_group
        patch.unchecked = patch.unchecked or "the default group was not made by init_process_group"
    if not now or call.spec.carries_objects or call.group.size == 1 or not _is_first(patch):
        return None
    if call.views and call.views[0].device.type == "meta" and not call.backend:
        return partial(_note_meta, now, call)
    call.launch = launches.for_call(now, call)
    return None


def _note_meta(now: Session, call: Call, invocation: Invocation) -> None:
    """A meta tensor on one rank only may be a dry run, so it is only mentioned once something goes wrong."""
    for backend in set(call.group.backends.values()).intersection(groups.KNOWN_BACKENDS):
        note = f"(its earlier {call.name} at {callsite.user_line()} was on a meta tensor, and did nothing)"
        now.ledger.collectives(call.group, backend).note = note


def _wait(invocation: Invocation) -> Iterator[None]:
    now, thread = session.current, get_ident()
    if not now:
        return
    draft = now.handles.get(invocation["self"])
    if draft:
        threads.busy[thread] = draft
    yield
    try:
        timeout = invocation["timeout"]
        is_poll = isinstance(timeout, timedelta) and timedelta(0) < timeout < timedelta(seconds=1)
        if invocation.error and not is_poll:
            launches.explain(now, entry_of(draft) if draft else None, invocation.error)
    finally:
        threads.busy.pop(thread, None)


def _explain_unseen(patch: Patch, error: BaseException) -> None:
    if _is_first(patch) and session.current and re.search("gloo|nccl|pair closure", str(error), re.I):
        launches.explain(session.current, None, error)


def _init(invocation: Invocation) -> Iterator[None]:
    yield
    if invocation.error is None:
        session.stop()  # if the last default group went away behind our back
        session.start(invocation["store"])


def _new_group(invocation: Invocation) -> Iterator[None]:
    now, ranks = session.current, invocation["ranks"]
    if not now:
        return
    if not invocation["use_local_synchronization"] and isinstance(ranks, (list, tuple, range, type(None))):
        members = [int(rank) for rank in (range(now.post.world) if ranks is None else ranks)]
        # Upstream's own count, which names the group.
        number = now.ledger.creations.count = c10d._world.group_count if hasattr(c10d, "_world") else c10d._group_count
        signature = facts.group_signature(members if invocation["sort_ranks"] is False else sorted(members), number)
        launch, function = launches.numbered(now, now.ledger.creations, signature), invocation.function
        invocation.function = lambda *args, **kwargs: launch(function, args, kwargs)
    yield
    now.follow_groups()


def _destroy(invocation: Invocation) -> Iterator[None]:
    now, group = session.current, invocation["group"]
    is_last = group is None or group is groups.default()
    if now and is_last:
        now.agreement.finish()
        session.stop("has called destroy_process_group")
    yield
    if now and is_last:
        now.agreement.disputes.settle()
    elif now:
        now.follow_groups()


def _capture_begin(invocation: Invocation) -> None:
    if session.current:
        session.current.ledger.note_positions()


def _capture_end(invocation: Invocation) -> None:
    """Nothing counts a graph's replays, which a peer may meet with plain calls."""
    now = session.current
    agreement, hangs = session.patches()
    for channel, were_seen in now.ledger.moved_on_nccl() if now else ():
        channel.drifted = True
        agreement.unchecked = f"a CUDA graph holds calls of {channel.label}"
        if (channel.parent or not were_seen) and not recorder.is_hooked("nccl"):
            recorder.has_captured_entries = True
            hangs.unchecked = "a CUDA graph may have left entries in Flight Recorder that are unsafe to read"


def _estimate(invocation: Invocation) -> None:
    """NCCL counts the calls that it only simulates, and one rank may do that alone."""
    now, group = session.current, groups.find(invocation["group"])
    if now and group and "nccl" in group.backends.values():
        now.ledger.collectives(group, "nccl").drifted = True
        session.patches()[0].unchecked = f"the time estimator has simulated calls of {group.label}"


_GUARDS: list[tuple[Target, Guard]] = [
    (INIT, _init),
    (NEW_GROUP, _new_group),
    (DESTROY, _destroy),
    (ABORT, _destroy),
    (WAIT, _wait),
    (Target(C10D, "_time_estimator", "group", optional=True), _estimate),
    (Target("torch.cuda", "CUDAGraph.capture_begin", optional=True), _capture_begin),
    (Target("torch.cuda", "CUDAGraph.capture_end", optional=True), _capture_end),
]
