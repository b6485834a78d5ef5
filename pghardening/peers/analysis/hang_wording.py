"""Puts the analysis of a hang into words. The report does not grow with the number of ranks."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable, NamedTuple, Sequence

from ...core import text
from ...core.finding import Finding
from ..records.outcomes import HANG
from ..records.snapshot import LOST, TIMED_OUT, Snapshot
from ..records.status import Status
from ..records.trails import Trail
from . import fork_causes, hang_forks, waits
from .causes import Analysis, Role
from .waits import Snapshots, Wait

_MOST_SUSPECTS = 64
_SHOWN_WITH_STACKS = Role.LATE, Role.IDLE_BESIDE_SILENT, Role.IDLE_BESIDE_A_DEVICE
_KINDS = {"": "stall", TIMED_OUT: "timeout", LOST: "loss"}


class _Words(NamedTuple):
    """In these, {ranks} stands for the ranks that have the role, and {has}, {is} and {device} agree with it."""

    headline: str
    fix: str
    is_blame: bool = True  # those ranks are named as suspects


_NETWORK_FIX = (
    "look at the network between these ranks: the links' error counters (`ibstat`, `nvidia-smi nvlink -e`), and the "
    "logs with NCCL_DEBUG=WARN."
)
_ABSENT = _Words(
    "{ranks} {has} not made the call",
    "see what holds up {ranks} at the place shown: slow work, or a branch or a loop that the others don't share.",
)
_WORDS = {
    Role.DEAD: _Words(
        "{ranks} {has} died",
        "read the logs of {ranks}, and those of the host, where a kill for memory would show.",
    ),
    Role.CUT_OFF: _Words(
        "{ranks} {has} died or can't be reached",
        "see whether the host of {ranks} is up and on the network. If it is, read its logs.",
    ),
    Role.STOPPED: _Words(
        "{ranks} {is} stopped by a signal",
        "find what has stopped {ranks}, such as a debugger or the scheduler. SIGCONT lets it go on.",
    ),
    Role.LEFT: _Words(
        "{ranks} {has} left the job",
        "make {ranks} stay for the same calls as the others. If it left because of an error, that error is the cause.",
    ),
    Role.ABSENT: _ABSENT,
    Role.IDLE_BESIDE_SILENT: _ABSENT._replace(headline="ranks in compiled code seem to wait for {ranks}"),
    Role.IDLE_BESIDE_A_DEVICE: _ABSENT._replace(
        headline="{ranks} {has} long made no call, and a peer's CUDA graph may be waiting for that"
    ),
    Role.DEVICE_BEHIND: _Words(
        "the {device} of {ranks} {has} not reached the call",
        "look at the GPU of {ranks} with `nvidia-smi`, and for Xid errors in its host's `dmesg`. If it is sound, a "
        "kernel or a graph runs very long there, or waits for another rank.",
    ),
    Role.DEADLOCKED: _Words(
        "the ranks are in a deadlock",
        "give the ranks' collectives one order, and let one side of each send and recv go first.",
    ),
    Role.AWAITED_AND_SILENT: _Words(
        "{ranks} {has} not answered",
        "see whether the host of {ranks} is up. If it is, `py-spy dump` shows where the process is.",
    ),
    Role.UNKNOWN: _Words(
        "",
        "read the log of {ranks}. Give it the same world size and PGHARDENING as the others, to see it here.",
    ),
    Role.UNCOUNTED: _Words(
        "every rank waits in a call of that group, and we can't tell whether it is the same one",
        "see whether the lines below belong together. If they do, look at the links between these ranks.",
        is_blame=False,
    ),
    Role.BLIND: _Words(
        "every rank has launched it, and we can't tell how far {ranks} {has} come",
        "see with `nvidia-smi` whether each GPU is sound and at work. If so, look at the network between them.",
        is_blame=False,
    ),
    Role.ALL_STARTED: _Words("every rank has started the call, and none completes it", _NETWORK_FIX, is_blame=False),
    Role.UNFINISHED: _Words(
        "{ranks} {has} not completed a call that every rank has started", _NETWORK_FIX, is_blame=False
    ),
    Role.LATE: _ABSENT,
    Role.WAITING: _Words("every rank has started the call", _NETWORK_FIX, is_blame=False),
}
_MIXED_FIX = "call the same function on every rank, since not every backend can pair these two. Failing that, "
_EXPECTED_FIX = " If this wait is normal, put it under `pghardening.expected_wait()`."
_TIMEOUT_FIX = " It was at work, so if that is meant to take this long, pass a longer `timeout=` for the group."
_ON_ONE_HOST_FIX = (
    "as a test, run with NCCL_P2P_DISABLE=1. If that helps, transfers between this host's GPUs are broken, usually by "
    "IOMMU or by ACS on a PCIe switch."
)
_BETWEEN_HOSTS_FIX = (
    "set NCCL_SOCKET_IFNAME to the interface on which the hosts reach each other, and as a test NCCL_IB_DISABLE=1. If "
    "the job hangs on one host too, try NCCL_P2P_DISABLE=1 there."
)
_ON_GLOO_FIX = "set GLOO_SOCKET_IFNAME to the interface on which the hosts reach each other, and look for a firewall."
_STORE_FIX = (
    "read the log of rank 0 or the launcher. It may have finished before this rank, and if it has ended without a "
    "word, it was most likely killed."
)
_IF_SLOW_FIX = "none, if that thread is only slow and will make the call. Otherwise, "
_UNLESS_SLOW = "the ranks are in a deadlock, unless a thread is only slow"


def finding(analysis: Analysis, cause: Role, may_be_expected: bool = False) -> Finding:
    """The problem begins with a colon or a new line, since the rank that reports it puts its own call first."""
    if cause is Role.MISMATCHED:
        return _after_a_mismatch(analysis)
    ranks = analysis.roles[cause]
    words = _words_for(analysis, cause, may_be_expected)
    headline = _filled(words.headline, ranks)
    fix = _filled(words.fix, ranks)
    suspects = ranks if words.is_blame else []
    fork, parting = hang_forks.compare(analysis)
    lines = [*_details(analysis, cause), *fork.lines()]
    if parting:
        lines.insert(0, f"  As a result, {headline}.")
        headline = parting.headline
        fix = fork_causes.with_advice(parting.fix, fork)
        suspects = parting.suspects
    if cause is Role.DEADLOCKED and analysis.ways_out:
        fix = _IF_SLOW_FIX + fix
    suspects = suspects[:_MOST_SUSPECTS]
    statuses = {rank: analysis.snapshots[rank].status for rank in suspects if rank in analysis.snapshots}
    return Finding(
        problem="\n".join([f": {headline}" if headline else "", *lines]),
        fix=fix,
        kind="death" if analysis.failure and cause is Role.DEAD else _KINDS[analysis.failure],
        topic=HANG,
        identity=[headline, analysis.calls[:1]],
        ranks=text.runs(sorted({*ranks, *analysis.roles[Role.WAITING]})),
        suspects=suspects,
        hosts={str(rank): status.process.host for rank, status in statuses.items()},
        gpus={str(rank): status.gpu for rank, status in statuses.items() if cause is Role.DEVICE_BEHIND},
    )


def _after_a_mismatch(analysis: Analysis) -> Finding:
    mismatch = next(each.mismatch for each in analysis.culprits if each.mismatch)
    problem = f": that is a consequence of a mismatch\n  {mismatch.problem}"
    return replace(mismatch, problem=problem, kind="consequence", topic=HANG, identity=analysis.calls[:1])


def _words_for(analysis: Analysis, cause: Role, may_be_expected: bool) -> _Words:
    words = _WORDS[cause]
    if cause in (Role.ABSENT, Role.IDLE_BESIDE_SILENT) and may_be_expected:
        return words._replace(fix=words.fix + _EXPECTED_FIX)
    if cause is Role.ABSENT and analysis.failure == TIMED_OUT and analysis.is_at_work:
        trail = analysis.waits[0].call.trail or Trail([])
        framework = fork_causes.words_of(trail)
        return words._replace(fix=words.fix + _TIMEOUT_FIX + framework.sentence(framework.timeout))
    if cause is Role.DEADLOCKED and analysis.ways_out:
        return words._replace(headline=_UNLESS_SLOW)
    joined = [wait for wait in analysis.waits if not wait.missing]
    if cause is Role.ALL_STARTED and any(wait.is_mixed for wait in joined):
        return words._replace(fix=_MIXED_FIX + words.fix)
    untried = [wait for wait in joined if not any(each.has_group_worked for each in wait.variants)]
    if cause in (Role.BLIND, Role.ALL_STARTED, Role.UNFINISHED) and untried:
        headline = f"{words.headline}. No call of that group has ever completed"
        return words._replace(headline=headline, fix=_fix_for_a_first_call(untried[0], analysis.snapshots))
    return words


def _fix_for_a_first_call(wait: Wait, snapshots: Snapshots) -> str:
    if not wait.call.is_on_nccl:
        return _ON_GLOO_FIX
    members = [rank for rank in text.unpack(wait.call.members) if rank in snapshots]
    hosts = {snapshots[rank].status.process.host for rank in members}
    return _ON_ONE_HOST_FIX if len(hosts) == 1 else _BETWEEN_HOSTS_FIX


def _filled(template: str, ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        agreeing = {"has": "has", "is": "is", "device": "device"}
    else:
        agreeing = {"has": "have", "is": "are", "device": "devices"}
    return template.format(ranks=text.ranks(ranks), **agreeing)


def _details(analysis: Analysis, cause: Role) -> list[str]:
    snapshots = analysis.snapshots
    roles = analysis.roles
    return [
        *_wait_lines(analysis.waits, snapshots),
        *_deadlock_lines(analysis),
        *_device_lines(analysis),
        *_stack_lines(roles[cause if cause in _SHOWN_WITH_STACKS else Role.ABSENT], snapshots),
        *_unheard_lines(roles[Role.DEAD], snapshots, "and the process is gone"),
        *_kill_lines(roles[Role.DEAD], snapshots),
        *_shared_memory_lines(roles[Role.DEAD], snapshots),
        *_unheard_lines(roles[Role.STOPPED], snapshots, "and the process is stopped"),
        *_unheard_lines(roles[Role.CUT_OFF], snapshots, "and no rank of that host has"),
        *_unheard_lines(analysis.silent, snapshots, "but may be healthy and in compiled code"),
        *_departure_lines(roles[Role.LEFT], snapshots),
        *_unknown_lines(roles[Role.UNKNOWN], snapshots),
    ]


def named(ranks: Iterable[int], snapshots: Snapshots) -> str:
    ranks = list(ranks)
    return text.ranks_on_hosts(ranks, [snapshots[rank].status.process.host for rank in ranks if rank in snapshots])


def _some(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))[:2]


def describe(wait: Wait) -> str:
    """Returns the call, its arguments and its lines."""
    title = " and ".join(_some(each.title for each in wait.variants))
    arguments = " or ".join(_some(each.arguments for each in wait.variants))
    sites = _some(each.site for each in wait.variants)
    notes = _some(each.note for each in wait.variants)
    return text.columns(title, arguments, *sites, *notes)


def _wait_lines(some: Sequence[Wait], snapshots: Snapshots) -> list[str]:
    lines = []
    for wait in some:
        missing = [rank for rank in wait.missing if rank in snapshots]  # of the others we can't tell
        verb = "waits" if len(wait.ranks) == 1 else "wait"
        whom = f" for {text.ranks(missing)}" if missing else ""
        lines.append(f"  {text.ranks(wait.ranks)} {verb}{whom} in {describe(wait)}")
    return text.capped(lines, 6, "calls")


def _deadlock_lines(analysis: Analysis) -> list[str]:
    ranks = analysis.roles[Role.DEADLOCKED]
    if not ranks:
        return []
    circle = [f"rank {rank}" for rank in waits.circle(analysis.waits, set(ranks))]
    if len(circle) > 8:
        circle = [*circle[:6], "...", circle[-1]]
    lines = [f"  {text.ranks(ranks)} wait for each other and none has moved: {' -> '.join(circle)}"]
    for rank, stack in list(analysis.ways_out.items())[:2]:
        lines.append(f"  rank {rank} has a thread that may go on, at:")
        lines += [f"    {frame}" for frame in stack]
    return lines


def _device_lines(analysis: Analysis) -> list[str]:
    snapshots = analysis.snapshots
    behind = []
    for rank in analysis.roles[Role.DEVICE_BEHIND]:
        gpu = snapshots[rank].status.gpu
        behind.append(f"  {named([rank], snapshots)} has launched it, but its device {gpu} is still in earlier work")
    blind = [f"  {named([rank], snapshots)}: {each.why_blind}" for rank, each in snapshots.items() if each.why_blind]
    return text.capped(behind, 4, "devices") + text.capped(sorted(blind), 2, "ranks")


def _whereabouts(snapshot: Snapshot) -> tuple[str, ...]:
    """Returns what a rank that waits for nobody is doing, and where. A busy rank's stack is left out, as it varies."""
    if snapshot.is_busy:
        return "busy with other calls", snapshot.observed.place
    doing = "absent and at work" if snapshot.observed.is_at_work else "absent"
    return (doing, *snapshot.observed.stack, *snapshot.observed.notes)


