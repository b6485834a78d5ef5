from __future__ import annotations

import re
from typing import Any, Iterator

from ...core import text
from ...core.guards import Invocation
from ...core.identity import IdentityMap
from ...core.modules import BUFFERS, modules_in, named_modules, named_tensors
from ...core.patch import Harm, Kind, Patch, Target
from ...core.tensors import any_nonzero, is_plain, local
from ...core.upstream import own_rank, torch
from ._stages import STAGE, STEPS, stages_of

PATCH = Patch(
    __name__,
    kind=Kind.REPAIR,
    harm=Harm.WRONG,
    bug="A pipeline stage's statistics count a batch that was never in the data.",
    symptom="A pipeline stage's running statistics, and other buffers, count a batch that was never in the data.",
    cause="To find its shapes a stage runs a trial forward, on uninitialised memory after the first stage.",
    remedy="Puts back the running statistics of torch's own normalisation layers after the trial. Any other buffer "
    "may be a cache, and stays as the trial leaves it. One that is saved with the model, is named like a statistic or "
    "a count, and changes again in the real step draws a warning.",
    affected="torch 2.4 to 2.14. torch 2.16 restores buffers that change in place, but not those that are assigned.",
    link="https://github.com/pytorch/pytorch/blob/main/torch/distributed/pipelining/stage.py",
)

_NORMS = re.compile(r"(Batch|Instance)Norm\dd|SyncBatchNorm")
_STATISTIC = re.compile(
    r"(^|_)(running|moving|ema|avg|average|mean|count|counts|counter|(min|max)_val|updates|steps?|batches|seen|total)($|_)"
)

# By a stage's module: the statistics buffers that its trial forward has changed, each with its id and version then.
changed: IdentityMap[dict[str, Any]] = PATCH.keeps(IdentityMap)


@PATCH.guard(
    Target(STAGE, "PipelineStage._prepare_forward_infra", "self"),
    Target(STAGE, "PipelineStage._prepare_backward_infra", "self"),  # activation checkpointing runs forward again
)
def around_the_trial(invocation: Invocation) -> Iterator[None] | None:
    stage = invocation["self"]
    has_trial = getattr(getattr(stage, "_inference_mode", None), "name", "STATIC") != "STATIC"
    return _keep_statistics(stage, stage.submod) if has_trial or hasattr(stage, "_shape_inference") else None


@PATCH.guard(Target(STAGE, "PipelineStage.__init__", "self submodule stage_index num_stages device input_args"))
def around_the_trial_of_older_releases(invocation: Invocation) -> Iterator[None] | None:
    stage = invocation["self"]
    has_trial = invocation["input_args"] is not None and not hasattr(stage, "_forward_metadata_inference")
    return _keep_statistics(stage, invocation["submodule"]) if has_trial and invocation["output_args"] is None else None


def _keep_statistics(stage: Any, root: Any) -> Iterator[None]:
    """Leaves the layers' flags alone, since torch.compile would compile the stage once more for each that changes."""
    is_restored = hasattr(stage, "_pre_metadata_inference_backup")  # upstream undoes in-place changes itself
    norms = [each for each in modules_in(root) if _is_tracking(each) and not is_restored]
    running = [local(each) for norm in norms for each in norm._buffers.values() if is_plain(local(each))]
    copies = [each.clone() for each in running]
    before = _statistics(root)
    held = named_tensors(root, BUFFERS)  # keeps new buffers from reusing the old ones' ids
    yield
    del held
    for name, now in _statistics(root).items():
        then = before.get(name, now)
        if then[0] != now[0] or (then != now and not is_restored):
            changed.setdefault(root, {})[name] = now
    if not any(any_nonzero([now != then for now, then in zip(running, copies)])):
        return
    problem = (
        f"on rank {own_rank()}, the pipeline's trial forward has counted as a batch in the running statistics of "
        f"{type(norms[0]).__name__}"
    )
    if PATCH.repair(problem, "puts them back"):
        for buffer, copy in zip(running, copies):
            buffer.data.copy_(copy)  # unseen by autograd, since the trial's backward pass may be yet to come


def _is_tracking(module: Any) -> bool:
    name = type(module).__name__
    is_torchs = _NORMS.fullmatch(name) and getattr(torch.nn, name) is type(module) and "forward" not in vars(module)
    return bool(is_torchs and module.training and module.track_running_stats)


def _statistics(root: Any) -> dict[str, tuple[int, int]]:
    return {
        f"{path}.{name}".lstrip("."): (id(buffer), buffer._version)
        for path, module in named_modules(root)
        for name, buffer in module._buffers.items()
        if _STATISTIC.search(name) and _is_tracked(buffer) and name not in module._non_persistent_buffers_set
        if not _is_tracking(module)
    }


def _is_tracked(buffer: Any) -> bool:
    return buffer is not None and not isinstance(buffer, torch.nn.UninitializedBuffer) and not buffer.is_inference()


@PATCH.guard(*STEPS)
def report_statistics(invocation: Invocation) -> Iterator[None]:
    """Warns of buffers that changed in the trial and again in the real step. A cache would not have changed again."""
    yield
    for stage in stages_of(invocation["self"]) if changed else ():
        left = changed.pop(stage.submod) or {}
        now = _statistics(stage.submod)
        names = [name for name in left if now.get(name) != left[name]]
        if names and not invocation.error:
            PATCH.doubt(
                f"on rank {own_rank()}, the buffers {text.listing(names)} of stage {stage.stage_index} were changed by "
                "the pipeline's trial forward, and again by the real step. Unless the step overwrites them, they count "
                "the trial as a batch",
                "give every PipelineStage its `input_args` and `output_args`, so that no trial is needed.",
            )
