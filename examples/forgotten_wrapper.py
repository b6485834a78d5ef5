"""The loss comes from a method of the inner model, so DDP reduces no gradient and each rank trains alone."""

import torch
import torch.distributed as dist


class Model(torch.nn.Linear):
    def loss(self, batch):
        return self(batch).square().mean()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(20):
    optimizer.zero_grad()
    model.module.loss(torch.randn(4, 8) + dist.get_rank()).backward()
    optimizer.step()
print(f"rank {dist.get_rank()} ends with the bias {model.module.bias.item():.4f}")
dist.destroy_process_group()
