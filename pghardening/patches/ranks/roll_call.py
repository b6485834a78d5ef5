from __future__ import annotations

from typing import Iterator

from ...calls.table import DESTROY, INIT
from ...core import background
from ...core.guards import Invocation
from ...core.patch import STOPPING, Harm, Kind, Patch
from ...core.upstream import dist
from ...peers import job, roll_caller

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.HANG,
    symptom="`init_process_group` hangs, and at last says how many clients have joined, but not which.",
    cause="The store counts its clients, and knows neither their ranks nor their world sizes.",
    remedy="When the call stalls or fails, names the ranks that have not come, two processes with one rank, and "
    "world sizes that differ. The roll is called in the background, so a healthy start waits for nothing.",
    affected="Every torch release, with a TCPStore. The patch needs torch 1.11 or later.",
    link="https://docs.pytorch.org/docs/stable/distributed.html#initialization",
    pasted=r"clients joined|store based barrier|init_process_group",
)
PATCH.probe(roll_caller.require_brief_connections)
PATCH.uses(job.meeting)


class _State:
    def __init__(self) -> None:
        self.caller: roll_caller.RollCaller | None = None


state = PATCH.keeps(_State)


@PATCH.guard(INIT)
def call_the_roll(invocation: Invocation) -> Iterator[None]:
    if dist.is_initialized() or str(invocation["backend"]).lower() in ("fake", "mpi") or background.why_no_thread():
        return
    hang_up()
    caller = roll_caller.start(PATCH, invocation)
    if not caller:
        return
    state.caller = caller
    yield
    if invocation.error is None:
        caller.note_success()
        return
    hang_up()
    if isinstance(invocation.error, (RuntimeError, TimeoutError)) and caller.has_a_cause:
        finding = caller.describe("failed", "start")
        PATCH.replace(invocation.error, finding.problem, finding.fix, finding)


@PATCH.guard(DESTROY)
def hang_up_at_the_end(invocation: Invocation) -> None:
    if invocation["group"] in (None, dist.group.WORLD):
        hang_up()


@PATCH.on(STOPPING)
def hang_up() -> None:
    if state.caller:
        state.caller.stop()
        state.caller = None
