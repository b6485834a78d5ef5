"""rank_agreement and hang_report on CUDA tensors, above all on NCCL, whose calls return at once."""

import os
import random
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from jobs import has, job, needs_gpu, quiet, record, refused, said, seconds, values
from test_rank_agreement import MISMATCHES

pytestmark = needs_gpu
ones, zeros = partial(torch.ones, device="cuda"), partial(torch.zeros, device="cuda")


def load_the_data(duration=40):
    time.sleep(duration)


def connect(group=None):
    dist.all_reduce(ones(1), group=group)
    torch.cuda.synchronize()


def swap_messages(rank):
    received = zeros(1)
    operations = [dist.P2POp(dist.isend, ones(1), 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return received.item()


def uneven_and_in_place(rank):
    parts, flat, total = [zeros(1), zeros(3)], ones(4) * rank, zeros(1 + 2 * rank)
    dist.all_gather(parts, ones(1 + 2 * rank))
    dist.reduce_scatter(total, parts)
    dist.all_gather_into_tensor(flat, flat.chunk(2)[rank])
    dist.reduce_scatter_tensor(flat.chunk(2)[rank], flat)
    dist.all_reduce(total[:1], dist.ReduceOp.AVG)
    dist.all_reduce(total[:1], dist._make_nccl_premul_sum(1.0 + rank))
    return flat.chunk(2)[rank].tolist(), total.tolist()


def shared_and_empty_tensors(rank):
    flat, columns, received = ones(4) * rank, zeros(2, 2), [zeros(0), zeros(0)]
    dist.all_gather(list(flat.chunk(2)), flat.chunk(2)[rank])
    dist.all_gather(list(columns.unbind(1)), ones(2) * rank)
    dist.gather(flat[:2] if rank == 0 else ones(2), None if rank else list(flat.chunk(2)), 0)
    dist.reduce_scatter(flat[:2], [ones(2)] * 2)
    dist.all_to_all(received, [zeros(0), zeros(0)])
    dist.all_to_all_single(zeros(3 * rank), ones(3 - 3 * rank), [3 * rank, 0], [0, 3 - 3 * rank])
    dist.broadcast(flat.view(2, 2) if rank else flat, 0)
    dist.all_reduce(ones(()) if rank else ones(1))
    return flat.tolist(), columns.tolist()


def pipeline(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    torch.manual_seed(rank)
    layer, losses = torch.nn.Linear(4, 4).cuda(), []
    schedule = Schedule1F1B(PipelineStage(layer, rank, 2, layer.weight.device), 4, torch.nn.functional.mse_loss)
    for _ in range(3):
        layer.zero_grad()
        schedule.step(target=ones(8, 4), losses=losses) if rank else schedule.step(ones(8, 4))
    return [each.item() for each in losses], layer.weight.grad.tolist()


def messages_and_coalescing(rank):
    results = []
    for size in range(1, 6):
        tensor = ones(size) * rank
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        if rank:  # a message to oneself
            dist.batch_isend_irecv([dist.P2POp(dist.isend, ones(size), 1), dist.P2POp(dist.irecv, tensor, 1)])
        with dist._coalescing_manager(device=tensor.device):
            dist.all_reduce(tensor)
            dist.all_reduce(ones(2))
        with dist._coalescing_manager(device=tensor.device):
            dist.broadcast(tensor, 0)
            dist.broadcast(ones(size + 1), 1)
        dist.all_reduce(tensor)
        results.append((swap_messages(rank), tensor.tolist()))
    return results


def changing_splits(rank):
    draw, total = random.Random(0), zeros(1)
    for _ in range(100):
        rows = [[draw.randrange(9) for _ in range(2)] for _ in range(2)]
        expected = [row[rank] for row in rows]
        output = zeros(sum(expected))
        dist.all_to_all_single(output, ones(sum(rows[rank])), expected, rows[rank])
        total += output.sum()
    return total.item()


def train(wrap, rank):
    torch.manual_seed(0)
    model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)).cuda())
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8, device="cuda") + rank).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        losses.append(loss.item())
    return losses


