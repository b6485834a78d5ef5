from __future__ import annotations

import copy
from importlib import import_module
from typing import Any, Iterator

from ...core.guards import Invocation
from ...core.patch import Harm, NotNeeded, Patch, Target
from ...core.upstream import torch
from . import _recsys as recsys

PROCESSED = "torchrec.modules.fp_embedding_modules"

PATCH = Patch(
    __name__,
    harm=Harm.WRONG,
    symptom="A deduplicated batch that passes through position weights comes out unexpanded, "
    "so that rows belong to other samples.",
    cause="Feature processors build a new KeyedJaggedTensor without the inverse indices, "
    "and some without the batch size of each key. Managed collisions lose them when they reorder the keys.",
    remedy="Puts both back on the module's output.",
    affected="TorchRec 0.8 to 1.9.2.",
    link="https://github.com/meta-pytorch/torchrec/blob/main/torchrec/modules/feature_processor_.py",
    world=1,
)


def _call_of(module: str, name: str) -> Target:
    """TorchScript can't compile a wrapped `forward`, and never looks at `_call_impl`."""
    return Target(f"torchrec.modules.{module}", f"{name}._call_impl", "self features", optional=True)


@PATCH.probe
def probe(module: Any) -> None:
    if recsys.release() < (0, 6):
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
    if not _is_variable(batch):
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
            f"rank {recsys.rank()}: a feature processor or a collision module dropped a batch's inverse indices. "
            "They are now kept, so that pooled embeddings have a row for each sample."
        )
    elif len(set(batch.stride_per_key())) > 1 or any(len(each) > 1 for each in batch.stride_per_key_per_rank()):
        PATCH.announce(f"rank {recsys.rank()}: a feature processor dropped each key's batch size. It is now kept.")


@PATCH.guard(_call_of("fp_embedding_modules", "FeatureProcessedEmbeddingBagCollection"))
def process_a_dict_as_a_collection(invocation: Invocation) -> Iterator[None]:
    """For a dict of processors, later releases build the batch inline. `split` leads to the function above."""
    bags = invocation["self"]
    if not _is_variable(invocation["features"]) or not hasattr(bags, "split"):
        return
    processors = bags._modules["_feature_processors"]
    bags._modules["_feature_processors"] = bags.split()[0]
    yield
    bags._modules["_feature_processors"] = processors


@PATCH.reproduction
def reproduce(rank: int) -> None:
    torchrec, weights = import_module("torchrec"), import_module("torchrec.modules.feature_processor_")
    table = torchrec.EmbeddingBagConfig(name="users", num_embeddings=10, embedding_dim=4, feature_names=["user"])
    model = import_module(PROCESSED).FeatureProcessedEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection([table], is_weighted=True),
        weights.PositionWeightedModuleCollection({"user": 4}),
    )
    batch = torchrec.KeyedJaggedTensor(
        keys=["user"],
        values=torch.tensor([1, 2]),
        lengths=torch.tensor([1, 1]),
        stride_per_key_per_rank=[[2]],
        inverse_indices=(["user"], torch.tensor([[0, 0, 1]])),
    )
    rows = len(model(batch).values())
    assert rows == 3, f"3 samples gave {rows} rows"
