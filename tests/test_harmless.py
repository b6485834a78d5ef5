"""Correct programs of unusual kinds, which must run as they do on stock."""

import errno
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from jobs import HINTS, error_of, free_port, has, job, quiet, record, said, seconds, since, values

import pghardening

c10d = dist.distributed_c10d


@since(2, 4)
@pytest.mark.parametrize("mode", ["on", "strict"])
def test_groups_that_span_two_jobs(mode):
    """Each rank of one job sends to its twin in another, under one group name and through a store of their own."""
    ports = [free_port() for _ in range(4)]

    def body(rank):
        side, stage = divmod(rank, 2)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{ports[side]}", seconds(20), 2, stage)
        store = dist.TCPStore("127.0.0.1", ports[2 + stage], 2, side == 0)
        group, _ = c10d._new_process_group_helper(2, side, [], "gloo", store, "weights", timeout=seconds(20))
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        totals = []
        for size in (4 + stage, 9 - stage):
            tensor = torch.full((size,), 1.0 - side)
            dist.broadcast(tensor, 0, group=group)
            dist.barrier()
            totals.append(tensor.sum().item())
        return totals

    assert quiet(body, world=4, init=False, mode=mode) == [[4, 9], [5, 8]] * 2


@since(2, 14)
def test_a_group_whose_members_change_in_place():
    port = free_port()

    def body(rank):
        store, sizes = dist.TCPStore("127.0.0.1", port, 3, rank == 0), []
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3, enable_reconfigure=True)
        for era, size in enumerate((3, 2, 3)):
            if rank < size:
                store.set(f"{era}/{rank}", dist._get_reconfigure_handle())
                dist._reconfigure(era + 1, [store.get(f"{era}/{each}").decode() for each in range(size)]).wait()
                parts = [torch.zeros(1) for _ in range(size)]
                dist.all_gather(parts, torch.ones(1))
                sizes.append(sum(parts).item())
        return sizes, record("rank_agreement").state

    # The ranks of such a group don't start together, so they are not compared.
    assert quiet(body, "there was no session", world=3, init=False)[0] == ([3, 2, 3], "active")


def test_a_handler_finds_the_errno_of_an_object_that_could_not_be_pickled():
    class OnFullDisk:
        def __reduce__(self):
            raise OSError(errno.ENOSPC, "no space", "spill.bin")

    def body(rank):
        error = error_of(dist.all_gather_object, [None] * 2, OnFullDisk())
        return error.errno, error.filename

    assert quiet(body) == [(errno.ENOSPC, "spill.bin")] * 2


def test_upstreams_warnings_still_name_their_caller():
    def body(rank):
        dist.distributed_c10d.all_reduce = lambda tensor, op=None, group=None, async_op=False: warnings.warn(
            "old", stacklevel=2
        )
        pghardening.enable()
        with warnings.catch_warnings(record=True) as caught:
            dist.distributed_c10d.all_reduce(torch.ones(1))
        return [each.filename for each in caught]

    assert quiet(body, bare=(0, 1), is_enabled_late=True) == [[__file__]] * 2


@since(2, 4)
def test_one_warning_is_silenced_by_pythons_own_filters():
    def body(rank):
        warnings.filterwarnings("ignore", r"pghardening\[object_lists\]")
        dist.all_gather_object([None] * 3, rank)
        dist.broadcast(torch.ones(2 + rank), 0)

    outcomes = job(body, env=HINTS)
    assert values(outcomes)
    assert [has(each, "rank_agreement") for each in said(outcomes)] == [True]


@since(2, 4)
def test_an_error_has_at_most_two_frames_of_ours():
    def body(rank):
        dist.barrier()
        try:
            dist.all_reduce(torch.ones(1 + rank))
        except RuntimeError as error:
            frames = traceback.extract_tb(error.__traceback__)
            return sum("/pghardening/" in each.filename for each in frames)
        finally:
            dist.destroy_process_group()

    assert all(count <= 2 for count in values(job(body)))


def test_an_expanded_tensor_may_be_reduced_in_a_group_of_one():
    def body(rank):
        gradient = torch.ones(1).expand(3)
        dist.all_reduce(gradient)
        return gradient.tolist()

    assert quiet(body, world=1) == [[1, 1, 1]]
