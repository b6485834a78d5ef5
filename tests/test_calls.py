"""The patches for mistakes that one rank can see. test_lifecycle.py shows each fault without its patch."""

import multiprocessing
import os
import time
import weakref
from functools import partial

import numpy
import pytest
import torch
import torch.distributed as dist
from jobs import HINTS, error_of, has, job, pair, quiet, record, repaired, said, seconds, since, values

from pghardening.core.upstream import torch_release
from pghardening.patches.collectives import p2p_handles
from pghardening.peers import session


def test_strided_parameters_and_inference_tensors():
    def body(rank):
        parameter, gathered = torch.nn.Parameter(torch.ones(2, 2)), torch.nn.Parameter(torch.zeros(2, 2))
        dist.all_reduce(parameter[:, 0])
        dist.all_gather(list(gathered.unbind(1)), torch.full((2,), rank + 1.0))
        with torch.inference_mode():
            frozen, columns = torch.ones(2, 2), torch.zeros(2, 2)
            work = dist.all_reduce(frozen[:, 1], async_op=True)
            dist.all_gather(list(columns.unbind(1)), torch.full((2,), rank + 1.0))
        work.wait()
        return parameter.tolist(), parameter._version, gathered.tolist(), frozen.tolist(), columns.tolist()

    assert repaired("strided_views", body) == [([[2, 1]] * 2, 0, [[1, 2]] * 2, [[1, 2]] * 2, [[1, 2]] * 2)] * 2


