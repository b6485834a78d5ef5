from __future__ import annotations

import copy
from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, NotNeeded, Patch, Target
from ...core.upstream import installed_release, own_rank, torch
from . import _recsys as recsys

PROCESSED = "torchrec.modules.fp_embedding_modules"

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    bug="TorchRec's position weights give a deduplicated batch other samples' rows.",
    symptom="A deduplicated batch that passes through position weights comes out unexpanded, "
    "so that rows belong to other samples.",
    cause="Feature processors build a new KeyedJaggedTensor without the inverse indices, "
    "and some without the batch size of each key. Managed collisions lose them when they reorder the keys.",
    remedy="Puts both back on the output of TorchRec's own modules. Warns if a dict of processors loses them.",
    affected="TorchRec 0.8 to 1.9.2.",
    link="https://github.com/meta-pytorch/torchrec/blob/main/torchrec/modules/feature_processor_.py",
)


def _call_of(module: str, name: str) -> Target:
    """Targets `_call_impl`, which TorchScript never looks at, because it can't compile a wrapped `forward`."""
    return Target(f"torchrec.modules.{module}", f"{name}._call_impl", "self features", optional=True)


@PATCH.probe
def probe(module: Any) -> None:
    if installed_release("torchrec") < (0, 6):
        raise NotNeeded("batches have no inverse indices in this release")


def _is_variable(batch: Any) -> bool:
    return recsys.is_real_batch(batch) and batch.variable_stride_per_key()


@PATCH.guard(
    Target(PROCESSED, "apply_feature_processors_to_kjt", "features feature_processors"),
    _call_of("feature_processor_", "PositionWeightedModuleCollection"),
    _call_of("feature_processor", "PositionWeightedProcessor"),
    _call_of("mc_modules", "ManagedCollisionCollection"),
)
def keep_the_layout(invocation: Invocation) -> Iterator[None]:
    batch = invocation["features"]
    module = invocation["self"]  # a subclass may drop the indices on purpose
    if not _is_variable(batch) or not (module is None or type(module).__module__.startswith("torchrec.")):
        return
    yield
    output, inverse = invocation.result, batch.inverse_indices_or_none()
    if not recsys.is_real_batch(output) or output.inverse_indices_or_none() is not None:
        return
    if not output.variable_stride_per_key() and output.values() is batch.values() and output.keys() == batch.keys():
        invocation.result = copy.copy(batch)
        invocation.result._weights, invocation.result._jt_dict = output.weights_or_none(), None
    elif output.variable_stride_per_key() and inverse is not None and set(output.keys()) <= set(inverse[0]):
        invocation.result = copy.copy(output)
        invocation.result._inverse_indices, invocation.result._stride = inverse, batch._stride
    else:
        return
    if inverse is not None:
        PATCH.announce(
            f"rank {own_rank()}: a feature processor or a collision module dropped a batch's inverse indices. "
            "They are now kept, so that pooled embeddings have a row for each sample."
        )
    elif len(set(batch.stride_per_key())) > 1 or any(len(each) > 1 for each in batch.stride_per_key_per_rank()):
        PATCH.announce(f"rank {own_rank()}: a feature processor dropped each key's batch size. It is now kept.")


@PATCH.guard(_call_of("fp_embedding_modules", "FeatureProcessedEmbeddingBagCollection"))
def report_a_dict_of_processors(invocation: Invocation) -> Iterator[None]:
    """Warns if a dict of processors loses the inverse indices.

    Later releases build that batch inline, where no wrapper can repair it.
    """
    batch, processors = invocation["features"], invocation["self"]._feature_processors
    inverse = batch.inverse_indices_or_none() if _is_variable(batch) else None
    if inverse is None or not isinstance(processors, torch.nn.ModuleDict):
        return
    repairs = PATCH.fired
    yield
    if invocation.error or PATCH.fired != repairs:
        return
    rows, indices = len(invocation.result.values()), inverse[1]
    # On a GPU only the row count is checked, since looking for a permutation would be a host sync.
    if rows != indices.shape[-1] or (indices.is_cpu and (indices != torch.arange(rows)).any()):
        PATCH.doubt(
            f"rank {own_rank()}: with a dict of feature processors, FeatureProcessedEmbeddingBagCollection ignores the "
            f"batch's inverse indices, so its {rows} rows are not those of the {indices.shape[-1]} samples",
            "pass a PositionWeightedModuleCollection, or another FeatureProcessorsCollection, in place of the dict.",
        )