def ddp(rank):
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm  # which calls from autograd's own thread
    return train(lambda model: torch.nn.parallel.DistributedDataParallel(synced(model)), rank)


def fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    return train(fully_shard, rank)


@pytest.mark.parametrize(
    "program",
    [uneven_and_in_place, shared_and_empty_tensors, messages_and_coalescing, changing_splits, ddp, fsdp, pipeline],
)
def test_correct_programs_on_nccl(program):
    def body(rank):
        connect()
        return program(rank), record("rank_agreement").state == "active" and record("rank_agreement").reason

    stock = [(result, "") for result, _ in values(job(body, mode="off", gpu="nccl"))]
    assert quiet(body, gpu="nccl") == stock
    assert quiet(body, gpu="nccl", mode="strict") == stock


def test_a_replay_may_meet_a_plain_call():
    def body(rank):
        connect()
        tensor, graph = ones(2), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
        for size in range(3, 6):
            graph.replay() if rank else dist.all_reduce(tensor)
            dist.all_reduce(ones(size))
        return tensor.tolist(), "CUDA graph" in record("rank_agreement").reason

    assert values(job(body, gpu="nccl", mode="off")) == [([8, 8], False)] * 2
    assert quiet(body, gpu="nccl", mode="strict") == [([8, 8], True)] * 2


@pytest.mark.parametrize("is_eager", [False, True])
def test_two_backends_and_subgroups(is_eager):
    def body(rank):
        device = {"device_id": torch.device("cuda", torch.cuda.current_device())} if is_eager else {}
        dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{os.getcwd()}/store", seconds(30), 3, rank, **device)
        group, total = dist.new_group([1, 2]), ones(1)
        for size in range(1, 5):
            dist.all_reduce(torch.ones(size))
            dist.barrier()
            dist.all_reduce(total, group=group) if rank else None
            dist.all_reduce(ones(size + 1))
        result = total.item(), record("rank_agreement").reason
        dist.destroy_process_group()
        return result

    assert quiet(body, world=3, init=False, gpu="nccl", mode="strict") == [(1, ""), (16, ""), (16, "")]


@pytest.mark.parametrize(
    ("backend", "name"), [*(("nccl", name) for name in MISMATCHES), ("gloo", "size"), ("gloo", "order")]
)
def test_every_rank_shows_the_cause(backend, name):
    mistake, *facts = MISMATCHES[name]

    def body(rank):
        connect()
        time.sleep(0.5 * rank)
        with torch.device("cuda"):
            mistake(rank)
        torch.cuda.synchronize()

    outcomes = job(body, gpu=backend, grace=4)
    assert outcomes[1].ending == "refused", outcomes
    assert all(has(f"{each.value}{each.log}", "rank_agreement", *facts) for each in outcomes), outcomes


@pytest.mark.parametrize("late", [0, 1])
def test_a_mismatch_after_many_good_steps(late):
    def body(rank):
        for _ in range(200):
            dist.all_reduce(ones(32))
        torch.cuda.synchronize()
        time.sleep(0.7 * (rank == late))
        dist.all_reduce(ones(17 if rank else 32))
        torch.cuda.synchronize()

    outcomes = job(body, gpu="nccl", deadline=30)
    assert has(outcomes, "all_reduce #201", r"\[32\]", r"\[17\] on cuda"), outcomes


@pytest.mark.parametrize("before", [None, connect, swap_messages, messages_and_coalescing])
def test_a_stall_is_logged_once_and_so_is_its_end(before):
    def body(rank):
        if before:
            connect()
            before(rank) if before is not connect else None
        load_the_data(9 * rank)
        dist.all_reduce(ones(7))
        torch.cuda.synchronize()
        load_the_data(6)  # idle, with nothing pending

    outcomes = job(body, gpu="nccl", env={"STALL_SECONDS": "5"})
    assert values(outcomes)
    assert len(said(outcomes)) == 2, outcomes
    stall, end = said(outcomes)
    assert has(
        stall, r"rank 0 waits for rank 1 in all_reduce .*float32\[7\]", r"rank 1 \(.+\) is absent", "load_the_data"
    )
    assert stall.count("waits") == 1, stall
    assert has(end, "all_reduce .* completed")


