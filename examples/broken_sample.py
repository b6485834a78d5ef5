"""One sample of one rank holds a NaN. On stock PyTorch all weights turn NaN, and the job ends with status 0."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = torch.randn(20, 4, 8)
if dist.get_rank() == 1:
    batches[11, 2, 5] = float("nan")
for batch in batches:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
print(f"rank {dist.get_rank()} ends with the bias {model.module.bias.item():.4f}")
dist.destroy_process_group()
