"""Waits that are easy to misread: on groups made by hand, beside other threads, or with counts out of step."""

import _thread
import asyncio
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import FunctionType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from jobs import (
    after,
    after_absent,
    has,
    hasty_group,
    is_logged,
    job,
    leave_once,
    load_the_data,
    quiet,
    said,
    seconds,
    signal,
    since,
    stalls_after,
    until,
)

import pghardening
from pghardening.core import background, bytecode
from pghardening.peers import expected, session
from pghardening.peers.effort import Effort

pytestmark = since(2, 4)


def reduce(**options):
    dist.all_reduce(torch.ones(1), **options)


def in_the_background(work):
    threading.Thread(target=work, daemon=True).start()


def report_on(before=lambda rank: None, call=reduce, mode="on"):
    """Rank 0 makes the call, and rank 1 stays away."""

    def body(rank):
        before(rank)
        leave_once(lambda: is_logged("Turn off"))
        load_the_data() if rank else after_absent(1)
        with stalls_after(1.5):
            call()

    return said(job(body, mode=mode))[0]


def test_counts_that_are_out_of_step_do_not_hide_an_absent_rank():
    def go_round_the_dispatcher(rank):
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        reduce() if rank else backend.allreduce([torch.ones(1)]).wait()
        reduce()

    assert has(report_on(go_round_the_dispatcher), "rank 1 has not made the call", "load_the_data")


def test_a_heartbeat_is_not_taken_for_the_rank():
    def start_a_heartbeat(rank):
        group = dist.new_group()
        in_the_background(lambda: [(reduce(group=group), time.sleep(0.1)) for _ in range(600)])

    assert has(report_on(start_a_heartbeat), r"rank 1 \(.+\) is absent, at", "load_the_data")


def test_another_threads_expected_wait_excuses_nothing_and_a_listener_is_no_wait():
    def start_a_listener(rank):
        group = dist.new_group()

        def listen():
            with pghardening.expected_wait():
                dist.recv(torch.ones(1), 1 - rank, group)

        in_the_background(listen)

    report = report_on(start_a_listener)
    assert has(report, "rank 1 has not made the call") and "recv" not in report


def test_a_stall_in_a_local_new_group_is_reported():
    report = report_on(call=lambda: dist.new_group([0, 1], use_local_synchronization=True))
    assert has(report, "new_group of ranks 0, 1 has waited", "load_the_data")


def test_a_wait_that_we_cannot_place_is_no_stall_and_its_failure_blames_no_call():
    def body(rank):
        store = dist.PrefixStore("by hand", dist.distributed_c10d._get_default_store())
        link = dist.ProcessGroupGloo(store, rank, 2, seconds(60))
        reduce()
        if rank:
            after("waiting")
            del link
            return after("failed")
        calls = session.current.machine.calls
        threading.Timer(0.1, lambda: signal("charged" if calls.blocked else "waiting")).start()
        with pytest.raises(RuntimeError) as caught:
            link.recv([torch.ones(1)], 1, 0).wait()
        signal("failed")
        return str(caught.value).partition("The original")[0]

    message = job(body)[0].value
    assert has(message, "lost a connection on rank 0") and not has(message, "all_reduce|network"), message


def test_a_timeout_beside_a_rank_at_work_mentions_the_timeout():
    def body(rank):
        group, hurry = hasty_group()
        hurry()
        Effort._own_cores = lambda self: 1.0  # a crowded machine may give it none
        until(lambda: os.path.exists("failed")) if rank else None
        try:
            reduce(group=group)
        finally:
            signal("failed")

    assert has(job(body, grace=0)[0].value, "absent and at work", "pass a longer `timeout=`")


def test_work_is_told_from_spinning_in_a_wait():
    def spin():
        torch.cuda.synchronize()

    def work():
        sum(range(9))

    effort = Effort()
    effort._own_cores = lambda: 1.0
    assert effort.is_at_work([(work.__code__, work.__code__.co_firstlineno + 1)], has_a_gpu=True)
    assert not effort.is_at_work([(spin.__code__, spin.__code__.co_firstlineno + 1)], has_a_gpu=True)


def test_a_busy_child_is_work():
    def body(rank):
        child = os.fork()
        while not child:
            pass
        try:
            until(lambda: Effort().is_at_work([], has_a_gpu=False))
        finally:
            os.kill(child, 9)

    assert job(body, world=1, init=False)[0].ending == "returned"


def installed_as(package, function):
    """Returns the function as if that installed package held it."""
    return FunctionType(function.__code__.replace(co_filename=f"/lib/site-packages/{package}/threads.py"), {})


def test_in_strict_a_proven_deadlock_ends_the_job():
    def body(rank):
        threading.Thread(target=installed_as("tqdm", lambda idle: idle()), args=[threading.Event().wait]).start()
        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()
        batches = iter(torch.utils.data.DataLoader(range(8), num_workers=1))
        next(batches)
        with stalls_after(1.5):
            dist.recv(torch.ones(1), 1 - rank)

    outcomes = job(body, mode="strict", grace=0)
    assert "exit status 1" in [each.value for each in outcomes]
    assert any(has(each, "ends now, with status 1", "deadlock") for each in said(outcomes))


def feed(await_the_data, send):
    await_the_data()
    send()


def once_reported():
    """Returns an event that is set at the first report, by a thread that is unknown to `threading` and snapshots."""
    reported = threading.Event()
    _thread.start_new_thread(lambda: (until(lambda: is_logged("Turn off")), reported.set()), ())
    return reported


def receive_first(rank):
    with stalls_after(1.5):
        dist.recv(torch.ones(1), 1 - rank)
    if rank:
        dist.send(torch.ones(1), 0)


def in_a_thread(function, *arguments):
    threading.Thread(target=function, args=arguments).start()