def _stack_lines(ranks: Sequence[int], snapshots: Snapshots) -> list[str]:
    alike: dict[tuple[str, ...], list[int]] = {}
    for rank in ranks:
        alike.setdefault(_whereabouts(snapshots[rank]), []).append(rank)
    ordered = sorted(alike.items(), key=lambda each: -len(each[1]))
    lines = []
    for (doing, *stack), same in ordered[:3]:
        verb = "is" if len(same) == 1 else "are"
        lines.append(f"  {named(same, snapshots)} {verb} {doing}, at:")
        lines += [f"    {frame}" for frame in stack]
    rest = [rank for _, same in ordered[3:] for rank in same]
    if rest:
        lines.append(f"  absent too, at other places: {text.ranks(rest)}")
    return lines


def _unheard_lines(ranks: Sequence[int], snapshots: Snapshots, words: str) -> list[str]:
    if not ranks:
        return []
    return [
        f"  {named(ranks, snapshots)} did not answer, {words}",
        f"    rank {ranks[0]} was last known to reach {snapshots[ranks[0]].status.last}",
    ]


def _kill_lines(dead: Sequence[int], snapshots: Snapshots) -> list[str]:
    if not dead:
        return []
    host = snapshots[dead[0]].status.process.host
    kills = max(each.observed.oom_kills for each in snapshots.values() if each.status.process.host == host)
    if kills <= 0:
        return []
    return [f"    the kernel of {host} has killed {kills} for memory since this job began"]


