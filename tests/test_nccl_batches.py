"""Batches of sends and receives, on a stand-in for NCCL's way with them. test_gpu_ranks.py has the real one."""

import time

import nccl_batches
import pytest
import torch
import torch.distributed as dist
from jobs import has, job, quiet, refused, said, since, values

pytestmark = since(2, 11)


def objects(rank):
    slots = [None, None] if rank else ["shapes", (2, 3)]
    (dist.recv_object_list if rank else dist.send_object_list)(slots, 1 - rank, use_batch=True)
    return slots


def pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(rank)
    layer = torch.nn.Linear(4, 4)
    schedule = Schedule1F1B(PipelineStage(layer, rank, 2, layer.weight.device), 4, torch.nn.functional.mse_loss)
    for _ in range(3):
        schedule.step(target=torch.ones(8, 4)) if rank else schedule.step(torch.ones(8, 4))
    return layer.weight.grad.tolist()


def batch_of_one(rank, size):
    tensor = torch.full((size,), float(rank))
    dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, tensor, 1 - rank)])[0].wait()
    return tensor.tolist()


def batches_overtake_a_receive(rank):
    late = torch.full((9,), float(rank))
    work = dist.irecv(late, 0) if rank else None
    results = [batch_of_one(rank, size) for size in (3, 2, 1)]
    work.wait() if rank else dist.send(late, 1)
    return results, late.tolist()


@pytest.mark.parametrize("program", [objects, pipeline, batches_overtake_a_receive])
def test_correct_programs(program):
    def body(rank):
        nccl_batches.install()
        return program(rank)

    stock = values(job(body, mode="off"))
    assert quiet(body) == stock
    assert quiet(body, mode="strict") == stock


def test_an_empty_list_of_objects():
    def body(rank):
        nccl_batches.install()
        (dist.recv_object_list if rank else dist.send_object_list)([], 1 - rank, device="cpu", use_batch=True)
        return objects(rank)

    assert quiet(body) == [["shapes", (2, 3)]] * 2


def test_a_mismatch_in_a_batch_after_single_messages():
    def body(rank):
        nccl_batches.install()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        batch_of_one(rank, 2)
        time.sleep(0.5 * (1 - rank))
        batch_of_one(rank, 4 - rank)

    refused(body, "batch_isend_irecv #3", "the recv buffer does not fit")


def test_a_batch_waits_only_for_the_peer_that_is_absent():
    def body(rank):
        nccl_batches.install()
        dist.all_reduce(torch.ones(1))
        for pause in (0, 3):
            time.sleep(pause * (rank == 2))
            peers = [0] if rank else [1, 2]
            batch = [dist.P2POp(move, torch.ones(1), peer) for peer in peers for move in (dist.isend, dist.irecv)]
            dist.batch_isend_irecv(batch)[0].wait()
        time.sleep(pause * (rank == 1))

    outcomes = job(body, world=3, env={"STALL_SECONDS": "1.5"})
    assert values(outcomes)
    stall = said(outcomes)[0]
    assert has(stall, "rank 0 waits for rank 2 in batch_isend_irecv #2 from rank 2", "rank 2 is absent"), stall
    assert "waits for rank 2" in stall.splitlines()[1]
    assert not has(stall, "rank 1 is absent|all_reduce"), stall
