import torch
import torchrec
from torchrec.datasets.random import RandomRecDataset
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain

from . import STEPS, jobs, join, published

CPU, META = torch.device("cpu"), torch.device("meta")


def tables(kind, keys):
    return [kind(name=key, num_embeddings=53, embedding_dim=16, feature_names=[key]) for key in keys]


def shard(module, world, keys, sharders=None):
    """Each key names the sharding of its table."""
    constraints = {key: ParameterConstraints(sharding_types=[key], min_partition=8) for key in keys}
    planner = EmbeddingShardingPlanner(Topology(world, "cpu"), constraints=constraints)
    plan = planner.collective_plan(module, sharders, torch.distributed.group.WORLD)
    return DistributedModelParallel(module, device=CPU, plan=plan, sharders=sharders)


def pipeline(rank, world):
    join()
    keys = ["table_wise", "column_wise", "data_parallel"]
    bags = torchrec.EmbeddingBagCollection(tables(torchrec.EmbeddingBagConfig, keys), device=META)
    model = shard(DLRMTrain(DLRM(bags, 4, [16], [4, 1], CPU)), world, keys)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    data = iter(RandomRecDataset(keys, 5, hash_size=53, ids_per_feature=3, num_dense=4, manual_seed=rank))
    pipeline = TrainPipelineSparseDist(model, optimizer, CPU)
    for _ in range(STEPS):
        yield pipeline.progress(data)[0]


def sequences(rank, world):
    """The number of ids, and so every split, changes with the rank and the step."""
    join()
    keys = ["table_wise", "row_wise", "column_wise"]
    embeddings = torchrec.EmbeddingCollection(tables(torchrec.EmbeddingConfig, keys), device=META)
    model = shard(embeddings, world, keys, [EmbeddingCollectionSharder()])
    for _ in range(STEPS):
        lengths = torch.randint(4, (len(keys) * 5,))
        found = model(torchrec.KeyedJaggedTensor(keys, torch.randint(53, (lengths.sum(),)), lengths=lengths))
        values = torch.cat([found[key].values() for key in keys])
        values.square().sum().backward()
        yield values


PROJECT, JOBS = published("torchrec"), jobs(pipeline, sequences)
