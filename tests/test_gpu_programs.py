"""A correct program on NCCL gives stock's results, with stock's host syncs and CUDA contexts, and hears nothing."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from jobs import (
    HAS_GPU,
    IS_EMULATED,
    configure_nccl,
    free_port,
    gpu_of,
    job,
    needs_gpu,
    record,
    seconds,
    until,
    until_published,
    values,
)

from pghardening.core.upstream import torch_release

if HAS_GPU and torch_release() >= (2, 11):
    from nccl_programs import PROGRAMS
else:
    PROGRAMS = {}
if IS_EMULATED:
    import emugpu

pytestmark = needs_gpu
SYNC_WARNING = "called a synchronizing"
SAVES = "dcp_ddp", "dcp_fsdp2", "dcp_full"
SPARE_SYNCS = {
    # An object call adds one on a rank that receives. A save and a load make eight such calls.
    "objects": 4,
    **dict.fromkeys(SAVES, 8),
    "dcp_async": 1,  # to see whether a fresh optimizer's step has moved the weights
    # Stock's count varies: a barrier syncs only if its kernel is still running.
    "async_ops": 1,
    "subgroups": 5,
}
STRAY_CONTEXTS = {"gloo_subgroup"}  # stock too opens one on GPU 0, in some runs
if torch_release()[:2] == (2, 14):  # so does its new backend, in most jobs that last over a second
    STRAY_CONTEXTS |= {"ddp_on_nccl2", "ddp_on_lazy", "1f1b_lazy"}
UNCHECKED = {"cuda_graph": "CUDA graph", "reduce_overhead": "CUDA graph", "estimator": "time estimator"}
SLOW = {
    "pipeline",
    "fsdp2",
    "compiled",
    "hsdp",
    "gpipe",
    "interleaved",
    "1f1b_lazy",
    "dcp_ddp",
    "dcp_full",
    "fsdp1",
    "zero",
}
SLOW |= {"ddp_static", "ddp_detail", "ddp_hooks", "ddp_on_nccl2", "ddp_on_lazy", "ddp_on_default"}


def observe(program, mode):
    """What each rank got, and what that took."""
    port = free_port()

    def body(rank):
        os.environ.update(program.env)
        dist.set_debug_level_from_env()
        configure_nccl(rank, program.world)
        if program.sets_device:
            torch.cuda.set_device(gpu_of(rank))
        device = {"device_id": gpu_of(rank)} if program.is_eager else {}
        dist.init_process_group(program.backend, f"tcp://127.0.0.1:{port}", seconds(30), program.world, rank, **device)
        warnings.filterwarnings("always", SYNC_WARNING)
        torch.cuda.set_sync_debug_mode("warn")
        seen = {"result": program.body(rank)}
        torch.cuda.set_sync_debug_mode("default")
        if IS_EMULATED:  # which also counts the waits for events and devices, of which torch does not warn
            seen["syncs"] = emugpu.host_syncs()
        if mode == "on":
            until_published()
        # torch's store stands still for 5 s if a DNS query is lost. The checks must be back on after that.
        until(lambda: mode == "off" or "the store " not in record("rank_agreement").reason)
        seen["unchecked"] = record("rank_agreement").reason if mode != "off" else ""
        dist.barrier()
        dist.destroy_process_group()
        seen["contexts"] = list(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
        assert not IS_EMULATED or "kernels.lost" not in emugpu.stats()
        return seen

    outcomes = job(body, program.world, mode, init=False, deadline=180)
    assert not any("pghardening[" in each.log for each in outcomes), outcomes
    return [{"syncs": each.log.count(SYNC_WARNING), **seen} for each, seen in zip(outcomes, values(outcomes))]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in PROGRAMS])
def test_a_correct_program_runs_as_on_stock(name):
    program = PROGRAMS[name]
    if program.backend in ("nccl2", "nccl-lazy") and torch_release() < (2, 14):
        pytest.skip("needs torch 2.14")
    stock = observe(program, "off")
    for mode in ("on", "strict"):
        for before, seen in zip(stock, observe(program, mode)):
            assert seen["result"] == before["result"], mode
            for_a_hint = mode == "strict" and name in SAVES  # `per_rank_values` then reads the saved tensors
            assert seen["syncs"] <= before["syncs"] + SPARE_SYNCS.get(name, 0) + for_a_hint, mode
            assert set(seen["contexts"]) ^ set(before["contexts"]) <= ({0} if name in STRAY_CONTEXTS else set()), mode
            assert not seen["unchecked"] or (name in UNCHECKED and UNCHECKED[name] in seen["unchecked"]), mode
