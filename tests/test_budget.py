"""Jobs whose calls never settle: which comparisons they skip, and who pays for the others."""

import time

import pytest
import torch
import torch.distributed as dist
from jobs import has, quiet, record, refused

from pghardening.peers import budget, session


def reduce(size):
    dist.all_reduce(torch.ones(size))


def exchange(size):
    world = dist.get_world_size()
    dist.all_to_all_single(torch.zeros(size * world), torch.ones(size * world), [size] * world, [size] * world)


both_kinds = pytest.mark.parametrize(
    "call, funds", [(reduce, budget.OTHERS), (exchange, budget.SPLITS)], ids=["all_reduce", "splits"]
)


def run_dry(call, funds):
    """Real time can't refill this debt, so the tests decide when a rank compares again."""
    for size in range(1, 20):
        call(size)
    funds.spend(1000)
    for size in range(20, 25):
        call(size)


def refill(funds):
    funds.resumes_at = time.monotonic()


@both_kinds
def test_a_spent_budget_shows_in_status(call, funds):
    def body(rank):
        run_dry(call, funds)
        return record("rank_agreement").reason

    assert all(has(reason, "unchecked", "too fast") for reason in quiet(body))


@both_kinds
def test_a_sample_is_compared_with_peers_that_still_skip(call, funds):
    def body(rank):
        run_dry(call, funds)
        if rank == 1:
            refill(funds)
        call(40 if rank == 1 else 30)

    refused(body, "rank_agreement", "#25", world=3, everywhere=True, tcp=True)


def test_so_is_a_new_group():
    def body(rank):
        run_dry(reduce, budget.OTHERS)
        if rank == 1:
            refill(budget.OTHERS)
        dist.barrier(dist.new_group([1] if rank == 0 else [0, 1]))

    refused(body, "rank_agreement", "new_group", tcp=True)


@both_kinds
def test_peers_pay_for_the_time_that_a_sample_holds_them(call, funds):
    """Or each would go on to take samples of its own, and the job would lose 1% for every rank."""

    def body(rank):
        run_dry(call, funds)
        post, debt = session.current.post, funds.resumes_at
        ask = post.ask
        post.ask = lambda *args: time.sleep(0.3) or ask(*args)
        for size in (30, 32, 34):
            if rank == 0:
                refill(funds)
            call(size)
            call(size + 1)
        post.ask = ask
        return funds.resumes_at - debt

    # The third sample's time is not yet known to them.
    assert all(added >= 2 * 0.3 / 0.01 for added in quiet(body, world=3, tcp=True)[1:])


def test_the_first_steps_are_compared_however_dear_a_question_is():
    def body(rank):
        for _ in range(3):
            reduce(1)
        for channel in session.current.ledger.channels.values():
            channel.asking_seconds = 1000
        for size in (2, 1, 3, 1, 4):
            reduce(size)
        assert not record("rank_agreement").reason
        reduce(5 + rank)

    refused(body, "sizes differ", everywhere=True, tcp=True)


def test_changing_splits_leave_other_calls_their_budget():
    def body(rank):
        run_dry(exchange, budget.SPLITS)
        for _ in range(3):
            reduce(8)
        reduce(8 + rank)

    refused(body, "sizes differ", everywhere=True)
