from __future__ import annotations

import re
from typing import Iterator

from ...calls.table import INIT
from ...core import callsite, device
from ...core.guards import Invocation
from ...core.patch import Harm, Kind, Patch, Phase
from ...core.upstream import own_rank
from ...peers import job

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom='NCCL says "Duplicate GPU detected", "Multiple Ranks are using the same GPU" or "Expected tensor on '
    'cuda:1", or the job hangs in a barrier.',
    cause="Every process starts on `cuda:0`. Without `set_device`, that is where `.cuda()`, barriers and object calls "
    "put their tensors, on every rank.",
    remedy="Adds the rank, its GPU and the line to write to those errors. A hang report says which ranks have made "
    "calls on `cuda:0` beside their own GPU.",
    affected="Every torch release, on NCCL. The patch needs torch 2.4 or later.",
    link="https://docs.pytorch.org/docs/stable/distributed.html#launch-utility",
    pasted=r"Duplicate GPU|using the same GPU",
    phase=Phase.COMPARE,
)
PATCH.uses(job.launches_and_waits)

_FIX = 'call `torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))` on every rank, before init_process_group.'
_SHARED = re.compile(r"Duplicate GPU detected|Multiple Ranks are using the same GPU")  # the latter from NCCL 2.30
_ON_THE_FIRST = re.compile(
    r"(Expected tensor on|is bound to device) cuda:[1-9].*cuda:0|on device cuda:0 but backend constrained"
)


@PATCH.on(job.REJECTED)
def explain(error: BaseException) -> None:
    is_shared = _SHARED.search(str(error))
    if (is_shared or _ON_THE_FIRST.search(str(error))) and not device.current_index():
        where = f"rank {own_rank()} ({callsite.user_line()})"
        count = device.count()
        problem = f"{where} uses cuda:0, {'as another rank of its host does' if is_shared else 'and not its own GPU'}"
        one_gpu = "start one rank for each GPU of the host, or give each rank its own in CUDA_VISIBLE_DEVICES."
        PATCH.replace(error, f"{problem}. It can see {count} in all", _FIX if count > 1 else one_gpu)


@PATCH.guard(INIT)
def explain_a_failed_start(invocation: Invocation) -> Iterator[None]:
    yield
    if isinstance(invocation.error, RuntimeError):  # with a device_id, NCCL connects here
        explain(invocation.error)


@PATCH.on(job.OBSERVED)
def note_a_second_gpu(thread: int) -> list[str]:
    devices = job.devices()
    if len(devices) > 1 and devices[-1].index == 0:
        return [f"(it has made calls on {devices[0]} and then on {devices[-1]}, as happens without set_device)"]
    return []
