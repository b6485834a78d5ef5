import gc
import itertools
import random
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from jobs import error_of, has, job, pair, quiet, refused, said, seconds, since, values

from pghardening.peers import ledger, recorder, session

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


@pytest.mark.parametrize("tcp", [False, True])
@pytest.mark.parametrize("name", MISMATCHES)
def test_every_rank_shows_the_cause(name, tcp):
    body, *facts = MISMATCHES[name]
    refused(body, "rank_agreement", r"test_rank_agreement\.py:\d+", *facts, everywhere=True, tcp=tcp)


@pytest.mark.parametrize("late", [None, 0, 1])
@pytest.mark.parametrize("odd", [(1,), (1, 2)])
def test_after_a_thousand_good_steps(odd, late):
    def body(rank):
        for _ in range(1000):
            dist.all_reduce(ones(32))
        time.sleep(0.7 * (rank == late))
        dist.all_reduce(ones(17 if rank in odd else 32))

    refused(body, "all_reduce #1001", r"\[32\]", r"\[17\]", world=3, everywhere=True, tcp=True)


def test_a_rank_that_agrees_with_the_first_waits_for_the_verdict():
    def body(rank):
        for _ in range(5):
            dist.all_reduce(ones(32))
        post = session.current.post
        if rank == 0:  # so that rank 2 arrives while rank 1 is asking
            post.handlers["check"] = lambda mail, answer=post.handlers["check"]: time.sleep(0.5) or answer(mail)
        elif rank == 2:
            post.listeners["dispute"] = lambda mail, take=post.listeners["dispute"]: time.sleep(2.6) or take(mail)
        time.sleep([0, 0.3, 0.5][rank])
        dist.all_reduce(ones(17 if rank else 32))

    refused(body, "all_reduce #6", world=3, everywhere=True, tcp=True)


def test_splits_between_two_ranks_that_agree_with_the_first():
    def body(rank):
        draw = random.Random(0)
        for step in range(100):
            rows = [[draw.randrange(1, 50) for _ in range(3)] for _ in range(3)]
            expected = [row[rank] for row in rows]
            expected[1] -= step == 99 and rank == 2
            time.sleep(0.1 * rank * (step == 99))
            exchange(rows[rank], expected)

    refused(body, "#100", "rank 1 sends .* to rank 2", world=3, everywhere=True)


def test_a_subgroup_names_global_ranks_and_outsiders_learn_the_cause():
    def body(rank):
        group = dist.new_group([1, 2])
        if rank:
            dist.all_reduce(ones(rank), group=group)

    refused(body, r"group 1 \(ranks 1, 2\)", r"rank 2 +float32\[2\]", world=3, everywhere=True)


@since(2, 2)
def test_an_async_mismatch_is_raised_by_destroy_at_the_latest():
    def body(rank):
        dist.all_reduce(ones(1))
        dist.all_reduce(ones(1))
        if rank == 0:  # its watcher hears of rank 1's call only after both have launched
            post = session.current.post
            handler = post.handlers["check"]
            post.handlers["check"] = lambda question: time.sleep(0.5) or handler(question)
        time.sleep(0.1)
        dist.all_reduce(ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank], async_op=True).wait()
        dist.destroy_process_group()

    refused(body, "SUM", "MAX", grace=6)


def test_strict_catches_a_swap_of_known_calls():
    def body(rank):
        for size in [1, 2, 1, 3] * 3 + [1, 2 + rank]:
            dist.all_reduce(ones(size))

    refused(body, "#14", mode="strict", everywhere=True)


@since(2, 13)
@pytest.mark.parametrize("late", [0, 1])
def test_a_call_on_one_rank_meets_ddps_gradients(late):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        for step in range(5):
            loss = model(ones(1, 4)).sum()
            time.sleep(0.3 * (step == 4 and rank == late))
            if step == 4 and rank == 0:
                dist.all_reduce(loss.detach())
            loss.backward()

    refused(body, r"float32\[20\] \(from DDP", r"test_rank_agreement\.py", everywhere=True)


def meet_a_launch_from_cpp(launch):
    """Rank 0's call would abort Gloo if it met the larger one that `launch` makes on the group object of rank 1."""

    def body(rank):
        dist.group.WORLD.allreduce([ones(1)]).wait()
        if rank == 0:
            return dist.all_reduce(ones(1))
        return launch(lambda: dist.group.WORLD.allreduce([ones(70)])).wait()

    refused(body, r"float32\[70\] \(from DDP", tcp=True)


