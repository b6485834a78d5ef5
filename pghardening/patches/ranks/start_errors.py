from __future__ import annotations

import os
import re
import socket
from typing import Iterator

from ...calls.table import INIT, NEW_GROUP
from ...core import host, text
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.patch import Harm, Kind, Patch, Target
from ...peers import job

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom='A job fails to start with "address already in use", "Unable to find address" or "no socket interface".',
    cause="Those errors name neither the setting that is wrong nor what this host has.",
    remedy="Names the process that holds the port, or the variable, its value and the interfaces that there are.",
    affected="Every torch release. The patch needs torch 1.10 or later.",
    link="https://github.com/pytorch/pytorch/issues/126510",
    pasted=r"address already in use|EADDRINUSE|Unable to find address|socket interface|SOCKET_IFNAME",
)
PATCH.probe(job.require_store)

_STATIC = "torch.distributed.elastic.rendezvous.static_tcp_rendezvous"
_INTERFACE_ERRORS = {
    "GLOO_SOCKET_IFNAME": re.compile(r"Unable to find address for|ifa != nullptr"),
    "NCCL_SOCKET_IFNAME": re.compile(r"no socket interface found", re.I),
}
_ANY_NCCL_START = re.compile(r"Failed to (get NCCL unique ID|initialize NCCL communicator)")  # all that nccl2 says


@PATCH.guard(INIT, NEW_GROUP, Target(_STATIC, "StaticTCPRendezvous.next_rendezvous", "self", optional=True))
def explain_a_failed_start(invocation: Invocation) -> Iterator[None]:
    yield
    if isinstance(invocation.error, RuntimeError):
        explain_the_interface(invocation.error)
        _explain_the_port(invocation.error)


@PATCH.on(job.REJECTED)
def explain_the_interface(error: BaseException) -> None:
    for variable, words in _INTERFACE_ERRORS.items():
        is_implied = variable.startswith("NCCL") and _ANY_NCCL_START.search(str(error)) and _selects_none(variable)
        if variable in os.environ and (words.search(str(error)) or is_implied):
            present = ", ".join(name for _, name in socket.if_nameindex())
            PATCH.replace(
                error,
                f"{variable}={text.printable(os.environ[variable])!r} names an interface that {socket.gethostname()} "
                f"lacks, or that has no address. Its interfaces are {text.printable(present, 400)}",
                _fix_for(variable),
            )


def _fix_for(variable: str) -> str:
    fix = f"set {variable} on each host to one of its own interfaces, or unset it."
    if variable.startswith("GLOO") and os.environ[variable].startswith(("^", "=")):
        fix += " A leading `^` or `=` is NCCL's syntax. Gloo takes only whole names, separated by commas."
    return fix


def _selects_none(variable: str) -> bool:
    """NCCL takes a list of prefixes. After a `=` they are whole names, and after a `^` they are to be left out."""
    value = os.environ.get(variable, "")
    prefixes = tuple(each.partition(":")[0] for each in value.lstrip("=").split(","))
    return not value.startswith("^") and not any(name.startswith(prefixes) for _, name in socket.if_nameindex())


def _explain_the_port(error: BaseException) -> None:
    is_held = re.search("EADDRINUSE|address already in use", str(error), re.I)
    port = is_held and re.search(r"(?:port: |[\]\d]:)(\d{2,5})\b", str(error))
    if port:
        holder = host.port_holder(int(port[1])) or "a socket whose process we can't see"
        PATCH.replace(
            error,
            f"port {port[1]} of {socket.gethostname()} is held by {text.printable(holder)}",
            "end that process if it is left from an earlier job. Otherwise set another MASTER_PORT or --master-port.",
            Finding("", "", may_be_handled=True),  # by trying the next port
        )
