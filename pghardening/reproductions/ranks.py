"""Reproduces the faults handled in patches/ranks."""

from __future__ import annotations

import logging.handlers
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Iterator

from ..core import settings
from ..core.limits import LIMITS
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
    seconds = 10 if torch_release() < (2, 4) else 6  # there, rank 0 starts on the roll only after its first timeout
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port.item()}", timedelta(seconds=seconds), 3, rank)


@is_reported()
def start_errors(rank: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
    dist.new_group()


@works(seconds=60)
def nccl_settings(rank: int) -> str:
    port = torch.tensor(free_port())
    heard = logging.handlers.BufferingHandler(9)
    dist.broadcast(port, 0)
    dist.destroy_process_group()
    logging.getLogger("pghardening").addHandler(heard)
    os.environ["NCCL_PROTO"] = "LL" if rank else "Simple"
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port.item()}", timedelta(seconds=20), 2, rank)
    count = torch.tensor(0)
    deadline = time.monotonic() + 2 * LIMITS.answer
    while not count:
        time.sleep(0.1)
        is_late = time.monotonic() > deadline
        dist.all_reduce(count.fill_(len(heard.buffer) + 100 * is_late))
    assert count % 100, "nothing says that the ranks' NCCL_PROTO differs"
    return "the log names the variable and the ranks"


def _require_torchrun() -> None:
    if torch_release() < (2, 4):
        raise Unsupported("needs the torchrun of torch 2.4 or later")


def _await_ready(process: Any) -> None:
    """Some releases of Gloo print lines of their own first."""
    for line in process.stdout:
        if "ready" in line:
            return


@contextmanager
def _torchrun(*arguments: str) -> Iterator[Any]:
    """Starts torchrun with its output and standard error piped, and kills it at the end of the block."""
    meeting = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    env = {**os.environ, settings.MASTER: "1", settings.STALL_SECONDS: "1"}
    command = sys.executable, "-m", "torch.distributed.run", *meeting, *arguments
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


@works(seconds=90)
def stalled_launcher(rank: int) -> str | None:
    _require_torchrun()
    if rank:
        return None
    with _torchrun("--nnodes=2", "--rdzv-conf=timeout=3", "--no-python", "true") as launcher:
        assert "has waited" in launcher.communicate()[1], "torchrun says nothing until its timeout"
    return "the log says where it waits"


@works(seconds=90)
def stopped_job(rank: int) -> str | None:
    _require_torchrun()
    if rank:
        return None
    script = "import time, torch.distributed as d; d.init_process_group('gloo'); d.barrier()"
    script += "; print('ready', flush=True); time.sleep(60)"
    with _torchrun("--nproc-per-node=2", "--no-python", sys.executable, "-c", script) as launcher:
        _await_ready(launcher)
        launcher.terminate()
        assert "Its ranks were here" in launcher.communicate()[1], "nothing says where the ranks were"
    return "the log says where each rank was"


@works(beside="hang_report")
def odd_one_out(rank: int) -> str | None:
    if torch_release() < (2, 4):
        raise Unsupported("needs the hang report of torch 2.4 or later")
    os.environ["OMP_NUM_THREADS"] = str(1 + rank)
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank:
        load_the_data()
        return None
    try:
        dist.barrier(group)
    except RuntimeError as error:
        assert "OMP_NUM_THREADS is 2" in str(error), "nothing says how the absent rank differs"
    return "the report names the variable that differs"


@works(seconds=90)
def last_state(rank: int) -> str | None:
    if rank:
        return None
    script = "import time, torch.distributed as d; d.init_process_group('gloo'); time.sleep(1)"
    script += "; print('ready', flush=True); time.sleep(60)"
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, settings.MASTER: "1", settings.REPORT_DIR: folder, "WORLD_SIZE": "2"}
        env.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        command = sys.executable, "-c", script
        ranks: Any = [
            subprocess.Popen(command, env={**env, "RANK": each}, stdout=subprocess.PIPE, text=True) for each in "01"
        ]
        for each in ranks:
            _await_ready(each)
        ranks[1].kill()
        ranks[0].terminate()
        for each in ranks:
            each.communicate()
        story = subprocess.run([sys.executable, "-m", "pghardening", "report", folder], capture_output=True).stdout
    assert b"Suspects: rank 1" in story, "nothing says which rank went first"
    return "the report folder shows which rank went first"
