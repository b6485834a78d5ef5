import gc
import random
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from jobs import (
    after,
    error_of,
    has,
    job,
    let_launch_first,
    pair,
    quiet,
    refused,
    said,
    seconds,
    signal,
    since,
    until,
    values,
)

from pghardening.peers import routes, session

pytestmark = since(2, 4)
ones, zeros = torch.ones, torch.zeros


def exchange(sent, expected):
    dist.all_to_all_single(zeros(sum(expected)), ones(sum(sent)), expected, sent)


MISMATCHES = {
    "size": (lambda rank: dist.all_reduce(ones(4 + 4 * rank)), r"rank 0 +float32\[4\]", r"float32\[8\]"),
    "dtype": (
        lambda rank: dist.all_reduce(ones(2, dtype=[torch.int32, torch.float32][rank])),
        "int32",
        "float32",
    ),
    "op": (lambda rank: dist.all_reduce(ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]), "SUM", "MAX"),
    "root": (lambda rank: dist.reduce(ones(1), rank), "dst=0", "dst=1"),
    "call": (lambda rank: dist.barrier() if rank else dist.all_reduce(ones(1)), "all_reduce and barrier"),
    "order": (lambda rank: dist.all_reduce(ones(3, 2).t() if rank else ones(2, 3)), "layouts", "strides"),
    "short buffer": (lambda rank: dist.broadcast(ones(4 - rank), 0), r"\[4\]", r"\[3\]"),
    "splits": (
        lambda rank: exchange([2, 2], [1, 2] if rank else [2, 2]),
        "rank 0 sends 2 elements to rank 1, which expects 1",
    ),
    "recv": (
        lambda rank: dist.recv(ones(2), 0) if rank else dist.send(ones(4), 1),
        "send and recv",
        r"\[4\]",
        r"\[2\]",
    ),
    "async": (
        lambda rank: dist.all_gather(pair(1 + rank), ones(1 + rank), async_op=True).wait(),
        r"\[1\]",
        r"\[2\]",
    ),
}


@pytest.mark.parametrize(("name", "tcp"), [*((name, True) for name in MISMATCHES), ("size", False), ("recv", False)])
def test_every_rank_shows_the_cause(name, tcp):
    body, *facts = MISMATCHES[name]
    refused(body, "rank_agreement", r"test_rank_agreement\.py:\d+", *facts, everywhere=True, tcp=tcp)


@pytest.mark.parametrize("late", [None, 0, 1])
@pytest.mark.parametrize("odd", [(1,), (1, 2)])
def test_after_the_calls_have_become_predictable(odd, late):
    def body(rank):
        for _ in range(12):
            dist.all_reduce(ones(32))
        if rank == late:
            until(lambda: session.current.machine.gate.asked_until) if rank not in odd else after("launched")
        signal("launched")
        dist.all_reduce(ones(17 if rank in odd else 32))

    refused(body, "all_reduce #13", r"\[32\]", r"\[17\]", world=3, everywhere=True, tcp=True)


def test_splits_between_two_ranks_that_agree_with_the_first():
    def body(rank):
        draw = random.Random(0)
        for step in range(10):
            rows = [[draw.randrange(1, 50) for _ in range(3)] for _ in range(3)]
            expected = [row[rank] for row in rows]
            expected[1] -= step == 9 and rank == 2
            if step == 9:
                let_launch_first(0)
            exchange(rows[rank], expected)

    refused(body, "#10 ", "rank 1 sends .* to rank 2", world=3, everywhere=True)


def test_a_subgroup_names_global_ranks_and_outsiders_learn_the_cause():
    def body(rank):
        group = dist.new_group([1, 2])
        if rank:
            dist.all_reduce(ones(rank), group=group)

    refused(body, r"group 1 \(ranks 1, 2\)", r"rank 2 +float32\[2\]", world=3, everywhere=True)


def test_a_swap_of_known_calls():
    def body(rank):
        for size in [1, 2, 1, 3] * 30 + [1, 2 + rank]:
            dist.all_reduce(ones(size))

    refused(body, "#122", everywhere=True)


