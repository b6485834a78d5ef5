import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule

from . import STEPS, jobs, network, published, samples

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, and go round Gloo


def engine_of(model, **config):
    optimizer = {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}}
    config = {"train_micro_batch_size_per_gpu": 5, "gradient_clipping": 1.0, "optimizer": optimizer, **config}
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def train(engine, rank, output_of=lambda output: output):
    for batch in samples(STEPS, 5, 7, seed=rank):
        loss = output_of(engine(batch)).square().mean()
        engine.backward(loss)
        engine.step()
        yield loss


def zero(rank, world):
    deepspeed.init_distributed("gloo")
    for stage in (1, 2, 3):
        buckets = {"reduce_bucket_size": 100, "allgather_bucket_size": 100, "stage3_param_persistence_threshold": 0}
        engine = engine_of(network(), zero_optimization={"stage": stage, **buckets})
        yield from train(engine, rank)
        engine.save_checkpoint(f"stage{stage}")


def experts(rank, world):
    deepspeed.init_distributed("gloo")
    model = torch.nn.Sequential(network(), MoE(7, network(), num_experts=world, ep_size=world, min_capacity=1))
    yield from train(engine_of(model), rank, lambda output: output[0])


def pipeline(rank, world):
    deepspeed.init_distributed("gloo")
    model = PipelineModule([network() for _ in range(5)], num_stages=world, loss_fn=torch.nn.MSELoss())
    engine = engine_of(model, gradient_accumulation_steps=3)
    data = ((batch, batch) for batch in samples(3 * STEPS, 5, 7))
    for _ in range(STEPS):
        yield engine.train_batch(data)


PROJECT, JOBS = published("deepspeed"), jobs(zero, experts, pipeline)
