"""Hangs on real Gloo ranks. test_protocol.py has the times after which they are reported."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from jobs import (
    after,
    after_absent,
    error_of,
    has,
    hasty_group,
    is_logged,
    job,
    leave_once,
    let_launch_first,
    load_the_data,
    quiet,
    refused,
    said,
    seconds,
    signal,
    since,
    stalls_after,
    until,
    until_published,
    values,
)
from torch.nn.parallel import DistributedDataParallel as DDP

from pghardening.peers import session

pytestmark = since(2, 4)
ALONE = {"RANK_AGREEMENT": "off"}


@pytest.mark.parametrize("tcp", [False, True])
def test_a_stall_is_logged_once_and_so_is_its_end(tcp):
    def body(rank):
        if rank >= 2:
            load_the_data(until_logged="has waited")
            return dist.all_reduce(torch.ones(1))
        after_absent(2, 3)
        if rank:
            signal("waiting")
            return dist.all_reduce(torch.ones(1))
        after("waiting")
        with stalls_after(2):
            return dist.all_reduce(torch.ones(1))

    outcomes = job(body, world=4, tcp=tcp)
    assert values(outcomes)
    stall, end = said(outcomes)
    assert has(
        stall, "ranks 0, 1 wait for ranks 2, 3 in all_reduce #1", r"ranks 2, 3 \(.+\) are absent", "in load_the_data"
    )
    assert has(end, "all_reduce #1 .* completed")


WAITS = {
    "sync": lambda group: dist.all_reduce(torch.ones(1), group=group),
    "async": lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(),
    "recv": lambda group: dist.irecv(torch.ones(1), 1, group).wait(seconds(1.5)),
    "any source": lambda group: dist.irecv(torch.ones(1), group=group).wait(seconds(1.5)),
    "objects": lambda group: dist.all_gather_object([None] * 2, 1, group),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_timeout_carries_the_report(name):
    def body(rank):
        group, hasten = hasty_group()
        if rank:
            load_the_data()
        after_absent(1)
        hasten()
        WAITS[name](group)

    facts = (
        "rank 0 waits for rank 1",
        r"rank 1 \(.+\) is absent",
        "load_the_data",
        "Timed out",
        "pghardening inspect 127",
    )
    refused(body, *facts, absent=[1], env=ALONE)


def test_a_deadlock_shows_who_waits_for_whom():
    def body(rank):
        leave_once(lambda: is_logged("Turn off"))
        receiving = threading.Thread(target=dist.recv, args=(torch.ones(1), (rank + 1) % 3))
        receiving.start()
        until(lambda: session.current.machine.calls.blocked)
        signal(f"waiting{rank}")
        for each in range(3):
            after(f"waiting{each}")
        with stalls_after(1.5):
            receiving.join()

    facts = (f"rank {rank} waits for rank {(rank + 1) % 3} in recv" for rank in range(3))
    assert has(said(job(body, world=3, grace=0)), *facts, "deadlock")


def test_ranks_that_are_busy_elsewhere_are_in_no_circle():
    def evaluate(group):
        while True:
            dist.all_reduce(torch.ones(1), group=group)
            signal("evaluating")
            time.sleep(0.01)

    def body(rank):
        pair, (group, hasten) = dist.new_group([1, 2]), hasty_group()
        if rank:
            evaluate(pair)
        after("evaluating")
        hasten()
        dist.barrier(group)

    outcomes = refused(body, r"ranks? 1.* busy with other calls", "in evaluate", world=3, absent=[1, 2])
    assert "deadlock" not in outcomes[0].value


@since(2, 6)
@pytest.mark.parametrize("made_by", ["mesh", pytest.param("split", marks=since(2, 13))])
def test_a_stall_in_a_group_that_new_group_did_not_return(made_by):
    fact = "rank 3 waits for rank 2 in all_reduce #1 of group"

    def body(rank):
        from torch.distributed.device_mesh import init_device_mesh

        if made_by == "mesh":
            group = init_device_mesh("cpu", (2, 2)).get_group(1)
        else:
            dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
            group = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        load_the_data(until_logged=fact) if rank == 2 else after_absent(2)
        torch.distributed._functional_collectives.all_reduce(torch.ones(1), "sum", group).sum()

    outcomes = job(body, world=4, env={"STALL_SECONDS": "1"})
    if "support splitting" in str(outcomes[0].value):
        pytest.skip("this release splits no group without an accelerator")
    assert values(outcomes) and has(said(outcomes), fact)


def test_a_rank_that_has_finished_is_not_called_dead():
    def body(rank):
        group, hasten = hasty_group()
        if rank:
            dist.destroy_process_group()
            signal("finished")
            after("never")
        after("finished")
        hasten()
        dist.barrier(group)

    refused(body, r"rank 1 \(.+\) has called destroy_process_group", absent=[1])


def test_uneven_batches_under_ddp():
    def body(rank):
        model = DDP(torch.nn.Linear(2, 1))
        for step in range(4):
            if step == 3 and rank:
                load_the_data(until_logged="in backward")
            with stalls_after(1 if step == 3 else 60):
                model(torch.ones(1, 2)).sum().backward()

    assert has(said(job(body))[0], "has waited", "rank 0 waits for rank 1 in all_reduce", "in backward", "load_the")


def test_a_pending_operation_is_reported_though_no_thread_waits():
    def body(rank):
        if rank:
            load_the_data(until_logged="has waited")
        after_absent(1)
        work = dist.all_reduce(torch.ones(7), async_op=True)
        with stalls_after(1):
            until(lambda: is_logged("has waited"))
        work.wait()

    outcomes = job(body)
    assert values(outcomes) == [None] * 2
    assert has(said(outcomes)[0], r"rank 0 waits for rank 1 in all_reduce #1 .*float32\[7\]")


def test_an_idle_group_a_rejected_call_and_an_open_receive_are_no_stall():
    def body(rank):
        idle, other, received = dist.new_group(), dist.new_group(), torch.zeros(1)
        for work in [dist.all_reduce(torch.ones(size), group=idle, async_op=True) for size in (10**6, 1)]:
            work.wait()
        with pytest.raises(RuntimeError, match="invalid tensor size"):
            dist.all_gather([torch.zeros(2), torch.zeros(2)], torch.ones(1), other)
        dist.barrier()
        work = dist.irecv(received, 1 - rank)
        until_published()
        with stalls_after(0.5):
            time.sleep(1.5)
        dist.send(torch.ones(1), 1 - rank)
        work.wait()
        return received.item()

    assert quiet(body) == [1, 1]


@pytest.mark.parametrize("moment", ["construction", "forward", "backward"])
def test_a_timeout_in_ddp_is_explained(moment):
    def body(rank):
        def part():
            load_the_data() if rank else after_absent(1)
            hasten()

        group, hasten = hasty_group()
        if moment == "construction":
            part()
        model = DDP(torch.nn.BatchNorm1d(2) if moment == "forward" else torch.nn.Linear(2, 1), process_group=group)
        for step in range(4):
            if step == 3:
                part()
            model(torch.ones(2, 2)).sum().backward()

    refused(body, "timed out on rank 0", "rank 0 waits for rank 1", "load_the_data", absent=[1])


def test_a_rank_that_catches_a_mismatch_and_lives_on():
    def body(rank):
        let_launch_first(1)
        if rank == 0:
            error_of(dist.all_reduce, torch.ones(2))
            load_the_data(until_logged="has waited")
            return
        work = dist.all_reduce(torch.ones(1), async_op=True)
        after_absent(0)
        with stalls_after(1):
            work.wait()

    outcomes = job(lambda rank: (body(rank), rank or dist.destroy_process_group()))
    assert has(outcomes[1].log, r"rank 0 \(.+\) is absent", "it was stopped, because ranks disagree"), outcomes
    assert has(outcomes[1].value, "their sizes differ") and "completed" not in outcomes[1].log
