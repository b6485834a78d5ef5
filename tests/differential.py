"""What the tests share that run a drawn job on stock PyTorch, patched, and in a way that is known to be right.

PROPERTY_SEEDS sets how many jobs are drawn, and PROPERTY_FIRST_SEED the first of their seeds.
"""

import gc
import logging
import os
import random
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from jobs import job, values
from torch.distributed.checkpoint import CheckpointException

import pghardening

BATCH = 100  # seeds for one pair of ranks
MARK = "running seed "


def batches(default):
    first = int(os.environ.get("PROPERTY_FIRST_SEED", 0))
    seeds = range(first, first + int(os.environ.get("PROPERTY_SEEDS", default)))
    parts = [seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH)]
    return pytest.mark.parametrize("seeds", parts, ids=lambda part: f"{part[0]}-{part[-1]}")


def draw(seed, any_job):
    """A job's hazards are the faults of stock that it meets. Two in five are ordinary, and one in five has two."""
    dice = random.Random(seed)
    while True:
        drawn = any_job(dice)
        if drawn.is_possible() and len(drawn.hazards()) == (0, 1, 0, 1, 2)[seed % 5]:
            return drawn


class Run(NamedTuple):
    """How a job ended, on both ranks together."""

    numbers: list
    errors: list
    logged: list
    warned: list

    def __str__(self):
        ending = self.errors[0] if self.errors else f"numbers that add up to {sum(self.numbers)}"
        return "\n    ".join(each.partition("\n")[0][:250] for each in [ending, *self.logged, *self.warned])

    def equals(self, other, tolerance):
        if self.errors or other.errors or len(self.numbers) != len(other.numbers):
            return bool(self.errors and other.errors)
        ours, theirs = (torch.tensor(each.numbers, dtype=torch.float64) for each in (self, other))
        return torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)


@contextmanager
def listening():
    logged, warned, handler = [], [], logging.Handler()
    handler.emit = lambda record: record.is_shown_elsewhere or logged.append(record.getMessage())
    logging.getLogger("pghardening").addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield logged, warned
    logging.getLogger("pghardening").removeHandler(handler)
    warned += [str(each.message) for each in caught if each.category is pghardening.HardeningWarning]


def attempt(seed, program):
    """Runs a generator of lists of numbers. At each yield, both ranks stop if one has raised."""
    print(f"{MARK}{seed}")  # for a hang or a crash
    numbers, errors = [], []
    with listening() as (logged, warned):
        while True:
            try:
                part = next(program, None)
            except (Exception, CheckpointException) as error:
                part, errors = None, [" ".join(f"{type(error).__name__}: {cause_of(error)}".split())]
                print(*errors)
            numbers += part or []
            has_ended = torch.tensor(int(part is None))
            dist.all_reduce(has_ended)
            if has_ended:
                break
        program.close()
    ranks = [None, None]
    dist.all_gather_object(ranks, (numbers, errors, logged, warned))
    return Run(*(first + second for first, second in zip(*ranks)))


def attempt_and_forget(seed, program):
    """pghardening says a thing once, and the next job must be able to hear it too."""
    run = attempt(seed, program)
    if run.logged or run.warned:
        pghardening.disable()
        pghardening.enable()
    return run


def cause_of(error):
    return next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error


def breaches(hazards, stock, patched, right, tolerance=0):
    """Yields what the patched run does against the rule that a repair never guesses."""
    as_stock, is_right = patched.equals(stock, tolerance), patched.equals(right, tolerance)
    if right.errors:
        yield "the job itself is faulty"
    if not hazards and not stock.equals(right, tolerance):
        yield "stock has a fault that hazards() does not list"
    if not hazards and (patched.logged or patched.warned):
        yield "an ordinary job got a message"
    if not as_stock and not patched.errors and not patched.logged:
        yield "stock's error is gone without a log line" if stock.errors else "the numbers changed without a log line"
    # Of two faults one may be repaired and the other left, which gives a third outcome. That is accepted only for
    # a job that was drawn with two, that stock gets wrong, and that was warned.
    is_half_repaired = len(hazards) > 1 and patched.warned and not patched.errors and not stock.equals(right, tolerance)
    if not as_stock and not is_right and not is_half_repaired:
        yield "the outcome is neither stock's nor the right one"
    if any("internal fault" in each for each in patched.logged):
        yield "pghardening had an internal fault"


def complaint(seed, drawn, problems, runs):
    lines = [f"seed {seed}: {'; '.join(problems)}", str(drawn), f"hazards: {drawn.hazards()}"]
    return "\n  ".join(lines + [f"{name}: {run}" for name, run in runs.items()])


def check(seeds, any_job, complaints_of):
    """Calls `complaints_of(jobs by seed)` on two ranks, and fails on what it returns."""
    # Ordinary jobs go first: replicas that a hazard has parted may be reported only during the next job.
    jobs = dict(sorted(((seed, draw(seed, any_job)) for seed in seeds), key=lambda pair: len(pair[1].hazards())))

    def body(rank):
        gc.freeze()  # or the collector copies every page of the parent
        return complaints_of(jobs)

    outcomes = job(body, deadline=60 + 3 * len(seeds), faulty=True)
    if any(each.ending != "returned" or "internal fault" in each.log for each in outcomes):
        logs = [each.log.split(MARK)[1:] for each in outcomes]
        logs = [next((part for part in parts if "internal fault" in part), parts[-1]) for parts in logs]
        seed = int(min(logs, key=lambda log: "internal fault" not in log).split()[0])
        endings = [f"{each.ending}: {str(each.value)[:300]}\n{log[-1500:]}" for each, log in zip(outcomes, logs)]
        pytest.fail("\n".join([f"seed {seed} broke the ranks: {jobs[seed]}", *endings]), pytrace=False)
    complaints = values(outcomes)[0]
    if complaints:
        pytest.fail("\n".join(complaints), pytrace=False)