def _shared_memory_lines(dead: Sequence[int], snapshots: Snapshots) -> list[str]:
    if not dead:
        return []
    space = snapshots[dead[0]].status.process.pid_space
    beside_it = [each.observed for each in snapshots.values() if each.status.process.pid_space == space]
    words = max(each.small_shared_memory for each in beside_it)
    if not words or any(each.oom_kills > 0 for each in beside_it):
        return []
    return [f"    its {words}. If it died of SIGBUS, raise that with `--shm-size` or `--ipc=host`"]


def _departure_lines(ranks: Sequence[int], snapshots: Snapshots) -> list[str]:
    by_manner: dict[str, list[int]] = {}
    for rank in ranks:
        by_manner.setdefault(snapshots[rank].status.left, []).append(rank)
    lines = []
    for how, same in list(by_manner.items())[:3]:
        words = how if len(same) == 1 else how.replace("has", "have", 1)
        lines.append(f"  {named(same, snapshots)} {words}")
    return lines


def _unknown_lines(ranks: Sequence[int], snapshots: Snapshots) -> list[str]:
    if not ranks:
        return []
    roll_calls = (each.observed.absentees for each in snapshots.values() if each.observed.absentees)
    return [
        f"  {text.ranks(ranks)} can't be asked: not started, of another world size, or without pghardening",
        *next(roll_calls, []),
    ]


