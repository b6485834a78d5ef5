from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, Iterator

from ...calls import objects, threads
from ...calls.call import Call
from ...calls.dispatch import checks
from ...calls.table import PICKLE
from ...core import memory, text
from ...core.guards import Invocation, Step
from ...core.patch import Guard, Harm, Kind, Patch
from ...core.upstream import c10d, torch
from . import object_pickling

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.HANG,
    symptom="An object call with a list of the wrong length hangs, fails after its peers have gone on, or asks "
    "for exabytes of memory. An empty list fails on the sender.",
    cause="Object calls trust each list's length, and allocate whatever size they receive.",
    remedy="Refuses a list that doesn't fit the group, and a size that can't be real before it is allocated.",
    affected="Every torch release with object calls.",
    link="https://docs.pytorch.org/docs/stable/distributed.html#object-collectives",
)
PATCH.probe(objects.probe)
REPAIRS = PATCH.part(Kind.REPAIR, "Makes an empty list a no-op.")
HINTS = PATCH.part(Kind.HINT, "Warns of an output list that is too long, which works upstream.")

_UNWRITTEN = -(2**62)


@checks(PATCH)
def check(call: Call) -> Guard | None:
    if not call.spec.carries_objects:
        return None
    if objects.only_sends(call):
        return partial(_allow_empty, call) if REPAIRS.is_on else None
    is_list = call.spec.writes == "object_list" and call.kind != "all_gather_object"
    return partial(_check_lists, call, ([PATCH], partial(_check_sizes, call, is_list)))


@PATCH.guard(PICKLE)
def set_apart(invocation: Invocation) -> Iterator[None] | None:
    """Keeps a collective that an object makes while being pickled from being taken for the exchange of sizes.

    object_pickling does the same, so this acts only when that patch is off.
    """
    return _outside_the_call() if not object_pickling.PATCH.is_on else None


def _outside_the_call() -> Iterator[None]:
    scope = threads.swap_scope(None)
    yield
    threads.swap_scope(scope)


def _allow_empty(call: Call, invocation: Invocation) -> None:
    given = invocation["object_list"]
    if isinstance(given, list) and not given:
        REPAIRS.fired += 1
        invocation.function = partial(_send_nothing, call, invocation["device"], invocation["use_batch"])


def _check_lists(call: Call, check_sizes: Step, invocation: Invocation) -> None:
    kind = call.kind
    if kind == "all_gather_object" or (kind == "gather_object" and call.is_root):
        _check_length(call, call.spec.writes, invocation, IndexError)
    elif kind == "scatter_object_list" and call.is_root:
        _check_length(call, call.spec.reads, invocation, ValueError)
    # With use_batch the sizes arrive too late to check: Gloo's handle can't be waited for twice, and NCCL only queues.
    if kind != "recv_object_list" or not invocation["use_batch"]:
        threads.current_scope().size_steps.append(check_sizes)


def _check_length(call: Call, name: str, invocation: Invocation, like: type[Exception]) -> None:
    given = invocation[name]
    size = call.group.size
    if isinstance(given, (list, tuple)) and len(given) != size:
        problem = (
            f"{call.where}: `{name}` has length {len(given)}, but {call.group.label} has {text.count(size, 'rank')}"
        )
        fix = "give it one entry for each rank of the group."
        if len(given) > size and name == call.spec.writes:
            HINTS.doubt(f"{problem}. The spare entries stay as they are, which may be meant", fix)
        else:  # upstream raises ValueError for an empty list in gather_object
            PATCH.refuse(problem, fix, like=ValueError if call.kind == "gather_object" and not given else like)


def _send_nothing(call: Call, place: Any, is_batched: bool, *args: Any, **kwargs: Any) -> None:
    """Sends the two empty messages that upstream's receivers of an empty list wait for. `kwargs` may hold `device`."""
    device = place or ("cpu" if "cpu" in call.group.backends else next(iter(call.group.backends)))
    send = c10d.send if call.spec.is_p2p else c10d.broadcast
    for dtype in (torch.int64, torch.uint8):
        arguments = torch.empty(0, dtype=dtype, device=device), call.peer, call.group.handle
        if is_batched:
            c10d.batch_isend_irecv([c10d.P2POp(c10d.isend, *arguments)])[0].wait()
        else:
            send(*arguments)


@lru_cache(maxsize=None)
def _most_bytes() -> int:
    return 2 * memory.total()  # room for swap


def _check_sizes(call: Call, is_list: bool, invocation: Invocation) -> Iterator[None]:
    received = invocation.args[0] if invocation.args else invocation[next(iter(invocation.places))]
    if is_list:  # mark the slots, so that we can tell which ones the sender doesn't fill
        received.fill_(_UNWRITTEN)
    yield
    if invocation.error:
        return
    sizes = (torch.cat(received) if isinstance(received, list) else received).tolist()
    if not sizes or (min(sizes) >= 2 and max(sizes) <= _most_bytes()):
        return
    senders = objects.senders(call, len(sizes), invocation.result)
    if is_list and _UNWRITTEN in sizes:
        sent = text.count(sizes.index(_UNWRITTEN), "object")
        slots = text.count(len(sizes), "slot")
        PATCH.refuse(
            f"{call.where}: rank {senders[0]} sends {sent}, rank {call.group.rank} has {slots}",
            "give every rank a list of the same length.",
        )
    else:
        sender, size = next(each for each in zip(senders, sizes) if not 2 <= each[1] <= _most_bytes())
        PATCH.refuse(
            f"{call.where}: rank {sender} seems to send an object of {size} bytes, a size that can't be real. "
            "It is probably in another call",
            "make every rank of the group make the same calls in the same order.",
        )
