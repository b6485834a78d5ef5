import time

import pytest
import torch
import torch.distributed as dist
from jobs import error_of, has, job, quiet, refused, said, seconds, since, until, values

from pghardening.ranks import session

ALONE = {"RANK_AGREEMENT": "off"}


def load_the_data(duration=30):
    time.sleep(duration)


def hasty_group():
    dist.barrier()
    return dist.new_group(timeout=seconds(2))


@pytest.mark.parametrize("tcp", [False, True])
def test_a_stall_is_logged_once_and_so_is_its_end(tcp):
    def body(rank):
        if rank >= 2:
            load_the_data(4)
        dist.all_reduce(torch.ones(1))

    outcomes = job(body, world=4, env={"STALL_SECONDS": "1.5"}, tcp=tcp)
    assert values(outcomes)
    stall, end = said(outcomes)
    assert has(
        stall, "ranks 0, 1 wait for ranks 2, 3 in all_reduce #1", r"ranks 2, 3 \(.+\) are absent", "in load_the_data"
    )
    assert has(end, "all_reduce #1 .* completed")


def test_short_waits_say_nothing():
    def body(rank):
        for _ in range(15):
            load_the_data(0.2 * rank)
            dist.barrier()

    assert quiet(body, env={"STALL_SECONDS": "2"}) == [None, None]


WAITS = {
    "sync": lambda group: dist.all_reduce(torch.ones(1), group=group),
    "async": lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(),
    "recv": lambda group: dist.recv(torch.ones(1), 1, group),
    "any source": lambda group: dist.recv(torch.ones(1), group=group),
    "objects": lambda group: dist.all_gather_object([None] * 2, 1, group),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_timeout_carries_the_report(name):
    def body(rank):
        group = hasty_group()
        load_the_data() if rank else WAITS[name](group)

    refused(
        body, "rank 0 waits for rank 1", r"rank 1 \(.+\) is absent", "load_the_data", "Timed out", absent=[1], env=ALONE
    )


def test_a_deadlock_shows_who_waits_for_whom():
    def body(rank):
        dist.recv(torch.ones(1), (rank + 1) % 3, hasty_group())

    facts = (f"rank {rank} waits for rank {(rank + 1) % 3} in recv" for rank in range(3))
    refused(body, *facts, "deadlock", world=3, everywhere=True)


def test_ranks_that_are_busy_elsewhere_are_in_no_circle():
    def evaluate(group):
        while True:
            dist.all_reduce(torch.ones(1 << 20), group=group)

    def body(rank):
        pair, group = dist.new_group([1, 2]), hasty_group()
        evaluate(pair) if rank else dist.barrier(group)

    outcomes = refused(body, r"ranks? 1.* busy with other calls", "in evaluate", world=3, absent=[1, 2])
    assert "deadlock" not in outcomes[0].value


@since(2, 13)
@pytest.mark.parametrize("made_by", ["mesh", "split"])
def test_a_stall_in_a_group_that_new_group_did_not_return(made_by):
    def body(rank):
        from torch.distributed.device_mesh import init_device_mesh

        if made_by == "mesh":
            group = init_device_mesh("cpu", (2, 2)).get_group(1)
        else:
            dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
            group = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        load_the_data(2.5 * (rank == 2))
        torch.distributed._functional_collectives.all_reduce(torch.ones(1), "sum", group).sum()

    outcomes = job(body, world=4, env={"STALL_SECONDS": "1"})
    if "support splitting" in str(outcomes[0].value):
        pytest.skip("this release splits no group without an accelerator")
    assert values(outcomes)
    assert has(said(outcomes)[0], "rank 3 waits for rank 2 in all_reduce #1 of group")


def test_a_rank_that_has_finished_is_not_called_dead():
    def body(rank):
        group = hasty_group()
        if rank:
            dist.destroy_process_group()
            load_the_data()
        dist.barrier(group)

    refused(body, r"rank 1 \(.+\) has called destroy_process_group", absent=[1])


@since(2, 13)
def test_uneven_batches_under_ddp():
    def body(rank):
        group = hasty_group()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
        for _ in range(4 - rank):
            model(torch.ones(1, 2)).sum().backward()
        load_the_data()

    outcomes = refused(
        body,
        "rank 0 waits for rank 1 in all_reduce",
        "in backward",
        "load_the_data",
        env={"STALL_SECONDS": "0.7"},
        absent=[1],
    )
    assert has(said(outcomes)[0], "has waited", "in backward", "load_the_data")


def test_an_idle_group_does_not_turn_another_groups_short_wait_into_a_stall():
    def body(rank):
        idle = dist.new_group()
        for work in [dist.all_reduce(torch.ones(size), group=idle, async_op=True) for size in (10**7, 1)]:
            work.wait()
        for _ in range(15):
            load_the_data(0.2 * rank)
            dist.barrier()

    assert quiet(body, env={"STALL_SECONDS": "2"}) == [None, None]


@since(2, 13)
def test_a_pending_operation_is_reported_though_no_thread_waits():
    def body(rank):
        load_the_data(3 * rank)
        work = dist.all_reduce(torch.ones(7), async_op=True)
        load_the_data(3 - 3 * rank)
        work.wait()

    outcomes = job(body, env={"STALL_SECONDS": "1"})
    assert values(outcomes) == [None] * 2
    assert has(said(outcomes)[0], r"rank 0 waits for rank 1 in all_reduce #1 .*float32\[7\]")


@since(2, 13)
def test_a_rejected_call_and_an_open_receive_are_no_stall():
    def body(rank):
        other, received = dist.new_group(), torch.zeros(1)
        with pytest.raises(RuntimeError, match="invalid tensor size"):
            dist.all_gather([torch.zeros(2), torch.zeros(2)], torch.ones(1), other)
        work = dist.irecv(received, 1 - rank)
        load_the_data(2)
        dist.send(torch.ones(1), 1 - rank)
        work.wait()
        return received.item()

    assert quiet(body, env={"STALL_SECONDS": "0.8"}) == [1, 1]


@since(2, 13)
@pytest.mark.parametrize("moment", ["construction", "forward"])
def test_a_timeout_elsewhere_in_ddp_is_explained(moment):
    def body(rank):
        group = hasty_group()
        load_the_data(30 * (rank and moment == "construction"))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2), process_group=group)
        for _ in range(4 - rank):
            model(torch.ones(2, 2)).sum().backward()
        load_the_data()

    refused(body, "timed out on rank 0", "rank 0 waits for rank 1", "load_the_data", absent=[1])


def test_a_rank_that_catches_a_mismatch_and_lives_on():
    def body(rank):
        group = dist.new_group(timeout=seconds(4))
        for _ in range(3):
            dist.all_reduce(torch.ones(1), group=group)
        if rank == 0:
            state = session.current.state
            until(lambda: getattr(state.progress_of(state.last.channel, 1), "position", 0) == 4)
            error_of(dist.all_reduce, torch.ones(2), group=group)
            load_the_data()
        try:
            dist.all_reduce(torch.ones(1), group=group)
        finally:
            time.sleep(0.5)

    outcomes = refused(body, "their sizes differ", env={"STALL_SECONDS": "1.5"}, absent=[0])
    assert has(outcomes[1].log, r"rank 0 \(.+\) is absent", "it was stopped, because ranks disagree"), outcomes
    assert "completed" not in outcomes[1].log
