"""How torchrun's own process reaches the job that it has started."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator

from ...ranks.io import outside
from ...ranks.io.driver import Driver
from ...ranks.protocol.actions import StoreDown
from ...ranks.protocol.state import RankState

AGENT = "torch.distributed.elastic.agent.server.local_elastic_agent"


@contextmanager
def job_of(workers: Any) -> Iterator[tuple[RankState, Driver]]:
    """Yields the state of the workers' job and a driver that can query it. Raises StoreDown if no job is found."""
    host = getattr(workers, "master_addr", None) or workers.spec.master_addr
    port = getattr(workers, "master_port", None) or workers.spec.master_port
    found = outside.find_job((host, port)) if host and port else None
    if not found:
        raise StoreDown("no rank has told of its job")
    try:
        yield found
    finally:
        found[1].stop()