@pytest.mark.parametrize("mode", ["on", "strict"])
def test_a_peer_that_is_far_ahead(mode):
    def body(rank):
        after("ahead") if rank else None
        works = [dist.all_reduce(ones(2 + (rank and call == 20)), async_op=True) for call in range(300)]
        signal("ahead")
        works[-1].wait()

    assert refused(body, "all_reduce #21", mode=mode)[1].ending == "refused"


@pytest.mark.parametrize("late", [0, 1])
def test_a_call_on_one_rank_meets_ddps_gradients(late):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        for step in range(9):
            loss = model(ones(1, 4)).sum()
            if step == 8:
                let_launch_first(1 - late)
            if step == 8 and rank == 0:
                dist.all_reduce(loss.detach())
            loss.backward()

    refused(body, r"float32\[20\].* test_rank_agreement\.py:\d+ in backward", everywhere=True)


@since(2, 13)
def test_the_groups_of_a_mesh_are_compared():
    def body(rank):
        from torch.distributed.device_mesh import init_device_mesh

        group = init_device_mesh("cpu", (2, 2)).get_group(0)
        dist.all_reduce(ones(1 + (rank == 3)), group=group)

    refused(body, r"\(ranks 1, 3\)", world=4)


def test_groups_with_different_members():
    refused(
        lambda rank: dist.new_group([[0, 1], [0, 2], [0, 2]][rank], seconds(3)), "new_group", "0, 1", "0, 2", world=3
    )


@since(2, 13)
def test_a_meta_tensor_on_one_rank_is_mentioned():
    refused(lambda rank: dist.all_reduce(ones(1, device="meta" if rank else "cpu")), "rank 1 .* meta tensor")


