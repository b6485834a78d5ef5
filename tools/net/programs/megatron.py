"""The parts that run without CUDA."""

import torch
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel

from . import STEPS, jobs, join, published, samples


def layers(rank, world):
    join()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=world)
    config = ModelParallelConfig(tensor_model_parallel_size=world, use_cpu_initialization=True)
    options = {"config": config, "init_method": torch.nn.init.xavier_normal_}
    embedding = tensor_parallel.VocabParallelEmbedding(18, 7, **options)
    up, head = (tensor_parallel.ColumnParallelLinear(7, size, **options) for size in (12, 18))
    down = tensor_parallel.RowParallelLinear(12, 7, bias=True, input_is_parallel=True, skip_bias_add=False, **options)
    model = torch.nn.ModuleList([embedding, up, down, head])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for tokens in samples(STEPS, 5, 3).mul(100).long() % 18:
        optimizer.zero_grad()
        logits = head(down(up(embedding(tokens))[0].relu())[0])[0]
        loss = tensor_parallel.vocab_parallel_cross_entropy(logits, tokens).mean()
        loss.backward()
        optimizer.step()
        yield loss
    yield model.state_dict()


PROJECT, JOBS = published("megatron-core"), jobs(layers)
