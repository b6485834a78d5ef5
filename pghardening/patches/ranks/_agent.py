"""How torchrun's own process knows and reaches the job that it has started."""

from __future__ import annotations

from typing import Any

from ...core import reports
from ...core.guards import Invocation
from ...core.patch import Patch, Target
from ...peers import outside

AGENT = "torch.distributed.elastic.agent.server.local_elastic_agent"


def naming_the_script(patch: Patch) -> None:
    """For a patch that writes reports from torchrun's process."""
    patch.guard(Target("torch.distributed.launcher.api", "launch_agent", "config entrypoint args"))(_note_the_script)


def _note_the_script(invocation: Invocation) -> None:
    """torchrun runs `python -u SCRIPT`, `python -u -m MODULE` or a program. Other arguments may hold secrets."""
    program = invocation["entrypoint"]
    if not isinstance(program, str):
        return
    arguments = list(invocation["args"] or [])
    if arguments[:1] != ["-u"]:
        reports.script = program
    elif arguments[1:2] == ["-m"]:
        reports.script = "".join(arguments[2:3])
    else:
        reports.script = "".join(arguments[1:2])


def address_of(workers: Any) -> outside.Address | None:
    host = getattr(workers, "master_addr", None) or workers.spec.master_addr
    port = getattr(workers, "master_port", None) or workers.spec.master_port
    return outside.Address(host, port) if host and port else None


def visit(workers: Any) -> outside.Visit:
    """Raises StoreDown if the workers' job is not found."""
    address = address_of(workers)
    found = outside.visit(address) if address else None
    if not found:
        raise outside.StoreDown("no rank has told of its job")
    return found
