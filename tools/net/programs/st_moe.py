import torch
from st_moe_pytorch import MoE

from . import jobs, join, published


def experts(rank, world):
    """Five experts, and another batch size on each rank."""
    join()
    model = MoE(dim=8, num_experts=5, is_distributed=True)
    for _ in range(3):
        tokens = torch.randn(1 + rank, 7, 8, requires_grad=True)
        output, auxiliary, *_ = model(tokens)
        (output.square().mean() + auxiliary).backward()
        yield output, tokens.grad


PROJECT, JOBS = published("st-moe-pytorch"), jobs(experts)
