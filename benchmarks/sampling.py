"""How much of a job goes into comparisons when its sizes never repeat, as its ranks grow in number."""

import random
import time
from functools import partial

import torch
import torch.distributed as dist
from harness import SECONDS, on_ranks, show, switch

from pghardening.peers import budget, session

COMPUTE_SECONDS = 0.005  # between calls; as sleep, so that ranks can outnumber cores


def changing_splits(draw, rank, world):
    sizes = [[draw(1, 50) for _ in range(world)] for _ in range(world)]
    sent, expected = sizes[rank], [row[rank] for row in sizes]
    dist.all_to_all_single(torch.zeros(sum(expected)), torch.zeros(sum(sent)), expected, sent)


def changing_size(draw, rank, world):
    dist.all_reduce(torch.zeros(draw(1, 20000)))


def time_the_checks(call, world, rank):
    """Returns the run's length, and each check's start and end on the machine's clock."""
    switch("on")
    agreement, spans, is_over = session.current.agreement, [], torch.zeros(1)
    step, check = partial(call, random.Random(0).randrange, rank, world), agreement._check

    def timed(*args):
        start = time.monotonic()
        check(*args)
        spans.append((start, time.monotonic()))

    for _ in range(500):
        step()
    began = budget.SPLITS.resumes_at = budget.OTHERS.resumes_at = time.monotonic()  # as in a long job: nothing saved
    agreement._check = timed
    while not is_over:
        for _ in range(200):
            time.sleep(COMPUTE_SECONDS)
            step()
        dist.broadcast(is_over.fill_(time.monotonic() > began + SECONDS), 0)
    return time.monotonic() - began, spans


def covered(spans):
    """The time in which any rank was in a check, and so held up the others."""
    total = reached = 0
    for start, end in sorted(spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def main():
    for title, call in [("all_to_all_single, changing splits", changing_splits), ("all_reduce", changing_size)]:
        print(title)
        for world in (2, 4, 8):
            lengths, by_rank = zip(*on_ranks(partial(time_the_checks, call, world), world))
            spans = [span for each in by_rank for span in each]
            show(f"{world} ranks: share of the job", 100 * covered(spans) / lengths[0], unit="%")
            show(f"{world} ranks: checks a second, of all ranks together", len(spans) / lengths[0], unit="")


if __name__ == "__main__":
    main()
