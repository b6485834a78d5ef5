"""What a patch may ask of the session. To compare something between ranks, it uses `facts.py`."""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterator

from ..calls import threads
from ..calls.dispatch import checks, releasing_groups
from ..calls.table import ABORT, BACKWARD, CONNECT, DESTROY, INIT, MEGATRONS_BACKWARD, NEW_GROUP, SPLIT_GROUP, WAIT
from ..calls.threads import Label
from ..core import background, callsite, host
from ..core.finding import Finding
from ..core.patch import STARTED, STATUS_IS_ASKED, STOPPING, Patch, Target, Unsupported
from ..core.upstream import C10D, torch_release
from . import beginning, device_errors, ending, exits, expected, launches, session, streams, users, waits
from .beginning import RESTART
from .events import ENDING, MEASURED, OBSERVED, OPENED, POLLED, QUESTIONED, REJECTED, THREAD_FAILING
from .io.rendezvous import base_of
from .protocol.channel import MESSAGES, Channel
from .protocol.questions import spread
from .records.calls import RECENT_CALLS, Module, RecentCall
from .records.letters import AskProcess
from .records.outcomes import FAILURE, HANG, MISMATCH, Failure
from .records.profiles import PROFILE, Profile
from .records.snapshot import Snapshot
from .wait_errors import has_lost_a_peer, is_consequence

if TYPE_CHECKING:
    import torch

__all__ = [
    "ENDING",
    "FAILURE",
    "HANG",
    "MEASURED",
    "MISMATCH",
    "OBSERVED",
    "OPENED",
    "POLLED",
    "PROFILE",
    "QUESTIONED",
    "RECENT_CALLS",
    "REJECTED",
    "RESTART",
    "THREAD_FAILING",
    "Failure",
    "Label",
    "Module",
    "Profile",
    "base_of",
    "device_errors",
    "has_lost_a_peer",
    "is_consequence",
]


# Services, for `Patch.uses`. Their guards run once, however many patches use them.


def meeting(patch: Patch) -> None:
    """For a patch that needs a session."""
    users.patches.append(patch)
    users.speakers[patch.key] = patch
    patch.on(STARTED)(beginning.start)
    patch.on(STOPPING)(ending.on_disable)
    patch.on(STATUS_IS_ASKED)(beginning.why_unchecked)
    patch.uses(releasing_groups)
    patch.guard(INIT)(beginning.on_init)
    patch.guard(CONNECT)(beginning.on_connect)
    patch.guard(NEW_GROUP)(beginning.on_group_made)
    patch.guard(SPLIT_GROUP)(beginning.on_split)
    patch.guard(DESTROY, ABORT)(ending.on_destroy)
    patch.guard(DESTROY)(ending.before_destroy)
    patch.guard(Target("torch.multiprocessing.spawn", "_wrap", "fn", optional=True))(ending.on_spawned)
    patch.guard(Target("multiprocessing.process", "BaseProcess._bootstrap", "self", optional=True))(ending.on_child)


def launches_and_waits(patch: Patch) -> None:
    """For a patch that needs a session which also sees every launch and wait. That takes torch 2.4."""
    patch.uses(meeting)
    users.watchers.append(patch)
    patch.holds_signals = True
    patch.probe(require_launches)
    checks(patch)(launches.check)
    patch.guard(NEW_GROUP)(launches.on_new_group)
    patch.guard(SPLIT_GROUP)(launches.on_split_group)
    patch.guard(Target(C10D, "torch._C._distributed_c10d.ProcessGroup.abort", "self", optional=True))(launches.on_abort)
    patch.guard(WAIT)(waits.on_wait)
    patch.guard(BACKWARD, MEGATRONS_BACKWARD)(waits.on_backward)
    for name in ("_broadcast_coalesced", "_verify_params_across_processes"):  # DDP launches and waits in these
        patch.guard(Target("torch.distributed", name, optional=True))(waits.on_hidden_wait)
    for module, graph in (("torch.cuda.graphs", "CUDAGraph"), ("torch.accelerator.graphs", "Graph")):
        patch.guard(Target(module, f"{graph}.capture_begin", "self", optional=True))(streams.on_capture_begin)
        patch.guard(Target(module, f"{graph}.capture_end", "self", optional=True))(streams.on_capture_end)
    patch.guard(Target(C10D, "_time_estimator", "group", optional=True))(launches.on_estimate)


def quiet_endings(patch: Patch) -> None:
    """For a patch that needs to hear of an error that ends in `sys.exit`, or that ends only a thread."""
    patch.guard(Target("sys", "exit", optional=True))(exits.on_exit)
    patch.guard(Target("threading", "_make_invoke_excepthook", optional=True))(exits.on_thread_made)


def speaking_of(topic: str) -> Callable[[Patch], None]:
    """While the patch is on, findings on `topic` are sought, and it reports them."""
    return lambda patch: users.speakers.update({topic: patch})


# Probes


def require_store(module: Any) -> None:
    if torch_release() < (1, 10):
        raise Unsupported("needs the store of torch 1.10 or later")