def in_an_event_loop(await_the_data, send):
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    _thread.start_new_thread(feed, (await_the_data, partial(loop.call_soon_threadsafe, send)))


def queued_in_a_pool(await_the_data, send):
    pool = ThreadPoolExecutor(1)
    pool.submit(await_the_data)
    pool.submit(send)


FEEDERS = {
    "the job's": partial(in_a_thread, feed),
    "a framework's": partial(in_a_thread, installed_as("framework", feed)),
    "an event loop": in_an_event_loop,
    "a pool": queued_in_a_pool,
}


@pytest.mark.parametrize("feeder", FEEDERS)
def test_in_strict_an_idle_feeder_thread_is_no_proven_deadlock(feeder):
    def body(rank):
        reduce()
        if rank == 0:
            FEEDERS[feeder](once_reported().wait, partial(dist.send, torch.ones(1), 1))
        receive_first(rank)

    outcomes = job(body, mode="strict")
    assert [each.ending for each in outcomes] == ["returned"] * 2
    assert has(said(outcomes)[0], "unless a thread", "keeps waiting", "in feed" if feeder.endswith("'s") else "")


def test_in_strict_a_thread_that_relays_from_a_slow_rank_is_no_proven_deadlock():
    def body(rank):
        reduce()
        if rank == 0:
            in_a_thread(feed, partial(dist.recv, torch.ones(1), 2), partial(dist.send, torch.ones(1), 1))
        if rank == 2:
            until(lambda: is_logged("unless a thread"))
            dist.send(torch.ones(1), 0)
        else:
            receive_first(rank)

    assert [each.ending for each in job(body, world=3, mode="strict")] == ["returned"] * 3


def test_in_strict_a_feeder_that_joins_the_trainer_with_a_timeout_is_no_proven_deadlock():
    def body(rank):
        trainer = threading.Thread(target=lambda: (reduce(), receive_first(rank)))
        trainer.start()
        if rank == 0:
            reported = once_reported()
            while not reported.is_set():
                trainer.join(0.5)
            dist.send(torch.ones(1), 1)
        trainer.join()

    outcomes = job(body, mode="strict")
    assert [each.ending for each in outcomes] == ["returned"] * 2
    assert has(said(outcomes)[0], "unless a thread", "keeps waiting")


def test_in_strict_a_feeder_that_has_joined_a_thread_of_pythons_own_code_is_no_proven_deadlock():
    def body(rank):
        trainer = threading.Thread(target=lambda: (reduce(), receive_first(rank)))
        trainer.start()
        if rank == 0:
            download = threading.Thread(target=once_reported().wait)
            download.start()
            feed(download.join, partial(dist.send, torch.ones(1), 1))
        trainer.join()

    outcomes = job(body, mode="strict")
    assert [each.ending for each in outcomes] == ["returned"] * 2
    assert has(said(outcomes)[0], "unless a thread", "in feed", "keeps waiting")


def test_in_strict_a_deadlock_is_proven_though_the_main_thread_has_joined_the_trainer():
    def body(rank):
        threading.Thread(target=installed_as("tqdm", lambda idle: idle()), args=[threading.Event().wait]).start()
        trainer = threading.Thread(target=lambda: (reduce(), receive_first(rank)))
        trainer.start()
        trainer.join()

    outcomes = job(body, mode="strict", grace=0)
    assert any(has(each, "ends now, with status 1", "deadlock") for each in said(outcomes))


@pytest.mark.parametrize("way", ["joins", "has a wait on its line"])
def test_a_working_thread_in_no_call_is_a_way_out_of_a_deadlock(way):
    def body(rank):
        lock, ready, observer = threading.Lock(), threading.Event(), session.current.observer
        lock.acquire()
        ready.set()
        main, seen = threading.get_ident(), []

        def look():
            until(lambda: bytecode.methods_on(*background.places_of(main)[0]) >= {"acquire"})
            seen.append(observer.observe(is_brief=False).free_thread)
            lock.release()

        _thread.start_new_thread(look, ())
        if way == "joins":
            ThreadPoolExecutor(1).submit(lock.acquire).result()
        else:
            lock.acquire(ready.wait())
        return bool(seen[0])

    assert quiet(body) == [True, True]


def test_only_the_call_in_progress_counts_as_a_wait():
    def in_progress(*arguments):
        return bytecode.method_in_progress(sys._getframe(1).f_code, sys._getframe(1).f_lasti)

    device = SimpleNamespace(synchronize=in_progress)
    assert [device.synchronize(), in_progress(device.synchronize())] == ["synchronize", ""]


def test_an_idle_pool_thread_that_has_run_a_backward_pass_is_not_the_rank():
    pools = []

    def train_in_a_pool(rank):
        pools.append(ThreadPoolExecutor(1))
        pools[0].submit(torch.ones(1, requires_grad=True).backward).result()

    assert has(report_on(train_in_a_pool), "load_the_data")


def test_expected_waits_need_not_nest():
    first, second = (expected.block(None, lambda: None) for _ in range(2))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert expected.seconds_left(threading.get_ident()) > 0
    second.__exit__(None, None, None)
    assert not expected.deadlines


def test_a_loader_that_has_run_out_earlier_is_not_blamed_for_a_slow_rank():
    def train_on_cycled_shards(rank):
        weight, loader = torch.ones(1, requires_grad=True), torch.utils.data.DataLoader(range(3 + 2 * rank))
        batches = (batch for _ in range(9) for batch in loader)
        for _, batch in zip(range(9), batches):
            (weight * batch).sum().backward()
            reduce()

    report = report_on(lambda rank: train_on_cycled_shards(1 - rank))
    assert has(report, "s: rank 1 has not made the call") and "ran out" not in report
