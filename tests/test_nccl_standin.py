"""Where NCCL behaves unlike Gloo, on a stand-in for it. test_gpu_ranks.py has the real one."""

import time

import nccl_on_gloo
import pytest
import torch
import torch.distributed as dist
from jobs import has, job, quiet, record, refused, said, since, values

import pghardening
from pghardening.calls.groups import Group
from pghardening.core.upstream import torch_release
from pghardening.peers import recorder, session, tracking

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


class Hooked(torch.Tensor):
    """Like the AsyncCollectiveTensor that a tensor-parallel stage hands to the next one."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


def a_subclass_on_one_end(rank):
    tensors = [torch.zeros(2), torch.zeros(8)] if rank else [torch.ones(2).as_subclass(Hooked), torch.ones(8)]
    batch = [dist.P2POp(dist.irecv if rank else dist.isend, each, 1 - rank) for each in tensors]
    dist.batch_isend_irecv(batch)[0].wait()
    return [each.tolist() for each in tensors]


def a_direct_call_on_one_end(rank):
    small, large = torch.full((2,), float(rank)), torch.full((8,), float(rank))
    dist.recv(small, 0) if rank else dist.group.WORLD.send([small], 1, 0).wait()
    (dist.recv if rank else dist.send)(large, 1 - rank)
    return small.tolist(), large.tolist()


@pytest.mark.parametrize(
    "program", [objects, pipeline, batches_overtake_a_receive, a_subclass_on_one_end, a_direct_call_on_one_end]
)
def test_correct_programs(program):
    def body(rank):
        nccl_on_gloo.install()
        return program(rank)

    stock = values(job(body, mode="off"))
    assert quiet(body) == stock
    assert quiet(body, mode="strict") == stock


def test_an_empty_list_of_objects():
    def body(rank):
        nccl_on_gloo.install()
        (dist.recv_object_list if rank else dist.send_object_list)([], 1 - rank, device="cpu", use_batch=True)
        return objects(rank)

    assert quiet(body) == [["shapes", (2, 3)]] * 2


def test_a_mismatch_in_a_batch_after_single_messages():
    def body(rank):
        nccl_on_gloo.install()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        batch_of_one(rank, 2)
        time.sleep(0.5 * (1 - rank))
        batch_of_one(rank, 4 - rank)

    refused(body, "batch_isend_irecv #3", "the recv buffer does not fit")


def test_a_batch_waits_only_for_the_peer_that_is_absent():
    def body(rank):
        nccl_on_gloo.install()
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


def test_the_parts_of_an_uneven_all_gather_end_with_it():
    def body(rank):
        backend = nccl_on_gloo.install()
        backend.record("_broadcast_oop")
        backend.record("ALLGATHER_coalesced", state="completed", retired=True)
        return [each.is_pending for each in session.current.ledger.operations("nccl")]

    assert quiet(body) == [[False, False]] * 2


@pytest.mark.parametrize("captured", ["all_reduce", "message", "unseen"])
def test_the_recorder_is_not_read_once_a_capture_may_have_left_entries(captured):
    def body(rank):
        nccl_on_gloo.install()
        batch_of_one(rank, 1)
        tracking._capture_begin(None)
        dist.all_reduce(torch.ones(1))
        batch_of_one(rank, 1) if captured == "message" else None
        dist.group.WORLD.allreduce([torch.ones(1)]).wait() if captured == "unseen" else None
        tracking._capture_end(None)
        return bool(session.current.ledger.operations("nccl")), "CUDA graph" in record("hang_report").reason

    assert quiet(body) == [(captured == "all_reduce", captured != "all_reduce")] * 2


def test_simulated_calls_end_the_comparison():
    def body(rank):
        nccl_on_gloo.install()
        if rank == 0:
            dist._time_estimator()
        return any(each.drifted for each in session.current.ledger.channels.values()), record("rank_agreement").reason

    (is_off, reason), other = quiet(body)
    assert is_off
    assert "time estimator" in reason
    assert other == (False, "")


def test_a_gather_list_that_is_too_long_only_warns():
    def body(rank):
        nccl_on_gloo.install()
        dist.ProcessGroup.allgather = lambda *args: None  # NCCL fills the first entries
        dist.all_gather([torch.zeros(1) for _ in range(3)], torch.ones(1))

    outcomes = job(body)
    assert values(outcomes)
    assert has(said(outcomes), "split_sizes", "holds 3 tensors"), outcomes


def test_ranks_are_renumbered_when_the_default_group_shrinks():
    def body(rank):
        c10d, total = dist.distributed_c10d, torch.tensor([float(rank)])
        if rank == 1:
            return time.sleep(2), dist.destroy_process_group()
        backend = dist.ProcessGroupGloo(dist.PrefixStore("shrunk", c10d._get_default_store()), rank // 2, 2)
        flags = [0] * (torch_release() >= (2, 16))
        c10d._finalize_shrunk_group(c10d._prepare_shrink_target_group(None), {1}, backend, *flags)
        dist.broadcast(total, src=1)
        return total.item(), "init_process_group" in record("rank_agreement").reason

    assert quiet(body, world=3)[::2] == [(2, True)] * 2


@since(2, 16)
def test_a_stall_where_a_hook_records_for_nccl():
    def body(rank):
        pghardening.disable()
        Group._backends_by_device, recorder._HOOKED_NAMES["nccl"] = lambda group: {"cpu": "nccl"}, "gloo"
        pghardening.enable()
        dist.barrier()
        time.sleep(3 * rank)
        work = dist.all_reduce(torch.ones(7), async_op=True)
        time.sleep(3 - 3 * rank)
        work.wait()

    outcomes = job(body, env={"STALL_SECONDS": "1"})
    assert values(outcomes)
    assert has(said(outcomes)[0], r"rank 0 waits for rank 1 in all_reduce #2 .*float32\[7\] op=SUM"), outcomes
