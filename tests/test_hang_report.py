import time

import pytest
import torch
import torch.distributed as dist
from jobs import error_of, has, job, quiet, refused, said, seconds, since, values

from pghardening.peers import ledger, report, session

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
    assert has(stall, "ranks 0, 1 wait for ranks 2, 3 in all_reduce #1", "ranks 2, 3 are absent", "in load_the_data")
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

    refused(body, "rank 0 waits for rank 1", "rank 1 is absent", "load_the_data", "Timed out", grace=0, env=ALONE)


def test_a_deadlock_shows_who_waits_for_whom():
    def body(rank):
        dist.recv(torch.ones(1), (rank + 1) % 3, hasty_group())

    facts = (f"rank {rank} waits for rank {(rank + 1) % 3} in recv" for rank in range(3))
    refused(body, *facts, "deadlock", world=3, everywhere=True, tcp=True)


def test_the_stores_host_stays_until_a_slow_rank_has_the_report():
    def body(rank):
        group, post = hasty_group(), session.current.post
        collect, inquire = post._collect, post.inquire
        if rank == 2:
            post._collect = lambda rang: time.sleep(0.4) or collect(rang)
        if rank != 1:  # so that rank 1 leads
            post.inquire = lambda *arguments: time.sleep(0.2) or inquire(*arguments)
        dist.recv(torch.ones(1), (rank + 1) % 3, group)

    refused(body, "deadlock", world=3, everywhere=True, tcp=True)


def test_a_rank_that_has_finished_is_not_called_dead():
    def body(rank):
        group = hasty_group()
        if rank:
            dist.destroy_process_group()
            load_the_data()
        dist.barrier(group)

    refused(body, "rank 1 has called destroy_process_group", grace=0, tcp=True)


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
        "from DDP",
        "load_the_data",
        env={"STALL_SECONDS": "0.7"},
        grace=0,
    )
    assert has(said(outcomes)[0], "has waited", "from DDP", "load_the_data")


def test_an_idle_group_does_not_turn_another_groups_short_wait_into_a_stall():
    def body(rank):
        idle = dist.new_group()
        # These finish out of order, after which the group's counters look as if one were pending.
        for work in [dist.all_reduce(torch.ones(size), group=idle, async_op=True) for size in (10**7, 1)]:
            work.wait()
        for _ in range(15):
            load_the_data(0.2 * rank)
            dist.barrier()

    assert quiet(body, env={"STALL_SECONDS": "2"}) == [None, None]


@since(2, 13)
def test_a_pending_operation_is_reported_though_no_thread_waits():
    """As on NCCL, where calls return at once. Gloo's recorder stands in for NCCL's."""

    def body(rank):
        load_the_data(3 * rank)
        work = dist.all_reduce(torch.ones(7), async_op=True)
        load_the_data(3 - 3 * rank)
        work.wait()
        assert not ledger.waits()
        return [each.name for each in session.current.ledger.operations("gloo")]

    outcomes = job(body, env={"STALL_SECONDS": "1"})
    assert values(outcomes) == [["all_reduce"]] * 2
    assert has(said(outcomes)[0], r"rank 0 waits for rank 1 in all_reduce #1 .*float32\[7\]")


@since(2, 13)
def test_what_the_recorder_leaves_open_is_no_stall():
    """In torch 2.16 it lists a rejected call as pending for ever, and a message until it is waited for."""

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
def test_recorded_operations_have_the_positions_of_their_calls():
    def body(rank):
        one = torch.ones(1)
        dist.broadcast(one, 0)
        dist.reduce_scatter(one, [torch.ones(1), torch.ones(1)])
        (dist.recv if rank else dist.send)(one, 1 - rank)
        dist.barrier()
        return {each.name: each.launch for each in session.current.ledger.operations("gloo")}

    for launches in quiet(body):
        assert (launches["broadcast"], launches["barrier"]) == (1, 5)


def test_a_report_on_ten_thousand_ranks_fits_a_screen():
    world = 10_000

    def snapshot(rank):
        wait = {
            "channel": f"c{rank % 50}",
            "position": 1,
            "label": "of a group",
            "call": "barrier",
            "text": "",
        }
        wait.update(site=f"train.py:{rank}", note="", members=[[0, world, 1]])
        stack = [f"train.py:{rank} in step"] * 6
        return {"waits": [wait] if rank % 3 else [], "positions": {}, "stack": stack, "notes": []}

    lines = report.lay_out(
        {rank: snapshot(rank) for rank in range(5, world)}, {rank: {} for rank in range(world)}, world
    )
    assert len(lines) <= 32
    assert max(map(len, lines)) < 220
    assert lines[-1] == "  ranks 0-4 did not answer: dead or frozen"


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

    refused(body, "timed out on rank 0", "rank 0 waits for rank 1", "load_the_data", grace=0)


def test_a_rank_that_catches_a_mismatch_and_lives_on():
    def body(rank):
        group = dist.new_group(timeout=seconds(4))
        for _ in range(3):
            dist.all_reduce(torch.ones(1), group=group)
        if rank == 0:
            time.sleep(0.3)  # so that its peer has launched
            error_of(dist.all_reduce, torch.ones(2), group=group)
            load_the_data()
        try:
            dist.all_reduce(torch.ones(1), group=group)
        finally:
            time.sleep(0.5)

    outcomes = refused(body, "their sizes differ", env={"STALL_SECONDS": "1.5"}, grace=0)
    assert has(outcomes[1].log, "rank 0 is absent", "it was stopped, because ranks disagree"), outcomes
    assert "completed" not in outcomes[1].log