def of_an_unknown_call(what: str, rank: int) -> Finding:
    fix = "read the logs of the other processes of that call's group. One of them has most likely ended."
    return Finding(what, fix, _KINDS[LOST], HANG, what, text.runs([rank]))


def without_the_store(rank: int, own: Snapshot, of_rank_0: Status | None, failure: str) -> Finding:
    """Words a wait of which this rank could ask nobody."""
    calls = [each for each in own.calls if each.is_blocked] or [each for each in own.calls if each.is_last]
    known = {0: Snapshot(of_rank_0)} if of_rank_0 else {}
    lines = [": the store does not answer", *_wait_lines([Wait(each, [rank], [], [each]) for each in calls], {})]
    lines.append(
        f"  No rank can be asked. The store's host, usually {named([0], known)} or the launcher, may be dead or frozen."
    )
    found = Finding("", _STORE_FIX, _KINDS[failure], HANG, lines[0], text.runs([rank]), [0] if rank else [])
    if of_rank_0:
        lines.append(f"  rank 0 was last known to reach {of_rank_0.last}")
        found.hosts = {"0": of_rank_0.process.host}
    found.problem = "\n".join(lines)
    advice = fork_causes.advice_on([frame for each in calls if each.trail for frame in each.trail.frames])
    if advice:
        found.fix += f" If it has finished early: {advice}"
    return found
