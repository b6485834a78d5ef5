"""A backend that behaves as NCCL does, below the dispatcher, in place of the default group's Gloo.

A launch returns at once, and a sync one gives no work handle. Collectives run in order on a stream, where each waits
for all ranks to have launched theirs, whatever that is: no mismatch is noticed, and no data moves. A watchdog aborts
the process at the timeout. Messages do move. Those of a batch return None, and meet only those of other batches.
"""

import os
import queue
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import pghardening
from pghardening.calls.groups import Group
from pghardening.calls.table import OPERATORS

CPU = torch.device("cpu")
NO_WORK = dist.Work.boxed(None) if hasattr(getattr(dist, "Work", None), "boxed") else None
_kept = []


class Backend:
    def __init__(self, timeout):
        self.timeout, self.stream, self.batch, self.launches = timeout, queue.Queue(), None, 0
        self.batched, self.single = (dist.new_group()._get_backend(CPU) for _ in range(2))
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        threading.Thread(target=self._run_stream, daemon=True).start()

    def collective(self, returns, *args, **kwargs):
        self.launches += 1
        self.stream.put((self.launches, time.monotonic()))
        return (args[0], NO_WORK) if returns == 2 else NO_WORK

    def _run_stream(self):
        while True:
            number, launched = self.stream.get()
            Path(f"launched-{number}-{self.rank}").touch()
            while not all(Path(f"launched-{number}-{rank}").exists() for rank in range(self.world)):
                if time.monotonic() - launched > self.timeout:
                    os.abort()
                time.sleep(0.001)
            self.stream.task_done()

    def synchronize(self):
        self.stream.join()

    def message(self, name, tensors, group, peer, tag):
        if self.batch is not None:
            self.batch.append(partial(getattr(self.batched, name), tensors, peer, 0))
            return NO_WORK
        return getattr(self.single, name)(tensors, peer, 0).boxed()

    def start_batch(self, device):
        self.batch = []

    def launch_batch(self, device):
        works, self.batch = [move() for move in self.batch], None
        return Batch(works)


class Batch:
    def __init__(self, works):
        self.works = works

    def wait(self):
        while self.works:
            self.works.pop().wait()


def install(timeout=30):
    """`timeout` is the watchdog's. pghardening reads it from the group, as it does on NCCL."""
    pghardening.disable()
    backend, core, library = Backend(timeout), torch._C._distributed_c10d, torch.library.Library("c10d", "IMPL")
    _kept.append(library)
    for name in OPERATORS:
        if name in ("send", "recv_"):
            library.impl(name, partial(backend.message, name.rstrip("_")), "CPU")
        elif hasattr(torch.ops.c10d, name) and name != "barrier":  # which blocks on NCCL too
            returns = len(getattr(torch.ops.c10d, name).default._schema.returns)
            library.impl(name, partial(backend.collective, returns), "CPU")
    core.Backend.supports_coalescing = True
    core.ProcessGroup._start_coalescing = staticmethod(backend.start_batch)
    core.ProcessGroup._end_coalescing = staticmethod(backend.launch_batch)
    dist.group.WORLD._get_backend(CPU).options._timeout = timedelta(seconds=timeout)
    Group._backends_by_device = lambda group: {"cpu": "nccl"}
    pghardening.enable()
    return backend
