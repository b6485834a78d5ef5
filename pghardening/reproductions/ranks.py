"""The faults of patches/ranks."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

from ..core import settings
from ..core.patch import Unsupported
from ..core.upstream import dist, torch, torch_release
from ..testbed.ranks import free_port
from ._declaring import is_reported, works


def load_the_data() -> None:
    time.sleep(3)


@works()
def crash_stack(rank: int) -> str:
    import resource

    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(writer, 2)
        signal.raise_signal(signal.SIGSEGV)
    os.close(writer)
    os.waitpid(child, 0)
    assert b"in crash_stack" in os.read(reader, 1 << 16), "the process died without a word"
    return "the crash shows its Python stack"


@is_reported()
def first_failure(rank: int) -> None:
    try:
        dist.all_reduce(torch.tensor(1 / (1 - rank)))
    finally:
        if rank:
            dist.destroy_process_group()


@is_reported()
def hang_report(rank: int) -> None:
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 1:
        return load_the_data()
    dist.all_reduce(torch.ones(1), group=group)


@works(seconds=90)
def killed_rank(rank: int) -> str | None:
    if torch_release() < (2, 1):
        raise Unsupported("torchrun can't pick a free port in this release")
    if rank:
        return None
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    worker = "--no-python", sys.executable, "-c", "import signal; signal.raise_signal(signal.SIGKILL)"
    command = sys.executable, "-m", "torch.distributed.run", *meeting, *worker
    log = subprocess.run(command, env={**os.environ, settings.MASTER: "1"}, capture_output=True, text=True).stderr
    assert "kill for memory" in log, "torchrun gives the signal, and nothing else"
    return "the log gives the rank and its host, and says whether memory ran out"


@works(seconds=30)
def loader_workers(rank: int) -> str | None:
    group = dist.new_group(timeout=timedelta(seconds=3))
    if rank:
        list(torch.utils.data.DataLoader([6], num_workers=1, batch_size=None, collate_fn=time.sleep))
        return None
    try:
        dist.barrier(group)
    except RuntimeError as error:
        assert "loader worker 0" in str(error), "the report says nothing of the loader's worker"
    return "the report shows the worker"


@is_reported()
def rank_agreement(rank: int) -> None:
    dist.all_reduce(torch.ones(4 + 4 * rank))


@is_reported(seconds=60)
def roll_call(rank: int) -> None:
    port = torch.tensor(free_port())
    dist.broadcast(port, 0)
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port.item()}", timedelta(seconds=6), 3, rank)