def test_a_strided_async_call_is_ready_however_its_end_is_seen():
    def body(rank):
        matrices = [torch.ones(2, 2) for _ in range(3)]
        views = [matrix[:, 0] for matrix in matrices]
        work = dist.all_reduce(views[0], async_op=True)
        assert isinstance(work, torch._C._distributed_c10d.Work)
        assert work.get_future().wait()[0] is views[0]
        work = dist.all_reduce(views[1], async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        dist.all_reduce(views[2], async_op=True)
        dist.barrier()
        return [matrix.tolist() for matrix in matrices]

    assert repaired("strided_views", body) == [[[[2, 1]] * 2] * 3] * 2


def test_what_gloo_gets_right_is_not_copied():
    def body(rank):
        transposed, columns = torch.arange(6.0).view(2, 3).t(), torch.zeros(2, 2)
        dist.all_reduce(transposed)
        dist.all_gather(list(columns.unbind(1)), torch.ones(2, 2)[:, 0])
        return transposed.tolist(), record("strided_views").fired

    assert quiet(body, bare=(1,)) == [([[0, 6], [2, 8], [4, 10]], 0)] * 2


def test_an_expanded_source_is_broadcast():
    def body(rank):
        tensor = torch.zeros(3) if rank else torch.ones(1).expand(3)
        dist.broadcast(tensor, 0)
        return tensor.tolist()

    assert repaired("strided_views", body) == [[1, 1, 1]] * 2


def test_overlapping_outputs_are_refused():
    def body(rank):
        flat, one, matrix = torch.zeros(8), torch.ones(2), torch.zeros(2, 4)
        dist.all_gather(pair(2), one)  # so that the next call looks known
        assert has(
            error_of(dist.all_gather, [flat[:2]] * 2, one),
            r"tensor_list\[0\]",
            r"tensor_list\[1\]",
            "overlap",
        )
        assert has(error_of(dist.all_gather, [flat[1:3], flat[:2]], one), "overlap")
        assert has(error_of(dist.all_gather, [matrix[:, :2], matrix[:, 1:3]], torch.ones(2, 2)), "overlap")
        assert has(error_of(dist.gather, one, [one, one], rank), "overlap")
        assert has(error_of(dist.all_to_all_single, flat[2:6], flat[:4]), "`output` and `input` overlap")
        assert has(error_of(dist.all_reduce, flat.unfold(0, 3, 1)), "share memory")
        assert has(error_of(dist.irecv, torch.ones(1).expand(9), 1 - rank), "expand")

    quiet(body)


def test_legal_sharing_passes():
    def body(rank):
        flat, one, received, halves = (
            torch.full((4,), float(rank)),
            torch.ones(1),
            torch.zeros(1),
            torch.arange(4.0),
        )
        dist.all_gather(list(flat.chunk(2)), flat.chunk(2)[rank])
        if torch_release() >= (2, 4):  # old releases divide by zero
            dist.all_gather([torch.zeros(0)] * 2, torch.zeros(0))
        dist.scatter(received, None if rank else [one, one], 0)
        dist.all_to_all_single(halves[2:], halves[:2])
        own = [0, 1] if rank else [1, 0]
        dist.all_to_all_single(one, one, own, own)
        return flat.tolist(), received.item(), halves.tolist()

    assert quiet(body) == [([0, 0, 1, 1], 1, [0, 1, 0, 0]), ([0, 0, 1, 1], 1, [0, 1, 1, 1])]


def test_spare_slots_may_share_a_scratch_tensor():
    def body(rank):
        wanted, scratch, mine = torch.zeros(2), torch.zeros(2), torch.full((2,), rank + 1.0)
        dist.all_gather([wanted, scratch, scratch], scratch if rank else mine)
        assert has(error_of(dist.all_gather, [scratch] * 3, mine), "overlap")
        flat = torch.zeros(3)
        assert has(error_of(dist.all_gather, [flat[:2], flat[1:], flat[1:]], mine), "overlap")
        return wanted.tolist()

    assert quiet(body, world=3) == [[1, 1]] * 3


def test_bad_splits_are_named():
    def body(rank):
        def exchange(expected, sent, rows=4):
            return dist.all_to_all_single(torch.zeros(rows, 2), torch.ones(rows, 2), expected, sent)

        exchange([2, 2], [2, 2])
        exchange(torch.tensor([2, 2]).tolist(), None)
        assert has(error_of(exchange, [2, 2], [2, 3]), r"input_split_sizes=\[2, 3\] adds up to 5", "4 rows")
        assert has(error_of(exchange, [4], [2, 2]), "output_split_sizes", "1 size,", "2 ranks")
        assert has(error_of(exchange, [5, -1], [5, -1]), "negative size, -1")
        assert has(error_of(exchange, None, None, 3), "3 rows", "multiple of 2")
        assert has(error_of(exchange, [1, 3], [2, 2]), "sends itself 4 elements")
        assert has(error_of(dist.all_gather, pair(1)[:1], torch.ones(1)), "`tensor_list` holds 1 tensor", "2 ranks")

    quiet(body)


@pytest.mark.skipif(torch_release() >= (2, 14), reason="upstream refuses it")
def test_one_flat_row_on_one_side_only_warns():
    def body(rank):
        output = torch.zeros(1, 4)
        dist.all_to_all_single(output, torch.full((2, 2), float(rank)))
        return output.tolist()

    outcomes = job(body, env=HINTS)
    assert values(outcomes) == quiet(body) == [[[0, 0, 1, 1]]] * 2
    assert has(said(outcomes), "split_sizes", "1 row of `output`"), outcomes


def test_bad_peers_list_the_members():
    def body(rank):
        group, one = dist.new_group([1, 2]), torch.ones(1)
        assert has(error_of(dist.isend, one, 3), "isend", "dst=3", "ranks 0, 1, 2")
        assert has(error_of(dist.recv, one, src=-1), "src=-1")
        assert has(error_of(dist.isend, one, rank), "itself")
        assert has(error_of(dist.broadcast_object_list, [1], 7), "broadcast_object_list", "src=7")
        assert has(
            error_of(lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, one, 5)])),
            "batch_isend_irecv",
            "dst=5",
        )
        if rank:
            error = error_of(dist.broadcast, one, 0, group)
            assert has(error, "ranks 1, 2", "is a global rank", "pass src=1")
            assert isinstance(error, ValueError)
            assert has(
                error_of(lambda: dist.batch_isend_irecv([dist.P2POp(dist.isend, one, 0, group)])),
                "ranks 1, 2",
            )
            dist.reduce(one, 2, group=group)
        return one.item() if rank == 2 else None

    assert quiet(body, world=3) == [None, None, 2]


