from __future__ import annotations

import signal
import socket
from contextlib import suppress
from typing import Any, Iterator

from ...core import memory, text
from ...core.errors import message
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.memory import SHARED_MEMORY_FIX
from ...core.patch import Harm, Kind, Patch, Target
from ...peers.outside import StoreDown
from ._agent import AGENT, naming_the_script, visit

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom='A rank is killed, most often for memory, and all that torchrun says is "Signal 9 (SIGKILL)".',
    cause="torchrun stops the other ranks before they can report, and knows nothing of what the rank was doing.",
    remedy="In torchrun's own process, logs the rank, its host, the signal and the last call that it was known to "
    "reach. It names memory only if the kernel has counted a kill for that. The closing summary has the same text.",
    affected="Every release of torchrun. It needs `PGHARDENING=1` or `pghardening run`, which reach torchrun itself.",
    link="https://docs.pytorch.org/docs/stable/elastic/errors.html",
    pasted=r"\boom\b|oom.kill|out.of.memory|SIGKILL|SIGBUS|\bkilled\b|signal 9|(exit ?code|status)\W+(-9|137)\b",
)
PATCH.uses(naming_the_script)

_STOPPING = "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"  # the signals that torchrun sends to stop the remaining ranks


class _State:
    def __init__(self) -> None:
        self.oom_kills: int | None = None  # the kernel's count of out-of-memory kills when the workers started


state = PATCH.keeps(_State)


@PATCH.guard(Target(AGENT, "LocalElasticAgent._start_workers", "self worker_group"))
def count_kills(invocation: Invocation) -> None:
    state.oom_kills = memory.oom_kills()


@PATCH.guard(Target(AGENT, "LocalElasticAgent._monitor_workers", "self worker_group"))
def explain_signals(invocation: Invocation) -> Iterator[None]:
    yield
    failures = sorted(getattr(invocation.result, "failures", {}).items())
    signalled = [(rank, failure) for rank, failure in failures if failure.exitcode < 0]
    killed = [(rank, failure) for rank, failure in signalled if failure.signal_name() not in _STOPPING]
    kills = memory.oom_kills_since(state.oom_kills)
    # torchrun itself kills the ranks that ignore its request to stop, after another has failed.
    if not kills and any(failure.exitcode not in (-signal.SIGKILL, -signal.SIGTERM) for _, failure in failures):
        killed = [(rank, failure) for rank, failure in killed if failure.exitcode != -signal.SIGKILL]
    for rank, failure in killed[:8]:
        run, last = _last_known(invocation["worker_group"], rank, failure.pid)
        host_name = text.printable(socket.gethostname())
        name = failure.signal_name()
        lines = [f"rank {rank} ({host_name}, pid {failure.pid}) was killed by {name}"]
        lines += [f"  It was last known to reach {text.printable(last)}"] if last else []
        fix = _advise(name, lines, kills)
        # NCCL's watchdog aborts the ranks that wait, and anybody may send a SIGKILL. Neither shows that a host is bad.
        suspects = [] if name == "SIGABRT" or (name == "SIGKILL" and not kills) else [rank]
        facts = {"identity": rank, "ranks": text.runs([rank]), "suspects": suspects, "hosts": {str(rank): host_name}}
        PATCH.log(Finding("\n".join(lines), fix, "kill", run=run, **facts))
        if isinstance(failure.message, str):
            said = message(PATCH.name, "\n".join(lines), fix)
            failure.message = f"{failure.message}\n{said}".replace("\n", "\n  ")


def _advise(name: str, lines: list[str], kills: int | None) -> str:
    if name == "SIGABRT":
        return "read the end of that rank's log. If NCCL's watchdog has aborted it, it was waiting for another rank."
    shared_memory = memory.describe_shared_memory() if name == "SIGBUS" else ""
    if shared_memory:
        lines.append(f"  {shared_memory}")
        return f"a SIGBUS comes from a mapped file that has no room, or has shrunk. For the first, {SHARED_MEMORY_FIX}"
    if name != "SIGKILL":
        return "read the end of that rank's log, where native code has crashed."
    if kills is None:
        lines.append(f"  {memory.UNKNOWN_KILLS}.")
        return "look for a kill for memory in that host's `dmesg`, and read the logs of the scheduler."
    if not kills:
        lines.append("  The kernel has counted no kill for memory in this control group meanwhile.")
        return "read the logs of the scheduler, and of any service that enforces limits on that host."
    lines.append(f"  The likely cause is lack of memory. Kills for it in this control group meanwhile: {kills}")
    return "use less host memory (fewer loader workers, smaller batches or prefetch), or raise the job's limit."


def _last_known(workers: Any, rank: int, pid: int) -> tuple[str, str]:
    """Returns the rank's run and its latest call, or empty strings if it has not published them."""
    with suppress(StoreDown), visit(workers) as job:
        status = job.status_of(rank)
        if status and status.process.pid == pid:
            steps = status.counts.steps
            return job.run, f"{status.last}, after step {steps}" if steps else status.last
    return "", ""
