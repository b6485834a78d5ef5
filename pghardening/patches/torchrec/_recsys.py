"""What the TorchRec patches share."""

from __future__ import annotations

import sys
from typing import Any

from ...core.patch import Target
from ...core.upstream import torch

SEQUENCES = "torchrec.distributed.embedding"
BAGS = "torchrec.distributed.embeddingbag"
INPUT_DISTS = (
    Target(SEQUENCES, "ShardedEmbeddingCollection.input_dist", "self ctx features"),
    Target(BAGS, "ShardedEmbeddingBagCollection.input_dist", "self ctx features"),
)

DO_NOT_SKIP = "Don't catch this and skip the batch on one rank: its next batch would meet its peers' previous one."


def is_real_batch(batch: Any) -> bool:
    """Returns whether this is a KeyedJaggedTensor with real data: no fx proxy, TensorDict, or fake or meta batch."""
    if not issubclass(type(batch), sys.modules["torchrec.sparse.jagged_tensor"].KeyedJaggedTensor):
        return False
    return type(batch.values()) is torch.Tensor and not batch.values().is_meta