@since(2, 6)
def test_group_ranks():
    def body(rank):
        group, value = dist.new_group([1, 2]), torch.tensor([rank])
        if rank:
            assert has(error_of(dist.broadcast, value, group=group, group_src=2), "group_src=2", "0 to 1")
            dist.broadcast(value, group=group, group_src=1)
        return value.item()

    assert quiet(body, world=3) == [0, 2, 2]


def test_reductions_that_gloo_lacks_are_named():
    def body(rank):
        short = torch.ones(2, dtype=torch.int16)
        error = error_of(dist.all_reduce, short)
        assert has(error, "all_reduce", "gloo", "int16")
        assert "Invalid scalar type" in str(error.__cause__)
        assert has(error_of(dist.reduce(short, 0, async_op=True).wait), "gloo", "int16")
        assert has(error_of(dist.all_reduce, torch.ones(2), dist.ReduceOp.BAND), "float32", "BAND")
        dist.all_reduce(torch.ones(1))  # Gloo's barrier would raise the error of any work that its thread still holds
        dist.destroy_process_group()

    quiet(body)


@since(2, 4)
def test_every_bit_of_a_moved_dtype_arrives():
    def body(rank):
        every = torch.arange(-(2**15), 2**15).to(torch.int16)
        columns = torch.zeros(2**16, 2, dtype=torch.int16)
        dist.all_gather(list(columns.unbind(1)), every)
        small = torch.tensor(rank + 1.0).to(torch.float8_e4m3fn)
        dist.broadcast(small, 1)
        return torch.equal(columns[:, 1], every), small.float().item()

    assert quiet(body) == [(True, 2)] * 2


@since(2, 4)
def test_stacked_and_plain_forms():
    def body(rank):
        stacked, scalars, plain = torch.zeros(2, 1, 2), torch.zeros(2), torch.zeros(4)
        dist.all_gather_into_tensor(stacked, torch.full((1, 2), float(rank)), async_op=True).wait()
        dist.all_gather_into_tensor(scalars, torch.tensor(float(rank)))
        dist.all_gather_into_tensor(plain, torch.full((2,), float(rank)))
        assert has(error_of(dist.all_gather_into_tensor, torch.zeros(3), torch.ones(2)), "4 elements")
        return stacked.tolist(), scalars.tolist(), plain.tolist(), record("stacked_form").fired

    assert quiet(body) == [([[[0, 0]], [[1, 1]]], [0, 1], [0, 0, 1, 1], 2)] * 2


