"""Where NCCL behaves unlike Gloo, on a stand-in for it. test_gpu_ranks.py has the real one."""

import time
from tempfile import TemporaryDirectory

import fake_nccl
import pytest
import torch
import torch.distributed as dist
from jobs import after, free_port, has, job, python, quiet, record, refused, said, signal, since, until, values

from pghardening.core.upstream import torch_release
from pghardening.ranks import launches, session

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
        layer.zero_grad()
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
        fake_nccl.install()
        return program(rank)

    stock = values(job(body, mode="off"))
    assert quiet(body) == stock
    assert quiet(body, mode="strict") == stock


def test_an_empty_list_of_objects():
    def body(rank):
        fake_nccl.install()
        (dist.recv_object_list if rank else dist.send_object_list)([], 1 - rank, device="cpu", use_batch=True)
        return objects(rank)

    assert quiet(body) == [["shapes", (2, 3)]] * 2


def test_a_mismatch_in_a_batch_after_single_messages():
    def body(rank):
        fake_nccl.install()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        batch_of_one(rank, 2)
        if rank:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, torch.ones(3), 0)])
        else:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(4), 1)])

    refused(body, "batch_isend_irecv #3", "the recv buffer does not fit")


def test_a_batch_waits_only_for_the_peer_that_is_absent():
    def body(rank):
        fake_nccl.install()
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
    assert has(stall, "rank 0 waits for rank 2 in batch_isend_irecv #2 from rank 2", r"rank 2 \(.+\) is absent"), stall
    assert "waits for rank 2" in stall.splitlines()[1]
    assert not has(stall, r"rank 1 \(|all_reduce"), stall


def steps(rank, count, odd_step=None):
    for step in range(count):
        dist.all_reduce(torch.ones(4 + (rank == 1 and step == odd_step)))


def test_a_steady_loop_waits_for_neither_the_store_nor_a_peer():
    def body(rank):
        backend, asked = fake_nccl.install(), []
        after("ahead") if rank else None
        for lap in range(2):
            steps(rank, 100)
            session.current.attempt = lambda procedure, lap=lap, attempt=session.current.attempt: (
                asked.append(lap) or attempt(procedure)
            )
        count = len(asked)
        signal("ahead")
        backend.synchronize()
        return count

    assert quiet(body) == [0, 0]


def test_a_mismatch_in_a_loop_is_logged_while_the_rank_is_in_the_device_and_raised_at_its_next_call():
    def body(rank):
        backend = fake_nccl.install()
        steps(rank, 60, odd_step=50)
        backend.synchronize()
        until(lambda: session.current.node.due)
        steps(rank, 1)

    facts = "all_reduce #51", r"rank 1 +float32\[5\].*test_nccl_standin\.py:\d+"
    outcomes = refused(body, *facts, world=3, everywhere=True)
    assert all(has(each.log, *facts) for each in outcomes), outcomes


@pytest.mark.parametrize("mode", ["on", "strict"])
def test_a_mismatch_in_the_last_call_is_raised_by_destroy_at_the_latest(mode):
    def body(rank):
        fake_nccl.install()
        steps(rank, 9, odd_step=8)
        dist.destroy_process_group()

    outcomes = refused(body, "all_reduce #9", mode=mode)
    assert mode == "on" or sorted(each.ending for each in outcomes) == ["refused", "returned"], outcomes


def test_a_job_that_mismatched_and_just_ends_has_a_failing_status():
    code = f"""
import os, sys, torch, torch.distributed as dist, fake_nccl
child = os.fork()
dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", world_size=2, rank=int(not child))
fake_nccl.install()
for step in range(9):
    dist.all_reduce(torch.ones(1 + (step == 8 and not child)))
"""
    with TemporaryDirectory() as folder:
        ran = python("-c", code, cwd=folder)
    assert (ran.returncode, "all_reduce #9" in ran.stderr) == (1, True), ran.stderr


def test_the_report_is_out_before_the_watchdog_ends_the_rank():
    def load_the_data():
        time.sleep(60)

    def body(rank):
        backend = fake_nccl.install(timeout=5)
        steps(rank, 5 - rank)
        load_the_data() if rank else backend.synchronize()

    outcomes = job(body, unawaited=[1])
    assert outcomes[0].ending == "died", outcomes
    assert has(said(outcomes), "rank 0 waits for rank 1 in all_reduce #5", "load_the_data"), outcomes


def test_a_replayed_graph_may_meet_plain_calls():
    def body(rank):
        backend = fake_nccl.install()
        launches.is_capturing = lambda call: True
        steps(rank, 1)
        launches.is_capturing = lambda call: False
        backend.collective(1) if rank else dist.all_reduce(torch.ones(4))
        dist.all_reduce(torch.ones(9))
        return "CUDA graph" in record("rank_agreement").reason

    assert quiet(body, mode="strict") == [True, True]


def test_a_backend_without_a_counter():
    """As torchcomms' is."""

    def body(rank):
        def lacking(backend):
            raise RuntimeError("Backend torchcomms does not yet support sequence numbers.")

        torch._C._distributed_c10d.Backend._get_sequence_number_for_group = lacking
        fake_nccl.install()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        steps(rank, 3)
        dist.all_reduce(torch.ones(8 + rank))

    refused(body, r"\[8\]", r"\[9\]")


def test_simulated_calls_end_the_comparison():
    def body(rank):
        fake_nccl.install()
        if rank == 0:
            dist._time_estimator()
        return not all(each.is_compared for each in session.current.node.channels.values()), record(
            "rank_agreement"
        ).reason

    (is_off, reason), other = quiet(body)
    assert is_off
    assert "time estimator" in reason
    assert other == (False, "")


def test_a_gather_list_that_is_too_long_only_warns():
    def body(rank):
        fake_nccl.install()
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
