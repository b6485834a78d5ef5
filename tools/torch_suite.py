"""Runs the distributed suite that the torch wheel ships, on Gloo, without and with pghardening.

A test gets four ranks, or eight if it asks for more. The run fails if a test changes its outcome or draws a message,
unless it is listed below as wrong on purpose.
"""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import unittest
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(BACKEND="gloo", WORLD_SIZE="4", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch._dynamo  # noqa: F401  (once, before the forks)
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

import pghardening

FORK = multiprocessing.get_context("fork")
MUST_BE_ACTIVE = {"gloo_device", "strided_views", "object_pickling", "rank_agreement", "hang_report"}

# Each expects an error, and passes with ours in its place. The values are the patches that speak.
WRONG_ON_PURPOSE = {
    # A barrier times out.
    "test_barrier_timeout_full_group": "hang_report",
    "test_barrier_timeout_group": "hang_report",
    "test_monitored_barrier_failure_order": "hang_report",
    "test_monitored_barrier_wait_all_ranks": "hang_report",
    "test_monitored_barrier_gloo": "hang_report",
    "test_monitored_barrier_gloo_subgroup": "hang_report",
    # An object can't be pickled.
    "test_gather_object": "object_pickling",
    "test_gather_object_subgroup": "object_pickling",
}


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    is_patched = False

    def setUp(self):
        super().setUp()
        self._start_processes(FORK.Process)  # upstream spawns, which imports torch anew for each rank

    def run_test(self, test_name, parent_pipe):
        active = {record.name for record in pghardening.status() if record.state == "active"}
        if (active >= MUST_BE_ACTIVE) != self.is_patched:
            print("SUITE: the patches are not as they should be in this worker:", active, flush=True)
        super().run_test(test_name, parent_pipe)
        for record in pghardening.status():
            if record.fired and record.name != "object_copies":
                print(f"pghardening[{record.name}] acted", flush=True)  # also where the test caught the error


def run(name, is_patched):
    """Returns the test's outcome, and the first message from us."""
    Suite.is_patched = is_patched
    pghardening.enable() if is_patched else pghardening.disable()
    with tempfile.NamedTemporaryFile() as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        result = unittest.TestResult()
        unittest.TestSuite([Suite(name)]).run(result)
        output = Path(log.name).read_text(errors="replace")
    outcome = "failed" if not result.wasSuccessful() else "passed"
    outcome = f"skipped ({result.skipped[0][1]})" if result.skipped else outcome
    return outcome, next(iter(re.findall(r"(?:pghardening\[|SUITE: ).*", output)), "")


def compare(name):
    for ranks in ("4", "8"):
        os.environ["WORLD_SIZE"] = ranks
        stock = run(name, False)[0]
        if "small world size" not in stock:
            break
    return stock, *run(name, True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--every", type=int, default=1, help="run only every n-th test")
    parser.add_argument("--jobs", type=int, default=3)
    given = parser.parse_args()
    names = (given.names or unittest.TestLoader().getTestCaseNames(Suite))[:: given.every]
    counts, changed = Counter(), 0
    with ProcessPoolExecutor(given.jobs, mp_context=FORK) as pool:
        for name, (stock, patched, message) in zip(names, pool.map(compare, names)):
            is_same = stock == patched and not message
            is_excused = stock == patched and message == f"pghardening[{WRONG_ON_PURPOSE.get(name)}] acted"
            counts[f"{stock}, both ways" if stock == patched else f"{stock} without, {patched} with"] += 1
            changed += not (is_same or is_excused)
            if not is_same or stock == "failed":
                word = "same" if is_same else "on purpose" if is_excused else "CHANGED"
                print(f"{word}: {name}: {stock} without, {patched} with. {message[:200]}", flush=True)
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")
    print(f"{len(names)} tests, {changed} changed")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
