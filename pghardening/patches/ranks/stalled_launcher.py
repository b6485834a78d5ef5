from __future__ import annotations

import socket
import threading
from functools import partial
from typing import Any, Iterator
from urllib.parse import urlsplit

from ...core import background, text
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.limits import LIMITS
from ...core.patch import Harm, Kind, Patch, Target, contained
from ._agent import AGENT, naming_the_script

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.HANG,
    symptom="torchrun hangs on every node before any rank starts, and all the logs stay empty.",
    cause="Each node's torchrun waits for the others at its own address and port, for up to 15 minutes.",
    remedy="After `PGHARDENING_STALL_SECONDS`, logs where this node waits, and whether anything listens there.",
    affected="torchrun of torch 2.4 or later. It needs `PGHARDENING=1` or `pghardening run`, which reach torchrun.",
    link="https://docs.pytorch.org/docs/stable/elastic/run.html",
)
PATCH.uses(naming_the_script)


class _State:
    def __init__(self) -> None:
        self.has_started = threading.Event()


state = PATCH.keeps(_State)


@PATCH.guard(Target("torch.distributed.launcher.api", "launch_agent", "config"))
def watch_the_rendezvous(invocation: Invocation) -> Iterator[None]:
    config = invocation["config"]
    state.has_started = threading.Event()
    if config.min_nodes > 1:
        background.start(partial(contained, [PATCH], _wait, config, state.has_started))
    yield
    state.has_started.set()


@PATCH.guard(Target(AGENT, "LocalElasticAgent._start_workers", "self worker_group"))
def note_the_start(invocation: Invocation) -> None:
    state.has_started.set()


def _wait(config: Any, has_started: threading.Event) -> None:
    seconds = PATCH.settings.stall_seconds
    address = urlsplit(f"//{config.rdzv_endpoint}")
    if has_started.wait(seconds):
        return
    try:
        socket.create_connection((address.hostname, address.port or 29400), LIMITS.launcher_probe).close()
        cause = f"something listens there, but not all {config.min_nodes} nodes have come"
    except OSError as error:
        cause = f"nothing can be reached there ({error.strerror or error})"
    problem = f"torchrun on {socket.gethostname()} has waited {seconds:.0f} s for the other nodes at "
    problem += f"{text.printable(config.rdzv_endpoint)}: {cause}"
    fix = "give every node the same address and port, and its own node rank, and see that all have started."
    if not has_started.is_set():
        PATCH.log(Finding(problem, fix, "stall", identity=socket.gethostname()))
        background.stay_unlisted()
