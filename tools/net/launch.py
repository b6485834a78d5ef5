"""Usage: launch.py FOLDER NAME...   Runs the programs' jobs, and leaves NAME.json and a folder a job in FOLDER.

torch is imported once and each program once, under the caller's PGHARDENING. The ranks are forks.
"""

import atexit
import contextlib
import faulthandler
import gc
import hashlib
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import random
import socket
import sys
import time
import traceback
from pathlib import Path

import memory
import numpy
import torch
import torch.distributed as dist
import torchvision_names  # noqa: F401
from torch.utils._pytree import tree_leaves

FORK = multiprocessing.get_context("fork")
DEADLINE_SECONDS = int(os.environ.get("NET_DEADLINE_SECONDS", "180"))  # for one job
GRACE_SECONDS = 5  # for the other ranks to say what they saw, once one has failed


def log_to(path):
    with open(path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def fingerprint(value):
    """How many numbers it holds, and a hash of their bits."""
    count, digest = 0, hashlib.sha256()
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            local = leaf.to_local() if hasattr(leaf, "to_local") else leaf
            count, leaf = count + local.numel(), (local.dtype, local.tolist())
        else:
            count += isinstance(leaf, (int, float))
        digest.update(repr(leaf).encode())
    return count, digest.hexdigest()


def is_ours(frame):
    """Whether pghardening, and no library that it has called on the job's behalf, runs that frame."""
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return "/pghardening/" in next((each for each in files if "-packages/" in each or "/pghardening/" in each), "")


@contextlib.contextmanager
def profiled():
    """The profiler reads the names of code that an import has freed. Only our own imports may meet that bug here."""
    kept = []

    def keep_the_code(event, arguments):
        if event == "exec" and not is_ours(sys._getframe(1)):
            kept.append(arguments[0])

    sys.addaudithook(keep_the_code)
    with torch.profiler.profile(with_stack=True, record_shapes=True, profile_memory=True) as profile:
        yield
    for event in profile.profiler.kineto_results.events():
        event.name()  # only now does it decode the names of the code that has run. `key_averages` would take minutes.


def run_rank(job, rank, world):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    faulthandler.dump_traceback_later(DEADLINE_SECONDS - 2)
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(rank)
    result = {"values": [], "status": []}
    start_mib = memory.peak_mib()
    destroy = dist.destroy_process_group

    def note_status():
        result["status"] += sys.modules["pghardening"].status() if "pghardening" in sys.modules else []

    def note_status_and_destroy(*args, **kwargs):
        note_status()  # a reason may go with its group
        destroy(*args, **kwargs)

    dist.destroy_process_group = note_status_and_destroy
    try:
        with profiled() if os.environ["NET_PROFILE"] else contextlib.nullcontext():
            result["values"] += map(fingerprint, job(rank, world) or ())
        # The profiler's records of our own calls take memory too.
        result["peak_mib"] = 0 if os.environ["NET_PROFILE"] else memory.peak_mib() - start_mib
        result["survivors"] = memory.survivors()
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
    finally:
        note_status()
        Path(f"rank{rank}.json").write_text(json.dumps(result))
    atexit._run_exitfuncs()  # a fork would skip them


def wait_for(ranks):
    """Returns the outcome. No rank outlives it."""
    deadline, outcome = time.monotonic() + DEADLINE_SECONDS, "passed"
    while time.monotonic() < deadline:
        codes = [rank.exitcode for rank in ranks]
        if outcome == "passed" and any(codes):
            deadline, outcome = time.monotonic() + GRACE_SECONDS, "failed"
        if None not in codes:
            return outcome
        multiprocessing.connection.wait([rank.sentinel for rank, code in zip(ranks, codes) if code is None], 0.2)
    for rank in ranks:
        rank.kill()
        rank.join()
    return "hung" if outcome == "passed" else outcome


def run_job(job, world):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    ranks = [FORK.Process(target=run_rank, args=(job, rank, world)) for rank in range(world)]
    for rank in ranks:
        rank.start()
    outcome = wait_for(ranks)
    results = [json.loads(file.read_text()) for file in sorted(Path().glob("rank*.json"))]
    return {"outcome": outcome, "ranks": results}


def is_left_out(job, key, stock):
    """`stock` holds the program's records on stock, or None during that run."""
    if stock is None:
        return hasattr(job, "planted")  # it would hang
    return hasattr(job, "optional") and stock[key]["outcome"] != "passed"


def run_program(folder, name):
    log_to(folder / f"{name}.log")
    program = importlib.import_module(f"programs.{name}")
    if os.environ["NET_PROFILE"]:
        importlib.import_module("torch._dynamo")  # or each rank records the million calls of that import
    gc.freeze()  # or each rank's collector copies every page
    stock = json.loads((folder.parent / f"stock/{name}.json").read_text()) if os.environ["PGHARDENING"] else None
    records = {}
    for title, world, job in program.JOBS:
        key, start = f"{name}.{title}.{world}", time.monotonic()
        (folder / key).mkdir()
        os.chdir(folder / key)
        log_to("log")
        record = {"outcome": "left out", "ranks": []} if is_left_out(job, key, stock) else run_job(job, world)
        record.update(title=title, world=world, log=os.path.abspath("log"), seconds=time.monotonic() - start)
        records[key] = {"project": program.PROJECT, **vars(job), **record}
    (folder / f"{name}.json").write_text(json.dumps(records))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        start = time.monotonic()
        process = FORK.Process(target=run_program, args=(Path(sys.argv[1]), name))
        process.start()
        process.join()
        print(f"{Path(sys.argv[1]).name} {name}: {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
