from __future__ import annotations

import signal
import socket
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import Any

from ...core import background, text
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.limits import LIMITS
from ...core.patch import Harm, Kind, Patch, Target, contained
from ...peers.outside import StoreDown, places
from ._agent import AGENT, naming_the_script, visit

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom="The scheduler stops a job with SIGTERM, and nothing shows whether it was training or stuck.",
    cause="torchrun passes the signal on, and the ranks end without a word.",
    remedy="torchrun first asks its ranks where they are, for half a second at most, and logs that. The ranks' "
    "signal handlers and the way the job ends stay as they are.",
    affected="torchrun of torch 2.4 or later. It needs `PGHARDENING=1` or `pghardening run`, which reach torchrun.",
    link="https://docs.pytorch.org/docs/stable/elastic/agent.html",
    pasted=r"SIGTERM|signal:? 15\b|time limit|preempt",
    needs="hang_report",
)
PATCH.uses(naming_the_script)


@PATCH.guard(Target(AGENT, "LocalElasticAgent._shutdown", "self"))
def record_where_the_ranks_are(invocation: Invocation) -> None:
    if getattr(sys.exc_info()[1], "sigval", None) == signal.SIGTERM:
        # Ask on another thread with a time limit: the store may be frozen, and the ranks have little time left to save.
        is_done = threading.Event()
        background.start(partial(contained, [PATCH], _ask, invocation["self"]._worker_group, is_done))
        is_done.wait(LIMITS.before_stopping)


def _ask(workers: Any, is_done: threading.Event) -> None:
    ranks = sorted(each.global_rank for each in workers.workers)
    host = socket.gethostname()
    try:
        with suppress(StoreDown), visit(workers) as job:
            lines = places.fold(job.ask_where(ranks, 0.6 * LIMITS.before_stopping))
            problem = "\n  ".join([f"torchrun on {host} was told to stop by SIGTERM. Its ranks were here:", *lines])
            PATCH.log(Finding(problem, "", "stop", identity=host, ranks=text.runs(ranks), run=job.run))
            background.stay_unlisted()
    finally:
        is_done.set()
