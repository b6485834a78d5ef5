from __future__ import annotations

from ...core.patch import Harm, Kind, Patch, Phase
from ...peers import job
from ...steps import counting

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    symptom="Ranks that disagree on a call end in SIGABRT, a hang, or silently wrong numbers.",
    cause="Backends pair calls by their order alone, and assume that the arguments match.",
    remedy="Compares the operation, size, dtype, device, memory order, reduce op, root and splits of every call "
    "between the ranks, also those that DDP, FSDP and compiled code make. It compares each send with its recv, and "
    "the calls of `new_group`. On Gloo, and in `strict`, a mismatch is stopped before it runs. On NCCL it is reported "
    "within seconds, and a process whose GPU stays stuck ends after the stall time. The message shows where the ranks' "
    "paths part.",
    affected="Every torch release, on Gloo and NCCL. The patch needs torch 2.4 or later.",
    link="https://docs.pytorch.org/docs/stable/distributed.html#torch-distributed-debug",
    pasted=r"op\.preamble\.length|mismatch between collectives|ranks disagree",
    phase=Phase.COMPARE,
)
PATCH.uses(job.launches_and_waits, counting.counted, job.speaking_of(job.MISMATCH))
