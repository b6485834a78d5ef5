"""Its trainer needs an accelerator, so this drives the debug model through its own parallelize function."""

import torch
from torch.distributed.fsdp import FSDPModule
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed import ParallelDims, parallel_dims, utils
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3 import model_registry

from . import jobs, join, published

parallel_dims.device_type = "cpu"


def debug_model(rank, world):
    join()
    parallelism, spec = ParallelismConfig(spmd_backend="partial_dtensor"), model_registry("debugmodel")
    for layer in spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()  # FlexAttention can't train on a CPU
    dims = ParallelDims.from_config(parallelism, world)
    # The profiler keeps weak references to tensors, with which stock's `to_empty` can't swap them.
    begins_empty = not torch.autograd.profiler._is_profiler_enabled
    with torch.device("meta" if begins_empty else "cpu"):
        model = spec.model.build()
    spec.parallelize_fn(
        model,
        parallel_dims=dims,
        training=TrainingConfig(mixed_precision_param="float32"),
        parallelism=parallelism,
        compile_config=CompileConfig(),
        ac_config=None,
        dump_folder=".",
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM
    if begins_empty:
        model.to_empty(device="cpu")
    model.init_weights()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randint(100, (1, 8))).square().mean()
        loss.backward()
        norm = utils.clip_grad_norm_(list(model.parameters()), 1.0)
        optimizer.step()
        yield norm, [reduce(loss.detach(), dims.get_mesh("loss")) for reduce in (utils.dist_mean, utils.dist_max)]


PROJECT, JOBS = published("torchtitan"), jobs(debug_model)