class Reducing(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return dist.all_reduce(torch.ones(1))


def test_a_dataloader_worker_raises_and_the_rank_goes_on():
    def body(rank):
        dist.all_reduce(torch.ones(1))
        with pytest.raises(RuntimeError, match=r"all_reduce .* forked child"):
            list(torch.utils.data.DataLoader(Reducing(), num_workers=1))
        return [each.item() for each in torch.utils.data.DataLoader([1, 2], num_workers=1)]

    # The failed loader's worker may still be alive at the end, and it has the descriptors of a TCPStore's server.
    assert quiet(body, tcp=False) == [[1, 2]] * 2


def test_a_forked_child_may_make_its_own_group():
    def child():
        dist.init_process_group("gloo", f"file://{os.getcwd()}/own", world_size=1, rank=0)
        dist.all_reduce(torch.ones(1))

    def body(rank):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(20)
        return process.exitcode

    assert quiet(body, world=1, init=False) == [0]


def test_dropped_handles_and_second_waits():
    def body(rank):
        received = [torch.zeros(1) for _ in range(100)]
        for number, tensor in enumerate(received):
            if rank == 0:
                dist.isend(torch.tensor([float(number)]), 1)
            else:
                time.sleep(0.2 * (number == 0))
                work = dist.irecv(tensor, 0)
                assert work.wait()
                assert work.wait()
        ops = [dist.P2POp(dist.isend, torch.ones(1), 1 - rank), dist.P2POp(dist.irecv, received[0], 1 - rank)]
        for work in dist.batch_isend_irecv(ops) * 2:
            work.wait()
        return sum(received).item()

    assert quiet(body) == [1, 4951]


def test_unpatched_a_second_wait_times_out():
    def body(rank):
        work = (dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank)
        work.wait()
        work.wait(seconds(1))

    assert any("Timed out" in str(outcome.value) for outcome in job(body, mode="off"))


def test_kept_handles_are_bounded():
    def body(rank):
        p2p_handles.MOST_HANDLES, alive = 4, weakref.WeakSet()
        for _ in range(20):
            dist.recv(torch.ones(1), 0) if rank else alive.add(dist.isend(torch.ones(1), 1))
            dist.barrier()
        return len(alive)

    assert quiet(body) == [4, 0]


def test_isend_taken_before_enabling_still_batches():
    def body(rank):
        import pghardening

        ops = [
            dist.P2POp(dist.isend, torch.ones(1), 1 - rank),
            dist.P2POp(dist.irecv, torch.zeros(1), 1 - rank),
        ]
        pghardening.enable()
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return ops[1].tensor.item()

    assert quiet(body, bare=(0, 1), is_enabled_late=True) == [1, 1]


@since(2, 4)
def test_coalesced_calls_fake_tensors_and_destroyed_groups():
    def body(rank):
        from torch._subclasses import FakeTensorMode

        matrix, group = torch.ones(2, 2), dist.new_group()
        with dist.distributed_c10d._coalescing_manager(group):
            dist.all_reduce(matrix[:, 0], group=group)
        if rank and torch_release() >= (2, 13):
            with FakeTensorMode():
                dist.all_reduce(torch.ones(5), group=group)
        dist.all_reduce(torch.ones(1), group=group)
        reference = weakref.ref(group)
        dist.destroy_process_group(group)
        del group
        return matrix.tolist(), reference()

    assert quiet(body) == [([[2, 1]] * 2, None)] * 2


@since(2, 13)
def test_splits_of_any_kind_that_upstream_takes():
    def body(rank):
        results, sizes = [], [[1, 3], [3, 1]][rank]
        for kind in (
            partial(map, int),
            lambda each: list(torch.tensor(each)),
            numpy.array,
            lambda each: list(map(numpy.array, each)),
        ):
            output = torch.zeros(4)
            dist.all_to_all_single(output, torch.arange(4.0) + 10 * rank, kind(sizes), kind(sizes))
            results.append(output.tolist())
        return results

    assert quiet(body) == [[[0, 10, 11, 12]] * 4, [[1, 2, 3, 13]] * 4]


@since(2, 4)
def test_splits_are_read_at_the_call_and_not_later():
    def body(rank):
        counts = torch.tensor([2, 2])
        dist.all_to_all_single(torch.zeros(4), torch.zeros(4), list(counts), list(counts), async_op=True).wait()
        counts.fill_(7)
        return session.current.machine.calls.last.record(0).sent

    assert quiet(body) == [[2, 2]] * 2


@pytest.mark.skipif(torch_release() >= (2, 0), reason="later releases refuse to trace a collective")
def test_a_jit_trace_is_left_alone():
    def step(tensor):
        dist.all_reduce(tensor)
        return tensor + 1

    outcomes = job(lambda rank: torch.jit.trace(step, torch.ones(2), check_trace=False) and None)
    assert values(outcomes) == [None, None]
    assert not any(outcome.log for outcome in outcomes), outcomes
