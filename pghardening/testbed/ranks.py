"""Runs a function on real Gloo ranks over loopback, in forked processes, with a deadline."""

from __future__ import annotations

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from random import SystemRandom
from typing import Any, Callable, Collection

from ..core.errors import HardeningError, HardeningWarning
from ..core.upstream import dist


@dataclass
class Outcome:
    """How one rank ended: "returned", "refused" (by us), "wrong", "raised", "died" or "hung"."""

    ending: str
    value: Any = None  # what it returned, or the error's text
    error_class: str = ""
    log: str = ""


def join(rank: int, world: int, folder: Path, seconds: float) -> None:
    """Initialises the default Gloo group on a TCPStore, as most jobs do."""
    port = (folder / "port").read_text()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=seconds), world, rank)


def free_port() -> int:
    """Returns a free port below the ephemeral range, so that no outgoing connection can take it before it is used."""
    for port in SystemRandom().sample(range(10_000, 30_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port on loopback")


def _run_rank(body: Callable[[int, Path], Any], rank: int, folder: Path, pipe: Any, seconds: float) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    signal.alarm(int(seconds) + 5)  # in case the parent is killed
    with open(folder / f"log{rank}", "a", buffering=1) as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        sys.stdout = sys.stderr = log
        try:
            outcome = Outcome("returned", body(rank, folder))
        except BaseException as error:
            kinds = {
                HardeningError: "refused",
                HardeningWarning: "refused",
                AssertionError: "wrong",
                BaseException: "raised",
            }
            ending = next(name for kind, name in kinds.items() if isinstance(error, kind))
            outcome = Outcome(ending, str(error), type(error).__name__)
    pipe.send(outcome)
    os._exit(0)  # a broken group may never finish closing


def run_ranks(
    body: Callable[[int, Path], Any], world: int, seconds: float, grace: float = 4, unawaited: Collection[int] = ()
) -> list[Outcome]:
    """Calls `body(rank, shared folder)` on each rank, and returns how each ended.

    As under torchrun, once a rank fails the others get `grace` seconds. The `unawaited` ranks are stopped as soon as
    the others have ended.
    """
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "port").write_text(str(free_port()))
        pipes, processes = [], []
        for rank in range(world):
            reader, writer = context.Pipe(duplex=False)
            processes.append(context.Process(target=_run_rank, args=(body, rank, folder, writer, seconds)))
            processes[rank].start()
            writer.close()
            pipes.append(reader)
        outcomes = [Outcome("hung") for _ in range(world)]
        running, deadline = dict(zip(pipes, range(world))), time.monotonic() + seconds
        try:
            while set(running.values()) - set(unawaited) and time.monotonic() < deadline:
                for ready in wait(list(running), deadline - time.monotonic()):
                    rank = running.pop(ready)  # type: ignore[call-overload]
                    outcomes[rank] = _receive(pipes[rank], processes[rank])
                    if outcomes[rank].ending != "returned":
                        deadline = min(deadline, time.monotonic() + grace)
        finally:
            for process in processes:
                process.kill()
                process.join()
        for rank, outcome in enumerate(outcomes):
            outcome.log = (folder / f"log{rank}").read_text(errors="replace")
        return outcomes


def _receive(pipe: Any, process: Any) -> Outcome:
    try:
        outcome: Outcome = pipe.recv()
    except EOFError:
        process.join()
        code = process.exitcode
        return Outcome("died", signal.Signals(-code).name if code < 0 else f"exit status {code}")
    return outcome
