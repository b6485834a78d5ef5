from __future__ import annotations

from contextlib import suppress
from typing import Any

from ...core.guards import Invocation
from ...core.patch import Harm, Kind, Patch, Phase, Target
from ...peers import job, outside
from ...steps import counting
from ._agent import AGENT, address_of

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.HANG,
    symptom='A job hangs, and at last says "Timed out waiting for recv operation" on the ranks that did nothing wrong.',
    cause="A rank that waits knows nothing about the ranks that it waits for.",
    remedy="After `PGHARDENING_STALL_SECONDS` (60), logs one report for the job: who waits in which call, and "
    "whether a host, a device, a deadlock or the network holds them up. A timeout or a lost connection "
    "carries the same report. In `strict`, a proven deadlock or a dead rank ends the job.",
    affected="Every torch release, on Gloo and NCCL. The patch needs torch 2.4 or later.",
    link="https://docs.pytorch.org/tutorials/unstable/flight_recorder_tutorial.html",
    pasted=r"watchdog|timed? ?out|\bstuck\b|deadlock|\bfreez|WorkNCCL",
    phase=Phase.COMPARE,
)
PATCH.uses(job.launches_and_waits, counting.counted, job.speaking_of(job.HANG))


@PATCH.on(job.QUESTIONED)
def give_the_recent_calls(topic: str, most: Any) -> Any:
    """For `pghardening inspect --trace`."""
    return job.recent_calls(most) if topic == job.RECENT_CALLS else None


@PATCH.guard(Target(AGENT, "LocalElasticAgent._start_workers", "self worker_group", optional=True))
def forward_the_address(invocation: Invocation) -> None:
    """People know the endpoint of torchrun's rendezvous, but the ranks meet at a port that it picks."""
    workers = invocation["worker_group"]
    store = getattr(workers.spec.rdzv_handler, "_store", None)
    address = address_of(workers)
    if address and workers.group_rank == 0 and type(store).__name__ == "TCPStore":
        with suppress(RuntimeError):  # torchrun will meet that error itself
            outside.forward(store, address)