def test_the_report_is_out_before_the_watchdog_ends_the_rank():
    def body(rank):
        os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
        connect()
        group = dist.new_group(timeout=seconds(8))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), process_group=group)
        for _ in range(4 - rank):
            model(ones(1, 2)).sum().backward()
            torch.cuda.synchronize()
        load_the_data()

    outcomes = job(body, gpu="nccl", grace=0)
    assert outcomes[0].ending == "died", outcomes
    assert has(said(outcomes), "rank 0 waits for rank 1 in all_reduce", "in backward", "load_the_data"), outcomes


def test_a_blocking_wait_that_times_out_carries_the_report():
    def body(rank):
        os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
        connect()
        group = dist.new_group(timeout=seconds(8))
        connect(group)
        load_the_data() if rank else dist.all_reduce(ones(1), group=group, async_op=True).wait()

    outcomes = refused(
        body, "timed out", "rank 0 waits for rank 1", "load_the_data", gpu="nccl", absent=[1], deadline=30
    )
    assert "#1" not in outcomes[0].value, outcomes


def test_a_deadlock_of_receives():
    def body(rank):
        for sender in (0, 1):  # NCCL connects each direction at its first use
            (dist.send if rank == sender else dist.recv)(ones(1), 1 - rank)
        dist.recv(ones(1), 1 - rank)
        load_the_data(8)
        os._exit(0)

    outcomes = job(body, gpu="nccl", env={"STALL_SECONDS": "5"}, grace=0)
    facts = [f"rank {rank} waits for rank {1 - rank} in recv" for rank in (0, 1)]
    assert has(said(outcomes), *facts, "deadlock"), outcomes


def test_a_batch_waits_only_for_the_peer_that_is_absent():
    def swap_with(peers):
        operations = [dist.P2POp(move, ones(1), peer) for peer in peers for move in (dist.isend, dist.irecv)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        torch.cuda.synchronize()

    def body(rank):
        connect()
        for pause in (0, 9):
            load_the_data(pause * (rank == 2))
            swap_with([0] if rank else [1, 2])
        load_the_data(pause * (rank == 1))

    outcomes = job(body, world=3, gpu="nccl", env={"STALL_SECONDS": "5"})
    assert values(outcomes)
    stall = next(each for each in said(outcomes) if "batch_isend_irecv" in each)
    assert has(stall, "rank 0 waits for rank 2 in batch_isend_irecv #2 from rank 2", r"rank 2 \(.+\) is absent"), stall
    assert not has(stall, r"rank 1 \(|all_reduce"), stall


def test_a_frozen_rank_is_named():
    def body(rank):
        connect()
        if rank:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.all_reduce(ones(1))
        load_the_data(11)
        os._exit(0)

    outcomes = job(body, gpu="nccl", env={"STALL_SECONDS": "5"}, grace=0)
    assert has(said(outcomes), "rank 0 waits for rank 1", r"rank 1 \(.+\) did not answer"), outcomes


def test_a_report_does_not_spoil_a_graph_capture():
    """CUDA forbids other threads to query events during a capture."""

    def body(rank):
        connect()
        tensor, graph = ones(1), torch.cuda.CUDAGraph()
        tensor += 0
        torch.cuda.synchronize()
        load_the_data(9 * rank)
        work = dist.all_reduce(ones(1), async_op=True)
        if rank == 0:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                tensor += 1
                load_the_data(7)
                graph.capture_end()
            graph.replay()
        work.wait()
        return tensor.item()

    outcomes = job(body, gpu="nccl", env={"STALL_SECONDS": "5"})
    assert values(outcomes) == [2, 1]
    assert has(said(outcomes), "rank 0 waits for rank 1"), outcomes
