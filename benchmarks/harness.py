"""Runs the benchmarks' ranks, and times variants against each other."""

import os
import random
import sys
import time
from datetime import timedelta
from operator import truediv
from statistics import median

import torch
import torch.distributed as dist

import pghardening
from pghardening.calls import operators
from pghardening.core import settings
from pghardening.ranks import lifetime, session
from pghardening.testbed.ranks import free_port, run_ranks

SECONDS = float(os.environ.get("BENCHMARK_SECONDS", 60))  # for each comparison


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
        failed = [record for record in pghardening.status() if record.state == "failed"]
        assert not failed, failed
        dist.barrier()
        return result

    outcomes = run_ranks(rank_main, world, seconds)
    if any(outcome.ending != "returned" for outcome in outcomes):
        raise SystemExit(outcomes)
    return [outcome.value for outcome in outcomes]


def flip(on):
    """Swaps every wrapper and kernel with its original at once, so that variants can alternate faster than noise.

    The audit's thread runs on through stock's blocks, where it finds nothing new.
    """
    lifetime._start() if on else operators.uninstall()
    for route in session.current.routes._routes.values() if session.current else ():
        route.counted = None  # stock's launches are no gap
    for site in getattr(sys.modules.get("pghardening.core.installer"), "_sites", ()):
        function = site.wrapper if on else site.original
        setattr(site.owner, site.name, function)
        if site.owner is dist.distributed_c10d and site.name in vars(dist):
            setattr(dist, site.name, function)


def against_stock(step, seconds, calls, others=None, together=True, before_block=None):
    """Alternates blocks of `calls` steps, in shuffled order, between stock, stock again, pghardening and `others`.

    Each of `others` is a step and the length of its blocks.
    Returns stock's seconds a step, and each variant's ratio to it: the median over the rounds.
    """
    variants = {"stock": (False, step, calls), "stock again": (False, step, calls), "pghardening": (True, step, calls)}
    variants.update({name: (False, other, count) for name, (other, count) in (others or {}).items()})
    times, order = {name: [] for name in variants}, random.Random(0)
    deadline, is_over = time.monotonic() + seconds, torch.zeros(1)
    while not is_over:
        for name in order.sample(list(variants), len(variants)):
            is_patched, act, count = variants[name]
            flip(is_patched)
            act()
            if before_block:
                before_block()
            start = time.perf_counter()
            for _ in range(count):
                act()
            times[name].append((time.perf_counter() - start) / count)
        flip(False)
        is_over.fill_(time.monotonic() > deadline and len(times["stock"]) >= 5)
        if together:
            dist.broadcast(is_over, 0)
    flip(True)
    base = times.pop("stock")
    return median(base), {name: median(map(truediv, each, base)) for name, each in times.items()}


def show(label, value, limit=None, at_least=False, unit="x"):
    met = limit is None or (value >= limit if at_least else value <= limit)
    bound = "" if limit is None else f"  (at {'least' if at_least else 'most'} {limit:g}{'' if met else ': MISSED'})"
    print(f"  {label:<62}{value:9.3f} {unit}{bound}", flush=True)
