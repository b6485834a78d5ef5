from __future__ import annotations

from typing import Any, Iterator
from weakref import WeakKeyDictionary

from ...core import callsite, text
from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...ranks import facts
from .._steps import AFTER_STEP
from ._targets import FSDP2_UNSHARD, is_distributed, speaks

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A sharded model answers with old weights, as an average that never moves does, or ZeRO saves old state.",
    cause="After a forward pass without a backward pass, FSDP keeps the root's gathered copy, and does not see that "
    "the shards change. `ZeroRedundancyOptimizer` gives whatever was last consolidated.",
    remedy="Warns when FSDP uses a gathered copy whose shards have been written to, and when ZeRO's state is asked for "
    "after further steps.",
    affected="torch 2.13 and 2.16. The patch needs torch 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/117742",
)
PATCH.probe(facts.require_audit)

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


class _State:
    def __init__(self) -> None:
        self.versions: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()  # shard versions at the last gather
        self.steps: dict[int, int] = {}  # by the id of a ZeRO optimizer: steps since its state was consolidated


state = PATCH.keeps(_State)


def _check(owner: Any, shards: list[Any], is_reused: bool, module: str, fix: str) -> None:
    versions = [0 if each.is_inference() else each._version for each in shards]
    if not is_reused:
        state.versions[owner] = versions
    elif state.versions.get(owner, versions) != versions:
        del state.versions[owner]
        if is_distributed() and speaks(PATCH):
            name = f"`{text.printable(module)}`" if module else "the root module"
            PATCH.doubt(
                f"at {callsite.user_line()} FSDP runs {name} on stale weights: its shards have changed since an "
                "earlier pass gathered them, and that copy was never freed",
                fix,
            )


@PATCH.guard(FSDP2_UNSHARD)
def check_fsdp2(invocation: Invocation) -> None:
    group = invocation["self"]
    if group._all_gather_result is None:  # otherwise an all-gather is in progress
        shards = [each.sharded_param for each in (*group.fsdp_params[:1], *group.fsdp_params[-1:])]
        fix = (
            "call `model.reshard()` after a forward pass that has no backward pass, or pass reshard_after_forward=True."
        )
        _check(group, shards, group.is_unsharded, group._module_fqn, fix)


@PATCH.guard(Target("torch.distributed.fsdp._flat_param", "FlatParamHandle.unshard", "self", optional=True))
def check_fsdp1(invocation: Invocation) -> None:
    handle = invocation["self"]
    if handle.uses_sharded_strategy:
        fix = "call `model._handle.reshard(True)` after a forward pass that has no backward pass."
        _check(handle, [handle.flat_param], not handle.needs_unshard(), "", fix)


@PATCH.guard(Target("torch.distributed.fsdp._flat_param", "FlatParamHandle.reshard", "self", optional=True))
def excuse_writes_to_the_gathered_copy(invocation: Invocation) -> None:
    """Accepts writes that were made while FSDP1's flat parameter was the gathered copy itself, as during a load."""
    handle = invocation["self"]
    if handle in state.versions and not handle.is_sharded(handle.flat_param):
        _check(handle, [handle.flat_param], False, "", "")


@PATCH.guard(Target(_ZERO, "ZeroRedundancyOptimizer.consolidate_state_dict", "self", optional=True))
def note_the_consolidation(invocation: Invocation) -> None:
    state.steps[id(invocation["self"])] = 0


@PATCH.on(AFTER_STEP)
def count(optimizer: Any) -> None:
    if id(optimizer) in state.steps:
        state.steps[id(optimizer)] += 1


@PATCH.guard(Target(_ZERO, "ZeroRedundancyOptimizer.state_dict", "self", optional=True))
def check_zero(invocation: Invocation) -> Iterator[None]:
    yield
    steps = state.steps.get(id(invocation["self"]))
    if steps and invocation.error is None and is_distributed():
        PATCH.doubt(
            f"ZeroRedundancyOptimizer.state_dict() at {callsite.user_line()} gives the state of "
            f"{text.count(steps, 'step')} ago",
            "call `optimizer.consolidate_state_dict()` on every rank before each save.",
        )
