"""Runs the benchmarks' ranks, and times variants against each other."""

import itertools
import multiprocessing
import os
import random
import time
from datetime import timedelta
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Callable, NamedTuple

import torch
import torch.distributed as dist

import pghardening
from pghardening.core import settings
from pghardening.core.patch import load_patches
from pghardening.testbed.ranks import free_port, run_ranks

SECONDS = float(os.environ.get("BENCHMARK_SECONDS", 60))  # for each comparison
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def switch(mode, only=None, without=()):
    """Restarts pghardening in that mode. "off" is stock PyTorch: every wrapper is removed."""
    pghardening.disable()
    for name in settings.patch_names():
        is_on = name not in without and (only is None or name in only)
        os.environ[settings.toggle(name)] = mode if is_on else "off"
    pghardening.enable()


def on_ranks(body, world=2, seconds=900, backend="gloo"):
    """Returns what `body(rank)` returns on each rank. They meet at a TCPStore hosted by rank 0."""
    port = free_port()

    def rank_main(rank, folder):
        torch.set_num_threads(1)
        switch("off")
        dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", timedelta(seconds=300), world, rank)
        result = body(rank)
        _require_no_fault()
        dist.barrier()
        return result

    outcomes = run_ranks(rank_main, world, seconds)
    if any(outcome.ending != "returned" for outcome in outcomes):
        raise SystemExit(outcomes)
    return [outcome.value for outcome in outcomes]


class Variant(NamedTuple):
    """`make_step(rank)` returns the function to time, and `calls` of it make a block."""

    mode: str
    make_step: Callable
    calls: int
    report_folder: str = ""


class Figures(NamedTuple):
    """Each is the median over the rounds."""

    seconds: float  # of a step on rank 0
    ratio: float  # to stock's in the same round
    peak: float  # in bytes above an idle rank's, on the rank where it is highest


def against_stock(make_step, calls, mode="on", others=None, backend="gloo", before_block=None, rounds=5):
    """Runs stock, stock again, pghardening and `others` as jobs of their own, side by side.

    They take turns, a block at a time and in shuffled order, so that all meet the same noise.
    """
    stock = Variant("off", make_step, calls)
    variants = {"stock": stock, "stock again": stock, "pghardening": stock._replace(mode=mode), **(others or {})}
    jobs = {name: _start(variant, backend, before_block) for name, variant in variants.items()}
    blocks, order = {name: [] for name in jobs}, random.Random(0)
    try:
        for ranks in jobs.values():
            _block(ranks)
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline or len(blocks["stock"]) < rounds:
            for name in order.sample(list(jobs), len(jobs)):
                blocks[name].append(_block(jobs[name]))
    finally:
        for process, _ in itertools.chain(*jobs.values()):
            process.kill()
    base = [seconds for seconds, _ in blocks["stock"]]
    columns = {name: list(zip(*rows)) for name, rows in blocks.items()}
    return {
        name: Figures(median(times), median(map(truediv, times, base)), median(peaks))
        for name, (times, peaks) in columns.items()
    }


def _start(variant, backend, before_block):
    port, ranks = free_port(), []
    for rank in range(2):
        ours, theirs = multiprocessing.Pipe()
        arguments = variant, backend, before_block, port, rank, theirs
        ranks.append((multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True), ours))
        ranks[-1][0].start()
        theirs.close()
    return ranks


def _block(ranks):
    for _, pipe in ranks:
        pipe.send(None)
    times, peaks = zip(*(pipe.recv() for _, pipe in ranks))
    return times[0], max(peaks)


def _serve(variant, backend, before_block, port, rank, pipe):
    torch.set_num_threads(1)
    os.environ[settings.REPORT_DIR] = variant.report_folder
    switch(variant.mode)
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", timedelta(seconds=900), 2, rank)
    idle, step = _memory("VmRSS"), variant.make_step(rank)
    while pipe.recv() is None:
        step()  # the other jobs have emptied the caches
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        if before_block:
            before_block()
        start = time.perf_counter()
        for _ in range(variant.calls):
            step()
        seconds = (time.perf_counter() - start) / variant.calls
        _require_no_fault()
        pipe.send((seconds, _memory("VmHWM") - idle))


def _memory(field):
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith(field))
    return int(line.split()[1]) * 1024


def _require_no_fault():
    assert not [patch.fault for patch in load_patches().values() if patch.fault]


def show_ratios(title, figures, limit):
    print(f"{title}: stock takes {figures['stock'].seconds * 1e6:.0f} us")
    for name in list(figures)[1:]:
        show(name, figures[name].ratio, limit if name == "pghardening" else None)


def show(label, value, limit=None, at_least=False, unit="x"):
    met = limit is None or (value >= limit if at_least else value <= limit)
    bound = "" if limit is None else f"  (at {'least' if at_least else 'most'} {limit:g}{'' if met else ': MISSED'})"
    print(f"  {label:<62}{value:9.3f} {unit}{bound}", flush=True)
