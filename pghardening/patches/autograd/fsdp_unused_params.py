from __future__ import annotations

import threading
import zlib
from typing import Any, Iterable, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.patch import Harm, Kind, Patch, Target
from ...core.upstream import own_rank
from ...peers import job
from ...steps import passes

MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

PATCH = Patch(
    __name__,
    kind=Kind.CHECK,
    harm=Harm.WRONG,
    bug="FSDP2 mixes up gradients when ranks leave different parameters unused.",
    symptom="Under `fully_shard`, if ranks leave different parameters unused, the gradients of different parameters "
    "are added together. If one rank skips a whole module, another module's weights are gathered in its place.",
    cause="Each rank packs the gradients that it has into one buffer, and nothing says which they are.",
    remedy="Tells `rank_agreement`, which must be on, which module each call is for and which parameters a reduction "
    "leaves out, so that it reports ranks that differ. A parameter that no rank uses keeps a gradient of None.",
    affected="FSDP2 in torch 2.3 to 2.16.",
    needs="rank_agreement",
    link="https://github.com/pytorch/pytorch/issues/158719",
)

_FIX = (
    "use the same parameters on every rank in each step, for example by adding `0 * parameter.sum()` to the output, "
    "or call `set_reduce_scatter_unused_params(True)` on the module if this torch has it."
)
_WRAPPERS = "_checkpoint_wrapped_module", "_orig_mod"  # which only some ranks may use
_reducing = threading.local()


class _State:
    def __init__(self) -> None:
        self.numbers: IdentityMap[int] = IdentityMap()  # by FSDP's group of parameters
        self.sharded: IdentityMap[int] = IdentityMap()  # by process group, since a rank may have models of its own
        self.turns: IdentityMap[int] = IdentityMap()  # by FSDP's group of parameters, in this forward pass
        self.last_turns: IdentityMap[int] = IdentityMap()


state = PATCH.keeps(_State)


@PATCH.guard(Target(MODULE, "FSDPParamGroup.__init__", "self"))
def number_the_module(invocation: Invocation) -> Iterator[None]:
    yield
    process_group = getattr(vars(invocation["self"]).get("mesh_info"), "shard_process_group", None)
    if process_group is not None:
        number = state.sharded.get(process_group) or 0
        state.numbers[invocation["self"]] = number
        state.sharded[process_group] = number + 1


def _module_of(group: Any, is_in_backward: bool) -> job.Module | None:
    number = state.numbers.get(group)
    if number is None:  # it was sharded before we were enabled
        return None
    turn = None if is_in_backward else state.last_turns.get(group)
    name = ".".join(each for each in (group._module_fqn or "").split(".") if each not in _WRAPPERS)
    return job.Module(name or "the root", number, turn, is_in_backward)


@PATCH.guard(Target(MODULE, "FSDPParamGroup.unshard", "self"))
def label_the_gather(invocation: Invocation) -> Iterator[None] | None:
    group = invocation["self"]
    module = None if group.is_unsharded else _module_of(group, is_in_backward=bool(passes.count.running))
    if not module:
        return None
    if not module.is_in_backward:
        state.turns.setdefault(group, len(state.turns))
    return job.labelled(job.Label(module=module))


@PATCH.on(passes.BEGINNING)
def end_the_forward_pass(backward: passes.Pass) -> None:
    if state.turns:
        state.last_turns = state.turns
        state.turns = IdentityMap()


@PATCH.guard(Target(MODULE, "FSDPParamGroup.post_backward", "self"))
def note_the_parameters(invocation: Invocation) -> Iterator[None]:
    outer = getattr(_reducing, "group", None)
    _reducing.group = invocation["self"]
    yield
    _reducing.group = outer


@PATCH.guard(Target(MODULE, "foreach_reduce", "fsdp_params"))
def label_the_reduction(invocation: Invocation) -> Iterator[None]:
    group = getattr(_reducing, "group", None)
    if group is not None and group.fsdp_params:
        reduced = set(map(id, invocation["fsdp_params"]))
        left_out = {at: each for at, each in enumerate(group.fsdp_params) if id(each) not in reduced}
        label = job.Label(_describe(list(left_out)), _fix(left_out.values()), _module_of(group, is_in_backward=True))
        yield from job.labelled(label)


def _fix(left_out: Iterable[Any]) -> str:
    unused = [str(each._param_fqn) for each in left_out if each.sharded_param.requires_grad]
    return f"{_FIX} Rank {own_rank()} has not used {text.names(unused)}." if unused else _FIX


def _describe(left_out: list[int]) -> str:
    """Returns a label that lists the left-out parameters by position, since their names may differ between ranks."""
    if not left_out:
        return "FSDP gradients, no parameter unused"
    places = text.numbers(left_out)
    if "..." in places:  # the list was cut short, and different lists must still give different labels
        places += f", checksum {zlib.crc32(str(left_out).encode()):08x}"
    return f"FSDP gradients, without the module's unused or frozen parameters at index {places}"
