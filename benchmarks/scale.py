"""The store's load and the time to a report at 16,384 ranks, in the tests' simulator."""

import sys
from pathlib import Path

from harness import show

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulator import Collective, Job, Kernel, all_reduce, pace

WORLD = int(sys.argv[1]) if len(sys.argv) > 1 else 16_384
ODD, STEP_SECONDS, ACCIDENT_STEP = WORLD * 2 // 3, 10, 7


def groups_of(rank):
    """As under tensor parallelism over 8 ranks."""
    first = rank // 8 * 8
    return {
        "world": range(WORLD),
        f"tp{rank // 8}": range(first, first + 8),
        f"dp{rank % 8}": range(rank % 8, WORLD, 8),
    }


def simulate(accident):
    def program(rank):
        for step in range(ACCIDENT_STEP + 1):
            is_odd = (rank, step) == (ODD, ACCIDENT_STEP)
            yield 1000 * (is_odd and accident == "hang")
            yield Kernel(1000 * (is_odd and accident == "stuck device"))
            for group in groups_of(rank):
                yield Collective(group, all_reduce(1 + (is_odd and (accident, group) == ("mismatch", "world"))))
            if accident == "slow rank":
                yield pace(f"dp{rank % 8}", 40 + step, STEP_SECONDS * (0.9 if is_odd else 0.6), STEP_SECONDS)
            yield STEP_SECONDS
        yield 1000

    job = Job(WORLD, "nccl", groups_of=groups_of, has_devices=accident == "stuck device").start(program)
    job.advance(300, until=lambda: job.logs)
    (time, _, finding), started = job.logs[0], ACCIDENT_STEP * STEP_SECONDS
    assert finding.suspects == [ODD], finding
    print(f"A {accident} on one of {WORLD} ranks, each in three groups")
    show("requests a second in a steady job, at most", max(map(job.requests.get, range(45, started))), 2000, unit="")
    show(
        "seconds to the report, less any stall time",
        time - started - 60 * (accident in ("hang", "stuck device")),
        unit="s",
    )
    job.advance(20)
    show(
        "requests a rank, from then until all have it",
        sum(job.requests.values()) / WORLD - sum(map(job.requests.__getitem__, range(started))) / WORLD,
        unit="",
    )


if __name__ == "__main__":
    for accident in sys.argv[2:] or ("mismatch", "hang", "stuck device", "slow rank"):
        simulate(accident)