def require_launches(module: Any) -> None:
    if torch_release() < (2, 4):
        raise Unsupported("needs torch 2.4 or later")


# Questions


def has_peers() -> bool:
    """Whether there is a session."""
    return session.current is not None


def _channels() -> list[Channel]:
    return list(session.current.machine.calls.channels.values()) if session.current else []


def count_calls() -> int:
    return sum(each.position for each in _channels())


def has_made_all_to_alls() -> bool:
    return any(each.log.has_splits for each in _channels())


def most_messages_from_one_rank() -> int:
    received = [each.position for each in _channels() if each.kind == MESSAGES and not each.tree.is_root]
    return max(received, default=0)


def devices() -> list[torch.device]:
    """Returns those on which this rank has launched calls, in the order of their first use."""
    return session.current.streams.devices if session.current else []


def gpu_name() -> str:
    return session.current.machine.device.name if session.current else ""


def oom_kills() -> int | None:
    """Counts the kernel's kills for memory in this control group since the session began, if it says."""
    return session.current.observer.oom_kills() if session.current else None


def has_exited_badly() -> bool:
    """Whether `sys.exit` is ending the process with a status other than 0."""
    return exits.last.has_failed


def brief_snapshot() -> Snapshot | None:
    """Asks nothing of the store. Any thread may call this."""
    current = session.current
    return current.runner.run(current.machine.snapshots.take(is_brief=True)) if current else None


def recent_calls(most: int) -> list[RecentCall]:
    current = session.current
    if not current:
        return []
    with current.lock:
        return current.machine.calls.recent(most, time.time() - time.monotonic())


def places_of_the_work() -> list[callsite.Place]:
    """Returns the frames of the working thread, and then those from which the rank has made calls."""
    current = session.current
    if not current:
        return []
    with current.lock:
        paths = [path for channel in _channels() for path in channel.known_paths]
    places = background.places_of(current.observer.working_thread())
    return places + [place for path in paths for place in path.places]


def ranks_of_process(pid: int) -> list[int]:
    """Returns the rank that a process of this host has, if it is a peer that we have heard of."""
    statuses = dict(session.current.machine.directory.statuses) if session.current else {}
    space = host.pid_space()
    return [rank for rank, each in statuses.items() if each.process.pid == pid and each.process.pid_space == space]


# Actions


def labelled(label: Label) -> Iterator[None]:
    """For a guard to yield from. Calls that meet with different purposes, or for different modules, are a mismatch."""
    before = threads.state.label
    threads.state.label = label
    try:
        yield
    finally:
        threads.state.label = before


def between_polls() -> ContextManager[object]:
    """Keeps our thread from running POLLED's listeners meanwhile."""
    return session.current.lock if session.current else nullcontext()


def tell_of_expected_work() -> None:
    """Puts that into the store at once, since the work may keep our thread from running."""
    current = session.current
    if current and current.machine.me.checks.stall_seconds:
        seconds = expected.seconds_left(current.observer.working_thread())
        current.runner.attempt(current.machine.publisher.announce_expected_work(seconds))


def deliver_verdicts() -> None:
    """Raises or warns of what has been found in the background."""
    if session.current:
        session.current.deliver_verdicts()


def announce(failure: Failure, explain: Callable[[Finding], Finding]) -> Failure:
    """Tells the peers of this rank's failure. Returns the job's first of that kind, which may be another rank's.

    If this one is the first, `explain` may ask the peers, and add to its finding before they hear of it.
    """
    current = session.current
    if not current:
        return failure
    failures = current.machine.failures
    first = current.runner.attempt(failures.claim(failure)) or failure
    if not failures.is_to_tell(first):
        return first
    first = replace(first, finding=explain(first.finding))
    return current.runner.attempt(failures.tell(first)) or first


def ask_some_peers(topic: str, subject: Any = None, near: int = 0, far: int = 0) -> dict[int, Any]:
    """Returns the answers of QUESTIONED's listeners, by rank. It is for when something has gone wrong.

    It asks the ranks up to `near` places from this one, and `far` more from all over the job.
    """
    current = session.current
    if not current:
        return {}
    me = current.machine.me
    peers = [rank for rank in range(me.world) if rank != me.rank]
    asked = {rank for rank in peers if abs(rank - me.rank) <= near} | set(spread(peers, far) if far else [])
    return current.runner.run(current.machine.questions.ask(sorted(asked), AskProcess(topic, subject)))


def own_differences() -> list[str]:
    """Returns lines on how this rank differs from a few of its peers."""
    current = session.current
    if not current:
        return []
    me = current.machine.me
    return current.runner.run(current.machine.questions.differences([me.rank], range(me.world)))


def wait_for_a_restart(rank: int, world: int, seconds: float) -> str:
    """On a used store, waits for all ranks, and returns a name that is new to it. Otherwise returns ""."""
    startup = beginning.startup_of(rank, world)
    return startup.meeting.run if startup.wait_for_all(seconds) else ""
