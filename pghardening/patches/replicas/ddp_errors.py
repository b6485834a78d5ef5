from __future__ import annotations

import re
import time
import zlib
from itertools import takewhile
from typing import Any, Iterator

from ...core import callsite, frameworks, paths, text
from ...core.finding import Finding
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.limits import LIMITS
from ...core.modules import name_of, named_tensors
from ...core.parties import minority, parties
from ...core.patch import Harm, Kind, Patch, Target
from ...core.upstream import dist, own_rank
from ...peers import facts, job
from ...steps import passes

PATCH = Patch(
    __name__,
    kind=Kind.DIAGNOSIS,
    harm=Harm.ERROR,
    symptom='DDP says "Expected to have finished reduction" or "marked as ready twice", and gives indices and guesses.',
    cause="DDP's reducer knows parameters only by their position, and only on its own rank.",
    remedy="Names the parameters, the ranks and the one fix that fits. When the ranks' models differ, names the ranks "
    "that differ from most, which are not always those that raise.",
    affected="Every torch release. The patch needs torch 2.4 or later.",
    link="https://github.com/pytorch/pytorch/issues/70099",
    pasted=r"finished reduction|ready (twice|only once)|expects same model|appears not to match|did not receive grad",
)
PATCH.uses(job.meeting)
PATCH.probe(job.require_launches)

_DDP = "torch.nn.parallel.distributed"
_MOST_ASKED = 64  # the most ranks of a group that are asked


class _State:
    def __init__(self) -> None:
        # By DDP wrapper: its parameters' names, in the reducer's order.
        self.names: IdentityMap[list[str]] = IdentityMap()
        self.builders: IdentityMap[frameworks.Words] = IdentityMap()  # by DDP wrapper: the framework that has made it
        self.backward_error = ""  # the class of the error that the last backward pass has raised, if any


state = PATCH.keeps(_State)


@PATCH.guard(Target(_DDP, "DistributedDataParallel._ddp_init_helper", "self parameters"))
def note_the_names(invocation: Invocation) -> None:
    names = {id(each): name for name, each in named_tensors(invocation["self"].module)}
    state.names[invocation["self"]] = [names.get(id(each), "?") for each in invocation["parameters"]]
    callers = takewhile(lambda frame: frame.package, reversed(paths.current().frames))
    state.builders[invocation["self"]] = frameworks.among(frame.package for frame in callers)


@PATCH.guard(Target("torch.distributed.utils", "_verify_param_shape_across_processes", "process_group tensors"))
def explain_unequal_models(invocation: Invocation) -> Iterator[None]:
    group = invocation["process_group"]
    tensors = invocation["tensors"]
    digest = zlib.crc32(repr([(tuple(each.shape), each.stride()) for each in tensors]).encode())
    fact = facts.Fact(PATCH, "model", group)
    fact.post(f"{text.count(len(tensors), 'parameter')} (shapes {digest:08x})")
    fact.flush()
    yield
    error = invocation.error
    if not (isinstance(error, RuntimeError) and re.search("appears not to match|expects same model", str(error))):
        return
    models = fact.read(_MOST_ASKED)
    index = re.search(r"params\[(\d+)\]", str(error))
    odd = minority(models) if models else []
    who = f"{text.ranks(odd)} built another model than the others" if odd else "the ranks built different models"
    lines = [f"{who}, which DDP was to wrap at {callsite.user_line()}"]
    lines += text.capped([f"  {text.ranks(ranks)}  {model}" for model, ranks in parties(models).items()], 4, "models")
    if index:
        tensor = tensors[int(index[1])]
        lines.append(
            f"  The first to differ is `{name_of(tensor)}`, of shape {list(tensor.shape)} on rank {own_rank()}"
        )
    fix = "build the model from the same settings on every rank, and freeze the same parameters before the wrap."
    PATCH.replace(error, "\n".join(lines), fix, Finding("", "", identity=who, suspects=odd))


@PATCH.guard(Target(_DDP, "DistributedDataParallel._pre_forward", "self"))
def explain_unused_parameters(invocation: Invocation) -> Iterator[None]:
    yield
    error = invocation.error
    wrapper = invocation["self"]
    found = error and re.search(r"indices which did not receive grad for rank \d+: ([\d ]+)", str(error))
    if not (error and found and wrapper in state.names):
        return
    names = [state.names[wrapper][int(each)] for each in found[1].split()]
    ranks, asked = _ranks_that_lack(wrapper.process_group, text.names(names))
    is_everywhere = len(ranks) >= asked
    where = "any rank" if is_everywhere else f"{text.ranks(ranks)}, at least"
    if state.backward_error:
        where += f". That pass raised {state.backward_error}"
        fix = "after a backward pass that fails, wrap the model anew on every rank."
    elif not any(each.requires_grad for name, each in named_tensors(wrapper.module) if name in names):
        fix = "freeze parameters before DDP wraps the model, or wrap it anew afterwards."
    elif wrapper.static_graph:
        fix = "drop static_graph=True, which needs the same parameters to be used in every step."
    elif wrapper.find_unused_parameters:
        fix = "return from forward only what counts in the loss, or detach the rest."
    else:
        fix = f"{state.builders[wrapper].unused_parameters or 'pass find_unused_parameters=True to DDP'}."
    problem = f"{text.names(names)} got no gradient in the last backward pass on {where}, so DDP could not finish it"
    PATCH.replace(error, problem, fix, Finding("", "", identity=names[0], ranks=text.runs(ranks)))


def _ranks_that_lack(group: Any, names: str) -> tuple[list[int], int]:
    """Returns the ranks that lack the same gradients, and how many ranks were asked.

    A rank that has all its gradients does not answer, because it is still in that backward pass.
    """
    asked = min(dist.get_world_size(group), _MOST_ASKED)
    deadline = time.monotonic() + LIMITS.same_error
    fact = facts.Fact(PATCH, "unused", group)
    fact.post(names)
    fact.flush()
    heard = {own_rank(): names}
    while len(heard) < asked and time.monotonic() < deadline:
        time.sleep(0.02)
        heard.update(fact.read(_MOST_ASKED))
    return sorted(rank for rank, theirs in heard.items() if theirs == names), asked


@PATCH.on(passes.ENDED)
def explain_a_failed_backward_pass(backward: passes.Pass) -> None:
    error = backward.error
    state.backward_error = type(error).__name__ if error else ""
    words = f"{error} {error.__cause__}" if error and state.names else ""
    twice = re.search(r"index (\d+)\b.* has been marked as ready twice", words)
    if error and twice:
        wrappers = [each for each, names in state.names.items() if int(twice[1]) < len(names)]
        names = " or ".join(dict.fromkeys(f"`{state.names[each][int(twice[1])]}`" for each in wrappers[:3]))
        problem = f"DDP on rank {own_rank()} was told twice in one backward pass that {names} had its gradient"
        if any(each.find_unused_parameters for each in wrappers):
            problem += ". With find_unused_parameters=True, a reentrant checkpoint makes its layers look unused"
        fix = "pass use_reentrant=False to checkpoint(). Without checkpoints, use that parameter only inside forward."
        if len({id(each.module) for each in wrappers}) < len(wrappers):
            fix = "delete the earlier DDP wrapper of this model, whose hooks still run."
        PATCH.replace(error, problem, fix)
    elif error and "expect_autograd_hooks_" in words and any(each.static_graph for each in state.names):
        problem = f"on rank {own_rank()}, the first backward pass of a DDP with static_graph=True ran under no_sync"
        PATCH.replace(error, problem, "drop static_graph=True, or run the first pass outside no_sync.")
