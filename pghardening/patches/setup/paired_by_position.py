from __future__ import annotations

import zlib
from collections import Counter
from functools import partial
from typing import Any, Iterator

from ...core import callsite, text
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.modules import BUFFERS, named_tensors
from ...core.parties import minority
from ...core.patch import Harm, Kind, Patch, Phase, Target
from ...peers import facts, job
from ...steps import passes
from ._targets import FSDP2_UNSHARD

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    symptom="Layers or buffers of one shape are swapped on some ranks, because a set gave another order there.",
    cause="DDP pairs the ranks' tensors by their position in the model, and FSDP2 by the order in which modules run.",
    remedy="Warns if the ranks have the same names in another order, at DDP's wrap or in FSDP2's first forward pass.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/huggingface/transformers/pull/48162",
    phase=Phase.OBSERVE,
)
PATCH.uses(job.launches_and_waits)

_MOST_ORDERS = 8
_MOST_NAMES = 2048


class _State:
    def __init__(self) -> None:
        self.gathered: IdentityMap[dict[str, None]] = IdentityMap()  # by group: FSDP2's modules in order of first use
        self.has_backward = False
        self.orders: Counter[int] = Counter()  # by the checksum of their names


state = PATCH.keeps(_State)


def _compare(group: Any, names: list[str], problem: str, fix: str) -> None:
    """Compares the order of the names between the ranks. Ranks with a different set of names are not compared."""
    if len(names) > 1 and sum(state.orders.values()) < _MOST_ORDERS:
        members = zlib.crc32(repr(sorted(names)).encode())
        order = zlib.crc32(repr(names).encode())
        state.orders[members] += 1
        rules = facts.Rules(on_disagreement=partial(_diagnose, problem, fix))
        fact = facts.Fact(PATCH, f"order-{members:x}-{state.orders[members]}", group, rules, cause="order")
        fact.post(order, {"names": names[:_MOST_NAMES]})
        fact.hasten()


def _diagnose(problem: str, fix: str, disagreement: facts.Disagreement) -> Finding | None:
    latest = disagreement.latest
    first = min(latest, key=lambda each: each.rank)
    other = next((each for each in latest if each.value != first.value), first)
    pairs = zip(first.details["names"], other.details["names"])
    ours, theirs = map(text.printable, next((pair for pair in pairs if pair[0] != pair[1]), ("?", "?")))
    evidence = f"  Where rank {first.rank} has `{ours}`, rank {other.rank} has `{theirs}`"
    return Finding(
        f"{problem}\n{evidence}", fix, "warning", suspects=minority({each.rank: each.value for each in latest})
    )


@PATCH.guard(Target("torch.nn.parallel.distributed", "DistributedDataParallel.__init__", "self module"))
def compare_the_tensors(invocation: Invocation) -> Iterator[None]:
    yield
    wrapper = invocation["self"]
    if invocation.error is None:
        named = named_tensors(wrapper.module)
        if wrapper.broadcast_buffers:
            named += named_tensors(wrapper.module, BUFFERS)
        ignored = {name.lstrip(".") for name in wrapper.parameters_to_ignore}
        _compare(
            wrapper.process_group,
            [name for name, _ in named if name not in ignored],
            f"the model that DDP wraps at {callsite.user_line()} has its tensors in different orders on different "
            "ranks, and DDP pairs them by position",
            "make the modules and buffers in one order on every rank, for example by going through `sorted(names)`.",
        )


@PATCH.guard(FSDP2_UNSHARD)
def note_the_order(invocation: Invocation) -> None:
    module = invocation["self"]
    is_watched = job.has_peers() and not state.has_backward and not module.is_unsharded
    group = getattr(module.mesh_info, "shard_process_group", None) if is_watched else None
    if group is not None:
        state.gathered.setdefault(group, {})[str(module._module_fqn)] = None


@PATCH.on(passes.BEGINNING)
def compare_the_order(backward: passes.Pass) -> None:
    if state.has_backward:
        return
    state.has_backward = True
    for group, names in state.gathered.items():
        _compare(
            group,
            list(names),
            "the ranks run their sharded modules in different orders, and FSDP2 joins shards in that order",
            "call them in one order on every rank, for example by going through `sorted(names)`.",
        )


@PATCH.on(job.ENDING)
def start_anew(error: BaseException | None, is_uncaught: bool) -> None:
    PATCH.drop_state()