@since(2, 13)
def test_a_peer_launches_from_cpp_while_its_thread_looks():
    def launch(all_reduce):
        disputes, has_looked, has_launched = session.current.agreement.disputes, threading.Event(), threading.Event()
        record_at = disputes.record_at

        def look_then_pause(*place):
            found = record_at(*place)
            has_looked.set()
            has_launched.wait(5)
            return found

        disputes.record_at = look_then_pause
        assert has_looked.wait(5)
        work = all_reduce()
        has_launched.set()
        return work

    meet_a_launch_from_cpp(launch)


@since(2, 13)
def test_a_peers_launch_is_counted_before_it_is_recorded():
    def launch(all_reduce):
        operations, looks = recorder.operations, itertools.count()
        if not recorder.is_hooked("gloo"):  # a hook records first
            recorder.operations = lambda *args: operations(*args)[: -1 if next(looks) == 0 else None]
        return all_reduce()

    meet_a_launch_from_cpp(launch)


@since(2, 13)
def test_a_peer_goes_on_launching_from_cpp():
    def launch(all_reduce):
        works = []
        for _ in range(8):  # as DDP's buckets fill
            works.append(all_reduce())
            time.sleep(0.05)
        return works[0]

    meet_a_launch_from_cpp(launch)


def test_groups_with_different_members():
    refused(lambda rank: dist.new_group([[0, 1], [0, 2], [0, 2]][rank]), "new_group", "0, 1", "0, 2", world=3)


@since(2, 1)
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
        time.sleep(0.5 * (rank == 0))
        if rank == 0:  # rank 1 has launched, and waits
            error_of(dist.all_reduce, ones(2))
        total = ones(1)
        dist.all_reduce(total)
        return total.item()

    assert quiet(body) == [2, 2]


def harmless_shapes(rank):
    dist.all_reduce(ones(1) if rank else torch.tensor(1.0))
    dist.all_reduce(ones(2, 3) if rank else ones(6))
    dist.all_reduce(ones(2, 2)[:, 0] if rank else ones(2))
    dist.all_reduce(ones(2, 2) if rank else ones(2, dtype=torch.complex64))


def channels_last_with_few_rows(rank):
    for rows in (0, 1):
        sent, expected = [2 if rank else 0, 2 if rank else rows, 0], [0, 0, 0]
        if rank < 2:
            expected = [rows * rank, 2, 2]
        source, target = (ones(sum(each), 3, 2, 2).to(memory_format=torch.channels_last) for each in (sent, expected))
        dist.all_to_all_single(target, source, expected, sent)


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
    ledger._MOST_STREAMS = 40 + rank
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
        any_source_and_monitored_barrier,
        fallback_after_upstreams_error,
        groups_of_one,
        a_new_tag_for_each_message,
    ],
)
def test_correct_programs(body, mode):
    assert quiet(body, world=3, mode=mode, tcp=mode == "on") == [None] * 3


def test_an_async_call_does_not_wait_for_its_peer():
    def body(rank):
        signal = dist.new_group(timeout=seconds(10))
        dist.all_reduce(ones(1))
        if rank:
            dist.barrier(signal)
        work = dist.all_reduce(ones(3), async_op=True)
        if not rank:
            dist.barrier(signal)
        return work.wait()

    assert quiet(body) == [True, True]


@pytest.mark.parametrize("mode", ["on", "strict"])
@pytest.mark.parametrize("tcp", [False, True])
def test_keys_and_requests_stay_flat(mode, tcp):
    def body(rank):
        board, store, counts = session.current.post.board, dist.distributed_c10d._get_default_store(), []
        for _ in range(3):
            for _ in range(60):
                dist.all_reduce(ones(1))
                dist.broadcast(ones(2), 0)
            counts.append((board.requests, tcp and store.num_keys()))
        return counts

    _, (requests, keys), (later_requests, later_keys) = quiet(body, mode=mode, tcp=tcp)[0]
    assert not tcp or later_keys <= keys + 10
    assert mode == "strict" or later_requests - requests <= 1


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