DOUBTS = {
    "longer buffer": lambda rank: dist.broadcast(ones(2 + rank), 0),
    "longer recv": lambda rank: dist.recv(ones(4), 0) if rank else dist.send(ones(2), 1),
    "same bytes": lambda rank: dist.broadcast(ones(2, dtype=[torch.int32, torch.float32][rank]), 0),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_what_may_be_deliberate_warns_once_a_job_and_strict_refuses_it(name):
    outcomes = job(lambda rank: [DOUBTS[name](rank) for _ in range(20)])
    assert values(outcomes)
    assert len(said(outcomes)) == 1
    refused(DOUBTS[name], "disagree", mode="strict")


def test_a_longer_buffer_that_gloo_would_pass_on_is_refused():
    refused(lambda rank: dist.broadcast(ones(4 if rank == 1 else 2), 0), "sizes differ", world=4)


def test_warn_mode_lets_it_run():
    outcomes = job(MISMATCHES["op"][0], mode="warn")
    assert values(outcomes) == [None, None]
    assert [has(each, "SUM", "MAX") for each in said(outcomes)] == [True]


def test_ranks_that_all_catch_the_error_go_on():
    def body(rank):
        for _ in range(3):
            dist.all_reduce(ones(1))
        if rank == 0:
            after("launched")
            error_of(dist.all_reduce, ones(2))
        total = ones(1)
        work = dist.all_reduce(total, async_op=True)
        signal("launched")
        work.wait()
        return total.item()

    assert quiet(body) == [2, 2]


def harmless_shapes(rank):
    dist.all_reduce(ones(1) if rank else torch.tensor(1.0))
    dist.all_reduce(ones(2, 3) if rank else ones(6))
    dist.all_reduce(ones(2, 2) if rank else ones(2, dtype=torch.complex64))


def channels_last_with_few_rows(rank):
    for rows in (0, 1):
        sent, expected = [2 if rank else 0, 2 if rank else rows, 0], [0, 0, 0]
        if rank < 2:
            expected = [rows * rank, 2, 2]
        source, target = (ones(sum(each), 3, 2, 2).to(memory_format=torch.channels_last) for each in (sent, expected))
        source += torch.arange(3.0).view(3, 1, 1)
        dist.all_to_all_single(target, source, expected, sent)
        assert all(row[:, 0, 0].tolist() == [1, 2, 3] for row in target)


def direct_messages(rank):
    """They move one rank's counter and not another's."""
    for size in range(1, 8):
        if rank == 0:
            dist.group.WORLD.send([ones(size)], 1, 0).wait()
            dist.send(ones(size + 1), 1)
        elif rank == 1:
            dist.recv(ones(size), 0)
            dist.recv(ones(size + 1), 0)
        dist.all_reduce(ones(size))


def direct_collectives(rank):
    for size in range(1, 8):
        dist.group.WORLD.allreduce([ones(size)]).wait() if rank == size % 3 else dist.all_reduce(ones(size))


def launches_on_the_backend_itself(rank):
    """They pass by the dispatcher."""
    backend = dist.group.WORLD
    backend = backend._get_backend(torch.device("cpu")) if hasattr(backend, "_get_backend") else backend
    for size in range(1, 8):
        backend.allreduce([ones(size)]).wait() if rank == 0 and size % 2 else dist.all_reduce(ones(size))


def any_source_and_monitored_barrier(rank):
    for size in range(1, 5):
        for _ in range(1 if rank else 2):
            dist.send(ones(size), 0, tag=77) if rank else dist.recv(ones(size), tag=77)
        dist.monitored_barrier()
        dist.all_reduce(ones(size))


def fallback_after_upstreams_error(rank):
    for size in range(1, 8):
        time.sleep(0.01 * rank)
        with pytest.raises(RuntimeError, match="invalid tensor size"):
            dist.all_gather([ones(size + 1) for _ in range(3)], ones(size))
        dist.all_reduce(ones(size))


def groups_of_one(rank):
    dist.new_group([rank])
    dist.new_group([0, 1] if rank < 2 else [0])


def a_new_tag_for_each_message(rank):
    routes._MOST_GLOO_LINKS = 40 + rank
    for tag in range(60 * (rank < 2)):
        (dist.recv if rank else dist.send)(ones(1 + tag % 3), 1 - rank, tag=tag)


@pytest.mark.parametrize("mode", ["on", "strict"])
@pytest.mark.parametrize(
    "body",
    [
        harmless_shapes,
        channels_last_with_few_rows,
        direct_messages,
        direct_collectives,
        launches_on_the_backend_itself,
        any_source_and_monitored_barrier,
        fallback_after_upstreams_error,
        groups_of_one,
        a_new_tag_for_each_message,
    ],
)
def test_correct_programs(body, mode):
    assert quiet(body, "out of step", world=3, mode=mode, tcp=mode == "on") == [None] * 3


def test_an_async_call_does_not_wait_for_its_peer():
    def body(rank):
        side = dist.new_group()
        dist.all_reduce(ones(1))
        if rank:
            dist.barrier(side)
        work = dist.all_reduce(ones(3), async_op=True)
        if not rank:
            dist.barrier(side)
        return work.wait()

    assert quiet(body) == [True, True]


def test_a_steady_loop_asks_nothing_of_the_store():
    def body(rank):
        store = session.current.runner.store
        request, asked = store.request, []
        for step in range(150):
            if step == 110:
                store.request = lambda requests, retry: (
                    asked.extend([] if retry else requests) or request(requests, retry)
                )
            dist.all_reduce(ones(1))
            dist.broadcast(ones(2), 0)
        return list(asked)

    assert quiet(body) == [[], []]


def test_the_gates_keys_are_deleted():
    def body(rank):
        for _ in range(600):
            dist.all_reduce(ones(1))
        until(lambda: dist.distributed_c10d._get_default_store().num_keys() < 320)

    quiet(body, mode="strict")


def test_the_gates_keys_are_deleted_though_the_receiver_takes_any_source():
    def body(rank):
        for size in range(1, 400):
            dist.send(ones(size), 0) if rank else dist.recv(ones(size))
        until(lambda: dist.distributed_c10d._get_default_store().num_keys() < 200)

    quiet(body)


def test_calls_from_different_lines_point_to_the_branch():
    def body(rank):
        if rank == 0:
            dist.all_reduce(ones(1))
        dist.all_reduce(ones(5))

    refused(body, "sizes differ", "Fix: make every rank.*if rank ==.*same shape")


@since(2, 13)
def test_a_destroyed_group_that_carried_messages_is_freed_at_once():
    def body(rank):
        gc.disable()
        group = dist.new_group()
        (dist.recv if rank else dist.send)(ones(1), 1 - rank, group)
        dist.barrier()
        reference = weakref.ref(group)
        dist.destroy_process_group(group)
        del group
        return reference() is None

    assert quiet(body) == quiet(body, mode="off") == [True, True]
