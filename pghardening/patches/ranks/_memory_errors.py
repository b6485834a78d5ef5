"""Says which memory has run out, and what a distributed job has taken of it."""

from __future__ import annotations

import os
import re
from typing import Any

from ...core import background, device, host, memory, text
from ...core.modules import parameters_in
from ...core.upstream import torch
from ...peers import job
from ._clues import Clues

TOPIC = "GPU memory"
_OF_THE_GPU = re.compile(r"CUDA out of memory|CUDA error: out of memory")
_GPU_INDEX = re.compile(r"\bGPU (\d+)(?: has a total|;)")
_OF_SHARED_MEMORY = re.compile(r"shared memory|bus error|/dev/shm|</torch_\d+", re.I)
_OF_A_WORKER = re.compile(r"DataLoader worker .*(exited unexpectedly|killed by signal: Killed)")
_OF_A_LOADER = re.compile(r"DataLoader (timed out|worker .*exited unexpectedly)")
_RANKS_OF_A_HOST = 16


def clues(error: BaseException) -> Clues | None:
    words = f"{error} {error.__cause__}"
    if _OF_THE_GPU.search(words):
        return _of_the_gpu(words)
    is_launch_limit = "CUDA" in words or "Hardware limit" in words  # a kernel's shared memory is another thing
    if _OF_SHARED_MEMORY.search(words) and (not is_launch_limit or "/dev/shm" in words):
        size = memory.describe_shared_memory()
        return Clues([f"  Its {size}"], f"if that is too little, {memory.SHARED_MEMORY_FIX}") if size else None
    if _OF_A_WORKER.search(words):
        return _of_a_dead_worker(words)
    return _of_a_small_shared_memory() if _OF_A_LOADER.search(words) else None


def _of_a_small_shared_memory() -> Clues | None:
    size = memory.describe_shared_memory(only_if_small=True)
    if not size:
        return None
    fix = f"read the worker's own error in that rank's log. If it lacks shared memory, {memory.SHARED_MEMORY_FIX}"
    return Clues([f"  Workers hand their batches over in shared memory. Its {size}"], fix)


def _of_a_dead_worker(words: str) -> Clues:
    kills = job.oom_kills()
    if kills:
        line = f"  The kernel has killed {kills} for memory in this control group since the job began"
        return Clues([line], "use less host memory (fewer workers, smaller batches or prefetch), or raise the limit.")
    if kills is None:
        line = f"  {memory.UNKNOWN_KILLS}"
    else:
        line = "  The kernel has counted no kill for memory in this control group since the job began"
    small = None if "Killed" in words else _of_a_small_shared_memory()
    if small:
        return Clues([line, *small.lines], small.fix)
    return Clues([line], "read that rank's log, and those of any service that enforces limits on its host.")


def usage() -> dict[str, Any]:
    """Answers a peer's question."""
    peak = device.noted_peak()
    return {"view": _view(), "contexts": device.contexts(), "peak": peak.size, "step": peak.step}


def _view() -> str:
    """GPUs' indices mean the same in two processes only if this is equal."""
    return repr((host.pid_space(), os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")))


def _of_the_gpu(words: str) -> Clues:
    """The process may be exiting, so this asks nothing of its own driver."""
    named = _GPU_INDEX.search(words)
    own = [each.index for each in job.devices() if each.type == "cuda"]
    index = int(named[1]) if named else next(iter(own), None)
    peers = job.ask_some_peers(TOPIC, near=_RANKS_OF_A_HOST)
    found = [
        each for each in (_other_gpu(index, own), _contexts(index, peers), _buckets(), _peaks(index, peers)) if each
    ]
    fix = next((each.fix for each in found if each.fix), "")
    return Clues([line for each in found for line in each.lines], fix)


def _other_gpu(index: int | None, own: list[int]) -> Clues | None:
    if not own or index in own:
        return None
    line = f"  It ran out on cuda:{index}, while its calls are on cuda:{own[0]}"
    return Clues([line], "unless it is meant to use both GPUs, put that tensor on its own.")


def _contexts(index: int | None, peers: dict[int, Any]) -> Clues | None:
    view = _view()
    guests = [rank for rank, each in peers.items() if each["view"] == view and index in each["contexts"]]
    if not guests:
        return None
    fix = (
        "unless the ranks are meant to share that GPU, call `torch.cuda.set_device` before any other use of CUDA, and "
        "pass `map_location` to `torch.load`."
    )
    return Clues([f"  That GPU, cuda:{index}, also holds a CUDA context of {text.ranks(guests)}"], fix)


def _buckets() -> Clues | None:
    wrappers = [vars(each) for each in background.instances_of(torch.nn.parallel.DistributedDataParallel)]
    copying = [each for each in wrappers if "module" in each.get("_modules", {})]
    copying = [each for each in copying if not each.get("gradient_as_bucket_view")]
    parameters = [parameter for each in copying for parameter in parameters_in(each["_modules"]["module"])]
    size = sum(each.numel() * each.element_size() for each in parameters if each.requires_grad and each.is_cuda)
    if size < 1 << 20:
        return None
    line = f"  DDP's buckets take {text.size(size)} beside the gradients, which a run on one GPU does not need"
    return Clues([line], "use less GPU memory. Passing gradient_as_bucket_view=True to DDP saves that much.")


def _peaks(index: int | None, peers: dict[int, Any]) -> Clues | None:
    peaks = {rank: each["peak"] for rank, each in peers.items() if each["peak"]}
    own = 0 if index is None else device.peak_bytes(index)
    if not (own and peaks):
        return None
    line = f"  Its peak on the GPU was {text.size(own)}, against at most {text.size(max(peaks.values()))}"
    step = min(peers[rank]["step"] for rank in peaks)
    return Clues([f"{line} on {text.ranks(peaks)} by the end of step {step}"])
