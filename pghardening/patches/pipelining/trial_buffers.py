from __future__ import annotations

from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, Patch, Target
from ...core.upstream import dist, torch
from ._stages import STAGE, local, toy_pipeline

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A pipeline stage's running statistics, and other buffers, count a batch that was never in the data.",
    cause="To find its shapes a stage runs a trial forward, on uninitialised memory after the first stage.",
    remedy="Puts the buffers back after the trial. A module that set itself up in the trial, by changing a plain "
    "attribute or a buffer's shape, is left as it is.",
    affected="torch 2.4 and 2.13. torch 2.16 restores buffers that change in place, but not those that are assigned.",
    link="https://github.com/pytorch/pytorch/blob/main/torch/distributed/pipelining/stage.py",
)

_MOST_ELEMENTS = 1 << 24  # a module with more holds tables or weights, which are not worth a copy


@PATCH.guard(
    Target(STAGE, "PipelineStage._prepare_forward_infra", "self"),
    Target(STAGE, "PipelineStage._prepare_backward_infra", "self"),  # activation checkpointing runs forward again
)
def undo_the_trial(invocation: Invocation) -> Iterator[None] | None:
    stage = invocation["self"]
    is_static = getattr(getattr(stage, "_inference_mode", None), "name", "") == "STATIC"
    return None if is_static else _restore_afterwards(stage, stage.submod)


@PATCH.guard(Target(STAGE, "PipelineStage.__init__", "self submodule stage_index num_stages device input_args"))
def undo_the_trial_of_older_releases(invocation: Invocation) -> Iterator[None] | None:
    stage = invocation["self"]
    has_trial = invocation["input_args"] is not None and not hasattr(stage, "_forward_metadata_inference")
    return _restore_afterwards(stage, invocation["submodule"]) if has_trial else None


def _restore_afterwards(stage: Any, root: Any) -> Iterator[None]:
    saved = [(module, _set_up(module), _copies(module)) for module in root.modules() if _has_small_buffers(module)]
    yield
    for module, set_up, copies in saved:
        # Buffers that go with a flag or a length are a cache, and must not be put back without it.
        if _set_up(module) == set_up and _restore(module, copies):
            PATCH.fired += 1
            # Another module's buffer may be scratch space, which changes no result.
            has_statistics = type(module).__module__.startswith("torch.") or hasattr(module, "running_mean")
            if has_statistics and not hasattr(stage, "_pre_metadata_inference_backup"):
                PATCH.announce(
                    f"on rank {dist.get_rank()}, the pipeline's trial forward no longer counts as a batch in the "
                    f"buffers of {type(module).__name__}."
                )


def _buffers(module: Any) -> dict[str, Any]:
    return {name: each for name, each in module._buffers.items() if each is not None}


def _has_small_buffers(module: Any) -> bool:
    parts = [local(each) for each in _buffers(module).values()]
    is_plain = all(type(each) is torch.Tensor and each.layout == torch.strided and not each.is_meta for each in parts)
    return is_plain and 0 < sum(each.numel() for each in parts) <= _MOST_ELEMENTS


def _set_up(module: Any) -> Any:
    attributes = {name: each for name, each in vars(module).items() if isinstance(each, (int, float, str, torch.Size))}
    return attributes, {name: (each.shape, each.dtype, each.device) for name, each in _buffers(module).items()}


def _copies(module: Any) -> dict[str, Any]:
    """On the host, so that the job needs no more device memory."""
    return {name: (each, local(each).detach().to("cpu", copy=True)) for name, each in _buffers(module).items()}


def _restore(module: Any, copies: dict[str, Any]) -> bool:
    """Returns whether the trial changed anything."""
    has_changed = False
    for name, (buffer, copy) in copies.items():
        has_changed |= module._buffers[name] is not buffer
        module._buffers[name] = buffer
        values = local(buffer).data  # the trial's backward would object to a new version
        if not torch.equal(values.cpu(), copy):
            has_changed = True
            values.copy_(copy)
    return has_changed


@PATCH.reproduction
def reproduce(rank: int) -> None:
    def count(module: Any, inputs: Any) -> None:
        module.batches = module.batches + 1

    layer = torch.nn.Linear(1, 1)
    layer.register_buffer("batches", torch.tensor(0))
    layer.register_forward_pre_hook(count)
    toy_pipeline(rank, layer)()
    assert layer.batches == 2, f"a buffer counted {layer.batches} batches in a step of 2"
